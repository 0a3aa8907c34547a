"""The cluster of cluster/local.sh, with ports and a token of its own, since others may be running."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.s3 import find_free_port


@contextmanager
def run_cluster_script(directory, *options, port=None, **variables):
    """Start a cluster whose jobs run in `directory`. Yield its address and an environment for the `ray` command."""
    for name in ("cluster", "jobs"):
        shutil.copytree(Path(__file__).parents[2] / name, directory / name)
    (directory / "token").write_text(os.urandom(16).hex())
    ports = {
        name: find_free_port() for name in ("dashboard-port", "dashboard-agent-listen-port", "ray-client-server-port")
    }
    ports |= {"port": port or find_free_port(), "min-worker-port": 0, "max-worker-port": 0}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_AUTH_TOKEN_PATH": str(directory / "token"),
        "XDG_STATE_HOME": str(directory),
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{ports['dashboard-port']}",
        **variables,
    }
    command = ["cluster/local.sh", *(f"--{name}={port}" for name, port in ports.items()), *options]
    with subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as head:
        try:
            assert any("Ray runtime started" in line for line in head.stdout)
            yield f"127.0.0.1:{ports['port']}", environment
        finally:
            head.terminate()
            time.sleep(2)
            os.killpg(head.pid, signal.SIGKILL)
