import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import ray

from tests.support.waiting import wait_until

# Every Python process of the cluster loads this. It blocks and logs any request to a host other than loopback.
NETWORK_AUDIT_HOOK = """
import os, sys

def block_external_request(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.environ["BLOCKED_REQUEST_LOG"], "a") as log:
            print(event, host, sys.argv[0], file=log)
        raise OSError("only loopback is allowed")

sys.addaudithook(block_external_request)
"""

DRIVER_SCRIPT = """
import json, os, sys, urllib.error, urllib.request
import ray
from skinray.cli import configure_logging
from skinray.cluster import connect_to_cluster

configure_logging(verbose=False)
with connect_to_cluster(), connect_to_cluster():
    rows = ray.data.range(2).map(lambda row: {"home": os.environ["HOME"]}).take_all()
    try:
        status = urllib.request.urlopen(f"http://{ray._private.worker.get_dashboard_url()}/api/jobs/").status
    except urllib.error.HTTPError as error:
        status = error.code
    print(json.dumps({"rows": rows, "status": status, "gcs": ray.get_runtime_context().gcs_address}), flush=True)
    sys.stdin.read()
"""


def test_local_cluster_uses_only_loopback_and_exits_with_its_driver(tmp_path: Path, cluster: None) -> None:
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "sitecustomize.py").write_text(NETWORK_AUDIT_HOOK)
    environment = {
        "HOME": str(home),
        "PATH": os.environ["PATH"],
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "BLOCKED_REQUEST_LOG": str(tmp_path / "blocked.log"),
    }
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", DRIVER_SCRIPT], env=environment, text=True, **pipes) as driver:
        try:
            observed = json.loads(driver.stdout.readline())
            descendants = psutil.Process(driver.pid).children(recursive=True)
            pids = {process.pid for process in descendants}
            listening = {
                socket.laddr.ip
                for socket in psutil.net_connections()
                if socket.status == "LISTEN" and socket.pid in pids
            }
        finally:
            driver.send_signal(signal.SIGKILL)
        stderr = driver.stderr.read()

    assert observed["gcs"] != ray.get_runtime_context().gcs_address
    assert observed["rows"] == [{"home": str(home)}] * 2
    assert observed["status"] == 401
    assert listening
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert len(stderr.splitlines()) == 1
    assert stderr.startswith("Ray dashboard: http://127.0.0.1:")
    assert not (tmp_path / "blocked.log").exists(), (tmp_path / "blocked.log").read_text()
    assert list(home.iterdir()) == []

    # Without the watchdog, two of Ray's agents would run for a minute.
    wait_until(lambda: not any(map(is_alive, descendants)), timeout_seconds=45)
    assert not Path(re.search(r"token in (.*)\);", stderr)[1]).exists()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_connect_to_cluster_joins_ray_address_and_leaves_it_running(cluster: None) -> None:
    address = ray.get_runtime_context().gcs_address
    script = (
        "import ray; from skinray.cluster import connect_to_cluster\n"
        "with connect_to_cluster(): print(ray.get_runtime_context().gcs_address)\n"
        "print(ray.is_initialized())"
    )
    joined = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"RAY_ADDRESS": address}, capture_output=True, text=True
    )
    assert joined.stdout.split()[-2:] == [address, "False"], joined.stderr
    assert ray.get(ray.remote(lambda: 7).remote()) == 7
