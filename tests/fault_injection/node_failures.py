"""Kill a worker node during training, a sweep and scoring. pytest collects this long test only when it is named:

    pytest -s tests/fault_injection/node_failures.py

The cluster is a head and two worker nodes on this machine, with storage on moto's S3 server. Each job is sent with
`ray job submit`, and must finish on the remaining node with complete results. A replacement joins only afterwards.
"""

import io
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import psutil
import pytest

import skinray
from skinray import storage
from skinray.datasets import write_synthetic_source
from tests.support.archives import encode_lesion
from tests.support.clusters import run_cluster_script
from tests.support.fault_injection import SCORING_ACTOR_TITLE, TIMEOUT_SECONDS, count_result_commits, find_processes
from tests.support.recipes import build_tiny_overrides, format_set_options
from tests.support.waiting import wait_until

WORKER_NODE_COUNT = 2
EPOCH_COUNT = 100
TRIAL_COUNT = 6
ARCHIVE_FILE_COUNT = 3000
NODE_ENVIRONMENT = {"RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# `ray start` cannot add a node to a cluster that is bound to loopback.
NODE_SCRIPT = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
resources = {"num_cpus": 2, "object_store_memory": 2**29}
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **resources, **ports))
print("joined", flush=True)
signal.pause()
"""


class NodeFailure(NamedTuple):
    """Kill the node that runs a process titled `process_title`, once `condition` is true."""

    process_title: str
    condition: Callable[[], object]


class WorkerNodes:
    """The worker nodes of the cluster at `address`, each a process tree on this machine."""

    def __init__(self, address: str, environment: dict[str, str], log_path: Path) -> None:
        self._address = address
        self._environment = environment
        self._log_path = log_path
        self._nodes: list[psutil.Popen] = []

    def run_job(self, *command: str, failure: NodeFailure | None = None) -> None:
        """Submit `command` with all nodes running, inject `failure`, and assert that the job succeeds."""
        self._start_missing_nodes()
        start_time = time.monotonic()
        with self._log_path.open("w") as log:
            submit_command = ["ray", "job", "submit", "--", *command]
            job = subprocess.Popen(submit_command, env=self._environment, stdout=log, stderr=log)
            if failure:
                wait_until(lambda: job.poll() is not None or failure.condition(), TIMEOUT_SECONDS)
                assert job.poll() is None, self._log_path.read_text()
                host_nodes = [node for node in self._nodes if find_processes(node, failure.process_title)]
                assert host_nodes, f"no node runs {failure.process_title}"
                self._kill_node(host_nodes[0])
                print(f"{command[1]}: a node killed after {time.monotonic() - start_time:.0f} s", flush=True)
            assert job.wait(2 * TIMEOUT_SECONDS) == 0, self._log_path.read_text()
        print(f"{command[1]}: finished in {time.monotonic() - start_time:.0f} s", flush=True)

    def kill_nodes(self) -> None:
        while self._nodes:
            self._kill_node(self._nodes[0])

    def _start_missing_nodes(self) -> None:
        while len(self._nodes) < WORKER_NODE_COUNT:
            command = [sys.executable, "-c", NODE_SCRIPT, self._address]
            node = psutil.Popen(command, env=self._environment, stdout=subprocess.PIPE, text=True)
            self._nodes.append(node)
            assert "joined\n" in node.stdout

    def _kill_node(self, node: psutil.Popen) -> None:
        """Kill all processes of `node` at once, as a power failure would."""
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._nodes.remove(node)


@pytest.fixture
def nodes(tmp_path: Path) -> Iterator[WorkerNodes]:
    with run_cluster_script(tmp_path, "--num-cpus=0") as (address, environment):
        worker_nodes = WorkerNodes(address, environment | NODE_ENVIRONMENT, tmp_path / "job.log")
        yield worker_nodes
        worker_nodes.kill_nodes()


def test_training_tuning_and_scoring_survive_a_node_failure(s3: str, nodes: WorkerNodes) -> None:
    dataset, run, sweep, archive, results = (
        f"{s3}/{name}" for name in ("dataset", "run", "sweep", "archive", "results")
    )
    source = write_synthetic_source(f"{s3}/lesions", 120, size=64)
    nodes.run_job("skinray", "prepare", source, "--format=synthetic", f"--out={dataset}")

    options = format_set_options(
        build_tiny_overrides("causalproto", train__epochs=EPOCH_COUNT, train__patience=EPOCH_COUNT)
    )
    options.append(f"--data={dataset}")
    failure = NodeFailure("ray::RayTrainWorker", lambda: storage.list_names(f"{run}/_work/checkpoints"))
    nodes.run_job("python", "jobs/train.py", "causalproto", f"--out={run}", "--workers=2", *options, failure=failure)
    epochs = storage.read_json(f"{run}/history.json")["epochs"]
    assert [epoch["epoch"] for epoch in epochs] == list(range(1, EPOCH_COUNT + 1))

    options += ["--set=seeds=[0,1]", f"--set=trials={TRIAL_COUNT}", "--set=concurrency=2"]
    failure = NodeFailure("ray::ImplicitFunc", lambda: storage.list_names(f"{sweep}/trials"))
    nodes.run_job("python", "jobs/tune_causalproto.py", f"--out={sweep}", *options, failure=failure)
    trials = pd.read_parquet(io.BytesIO(storage.read_bytes(f"{sweep}/trials.parquet")))
    assert trials["status"].tolist() == ["complete"] * TRIAL_COUNT
    assert skinray.load(sweep).manifest.id

    files = {f"{archive}/{index}.jpg": encode_lesion(index % 16) for index in range(ARCHIVE_FILE_COUNT)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(storage.write_bytes, files.keys(), files.values()))
    failure = NodeFailure(SCORING_ACTOR_TITLE, lambda: count_result_commits(results) > 1)
    options = [f"--model={run}", f"--out={results}", "--workers=2"]
    nodes.run_job("python", "jobs/score_archive.py", archive, *options, failure=failure)
    filesystem, path = storage.get_filesystem(results)
    rows = pd.read_parquet(path, filesystem=filesystem, columns=["uri", "status"])
    assert sorted(rows["uri"]) == sorted(files)
    assert set(rows["status"]) == {"ok"}
