"""A single-machine Ray cluster for one command: loopback only, with token authentication and no telemetry."""

import logging
import os
import secrets
import site
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from skinray.cluster import ray_internals
from skinray.cluster.overrides import override_attribute, override_environment
from skinray.devices import MALLOC_ENVIRONMENT

_RAY_LOGGER_NAMES = ("ray", "ray.data", "ray.serve", "ray.train", "ray.tune")

logger = logging.getLogger(__name__)


@contextmanager
def run_local_cluster() -> Iterator[None]:
    """Start a cluster, connect to it, and stop it when the block ends.

    The output of Ray and its workers goes to Ray's log files, and also to the terminal if DEBUG logging is enabled.
    """
    import ray

    is_verbose = logger.isEnabledFor(logging.DEBUG)
    with ExitStack() as stack:
        head_home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="skinray-ray-")))
        # Ray's head queries three cloud metadata services unless its home directory contains this file.
        (head_home / "ray_bootstrap_config.yaml").write_text("{}")
        token_path = head_home / "token"
        stack.enter_context(_use_new_token(token_path))
        stack.enter_context(ray_internals.bind_to_loopback())
        stack.enter_context(override_environment({"RAY_DATA_DISABLE_PROGRESS_BARS": "1"}))

        worker_environment = {name: os.environ.get(name, value) for name, value in MALLOC_ENVIRONMENT.items()}
        worker_environment["HOME"] = str(Path.home())
        stack.callback(ray.shutdown)
        # Packages installed with `pip --user` are found through the home directory.
        with override_environment({"HOME": str(head_home), "PYTHONUSERBASE": site.getuserbase()}):
            context: Any = ray.init(
                address="local",
                logging_level=logging.ERROR,
                log_to_driver=is_verbose,
                runtime_env={"env_vars": worker_environment},
                **ray_internals.NO_PRESTART_OPTIONS,
            )

        stack.enter_context(_clean_up_if_killed(head_home))
        log_directory = Path(context.address_info["session_dir"], "logs")
        stack.enter_context(_redirect_ray_logs(log_directory / "skinray-driver.log"))
        if not is_verbose:
            stack.enter_context(ray_internals.redirect_driver_notices(logging.getLogger("ray").warning))
        logger.info(
            "Ray dashboard: http://%s (token in %s); logs in %s", context.dashboard_url, token_path, log_directory
        )
        yield


@contextmanager
def _use_new_token(token_path: Path) -> Iterator[None]:
    """Write a random token to `token_path`, and make Ray authenticate with it for the block."""
    token_path.write_text(secrets.token_hex(32))
    variables = {"RAY_AUTH_TOKEN": None, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(token_path)}
    with override_environment(variables):
        ray_internals.reset_auth_token_cache()
        try:
            yield
        finally:
            ray_internals.reset_auth_token_cache()


@contextmanager
def _clean_up_if_killed(head_home: Path) -> Iterator[None]:
    """Run a watchdog that deletes `head_home` and kills the raylet's agents if this process is killed.

    Ray's other processes exit with their driver, but the two agents spend a minute trying to report its death.
    """
    import psutil

    agent_pids = [str(child.pid) for child in psutil.Process(ray_internals.get_raylet_pid()).children()]
    # `read` returns when this process exits, since no other process holds the pipe.
    script = 'read _; rm -rf "$0"; kill -KILL "$@" 2>/dev/null'
    command = ["/bin/sh", "-c", script, str(head_home), *agent_pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


@contextmanager
def _redirect_ray_logs(log_path: Path) -> Iterator[None]:
    """Send the records of Ray's loggers in this process to `log_path`, and disable Ray Data's progress bars."""
    import ray.data  # configures its own logger on first import

    handler = logging.FileHandler(log_path)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s %(message)s"))
    with ExitStack() as stack:
        stack.callback(handler.close)
        for name in _RAY_LOGGER_NAMES:
            stack.enter_context(override_attribute(logging.getLogger(name), "handlers", [handler]))
            stack.enter_context(override_attribute(logging.getLogger(name), "propagate", False))
        logging.getLogger("ray").setLevel(logging.INFO)
        stack.enter_context(override_attribute(ray.data.DataContext.get_current(), "enable_progress_bars", False))
        yield
