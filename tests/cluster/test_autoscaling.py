"""Ray's real autoscaler on a cluster configured like the cloud ones, with local nodes and simulated GPUs."""

import json
import subprocess
import sys

import pytest
from ray.autoscaler._private.fake_multi_node import node_provider as fake
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

from tests.support.archives import encode_lesion, write_archive
from tests.support.clusters import run_cluster_script
from tests.support.s3 import find_free_port

# Ray Data then requests more nodes within a short job, as it would in a long one.
FAST_SCALING_ENVIRONMENT = {
    "RAY_DATA_MIN_GAP_BETWEEN_AUTOSCALING_REQUESTS": "1",
    "RAY_DATA_CLUSTER_UTIL_AVG_WINDOW_S": "1",
}
DRIVER_SCRIPT = """
import json, sys
import ray
from ray.util.state import list_actors
from skinray.batch import ray_pipeline, score_archive
from skinray.cluster import autoscaling, connect_to_cluster, plan_workers
from skinray.errors import InputError
from skinray.serving.deployment import plan_replicas
from skinray.tuning import SweepConfig
from skinray.tuning.job import plan_trials

class ScoreImagesOnCpu(ray_pipeline.ScoreImages):
    def __init__(self, *arguments):
        ray.get_gpu_ids = list  # the actor would reject a simulated GPU
        super().__init__(*arguments)

def count_gpus():
    return ray.cluster_resources().get("GPU", 0)

ray_pipeline.ScoreImages = ScoreImagesOnCpu
ray_pipeline._MIN_GPU_CHUNKS_PER_TASK = 1
observed = {}
with connect_to_cluster():
    observed["initial_gpus"] = count_gpus()
    summary = score_archive(*sys.argv[1:])
    observed["scored"] = summary.new, summary.failure, count_gpus()
    actors = [actor for actor in list_actors(detail=True) if "ScoreImages" in actor.class_name]
    observed["actors"] = [actor.required_resources["GPU"] for actor in actors]
    observed["replicas"] = plan_replicas(2).count, count_gpus()
    observed["workers"] = plan_workers(2).threads, count_gpus()
    trial_plan, _ = plan_trials(SweepConfig(recipe="causalproto", concurrency=12))
    observed["trials"] = trial_plan.gpus, count_gpus()
    autoscaling.LAUNCH_TIMEOUT_SECONDS = 3
    try:
        plan_workers(4)
    except InputError as error:
        observed["error"] = str(error)
print(json.dumps(observed))
"""


@pytest.mark.slow
def test_autoscaling_adds_gpu_nodes_to_a_head_only_cluster(tmp_path, causalproto_model):
    port = find_free_port()
    config = {
        "cluster_name": "test",
        "max_workers": 3,
        # Ray's wheel has this provider, but not the defaults that its own type would load.
        "provider": {"type": "external", "module": f"{fake.__name__}.FakeMultiNodeProvider", "launch_multiple": True}
        | {"gcs_address": f"127.0.0.1:{port}", "disable_node_updaters": True, "disable_launch_config_check": True},
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in ("setup", "head_setup", "worker_setup", "worker_start_ray")},
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": {"CPU": 8, "GPU": 1, "object_store_memory": 10**8}, "node_config": {}},
        },
    }
    (tmp_path / "autoscaling.yaml").write_text(json.dumps(config))
    archive = write_archive(
        str(tmp_path / "archive"), {f"{index}.jpg": encode_lesion(index % 12) for index in range(40)}
    )
    launcher_environment = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
    }
    options = "--num-cpus=0", "--num-gpus=0", f"--autoscaling-config={tmp_path / 'autoscaling.yaml'}"
    with run_cluster_script(
        tmp_path, *options, port=port, AUTOSCALER_UPDATE_INTERVAL_S="1", **launcher_environment
    ) as (address, env):
        driver = subprocess.run(
            [sys.executable, "-c", DRIVER_SCRIPT, archive, causalproto_model, tmp_path / "results"],
            env=env
            | {"RAY_ADDRESS": address, "RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            | FAST_SCALING_ENVIRONMENT,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert driver.returncode == 0, driver.stderr
    assert json.loads(driver.stdout.splitlines()[-1]) == {
        "initial_gpus": 0,
        "scored": [40, None, 1],
        "actors": [0.5, 0.5],
        "replicas": [2, 1],
        "workers": [8, 2],
        "trials": [0.25, 3],
        "error": "the Ray cluster cannot fit 4 workers: with 3 GPUs the maximum is 3",
    }
