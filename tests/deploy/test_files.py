"""Each deployment file, checked by the tool that will read it."""

import subprocess
from pathlib import Path

import kubernetes_validate
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support.programs import SKINRAY, require_program

ROOT = Path(__file__).parents[2]


def load_yaml_documents(relative_path):
    return list(yaml.safe_load_all((ROOT / relative_path).read_text()))


def test_the_launcher_config_matches_rays_schema_and_binds_the_dashboard_to_loopback():
    (config,) = load_yaml_documents("cluster/aws.yaml")
    validate_config(prepare_config(config))
    assert "--dashboard-host 127.0.0.1" in config["head_start_ray_commands"][-1]


def test_rays_autoscaler_reads_the_kuberay_cluster():
    cluster, _ = load_yaml_documents("cluster/kuberay.yaml")
    cluster["metadata"]["namespace"] = "default"
    node_types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    assert node_types["gpu"]["resources"]["GPU"] == 1
    assert node_types["headgroup"]["resources"]["CPU"] == 0
    assert cluster["spec"]["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]


def test_kubernetes_objects_match_their_schemas():
    cluster, policy = load_yaml_documents("cluster/kuberay.yaml")
    (nightly,) = load_yaml_documents("deploy/kubernetes/nightly.yaml")
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | group["template"] for group in groups]
    for manifest in (policy, nightly, *pods):
        assert kubernetes_validate.validate(manifest, "1.31", strict=True)


def test_systemd_accepts_the_nightly_units(tmp_path):
    for unit in (ROOT / "deploy/systemd").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/skinray/.venv/bin/skinray", str(SKINRAY)))
    process = subprocess.run(
        [require_program("systemd-analyze"), "verify", *tmp_path.iterdir()], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "skinray" not in process.stderr, process.stderr


def test_each_alert_fires_only_for_its_condition():
    process = subprocess.run(
        [require_program("promtool"), "test", "rules", Path(__file__).with_name("alerts.yml")],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
