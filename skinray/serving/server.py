"""The life cycle of `skinray serve`: start Serve, monitor it, drain its requests and shut it down."""

import logging
import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from skinray.cluster import call_in_serve_proxies, connect_to_cluster
from skinray.errors import InputError, SkinrayError
from skinray.serving import guard
from skinray.serving.auth import DIGEST_VARIABLE, get_required_token_digest
from skinray.serving.availability import (
    CONTROLLER_TIMEOUT_SECONDS,
    DRAIN_TIMEOUT_SECONDS,
    RouteAvailability,
    drain_proxy,
    fetch_route_availability,
)
from skinray.serving.deployment import (
    ServeSettings,
    build_application,
    resolve_locations,
)

_APPLICATION_NAME = "skinray"
_ROUTE_PREFIX = "/"
_PROXY_HOOK_VARIABLE = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
_MONITOR_INTERVAL_SECONDS = 2.0
# Long enough for Ray to restart a controller that crashed.
_OUTAGE_TIMEOUT_SECONDS = 20.0
_DRAIN_POLL_INTERVAL_SECONDS = 0.1
# Time for the proxy to read the requests that were sent before the shutdown, but are still in the kernel's backlog.
_ACCEPT_BACKLOG_SECONDS = 1.0
# Ray raises ValueError for a named actor that no longer exists.
_CONTROLLER_ERRORS = (RayError, ValueError)

logger = logging.getLogger(__name__)


@contextmanager
def run_deployment(settings: ServeSettings, host: str, port: int) -> Iterator[str]:
    """Run the deployment on `host` and `port` for the duration of the block, and yield its URL.

    If the block ends without an exception, open requests are completed before Serve shuts down.
    """
    token_digest = get_required_token_digest(host)
    _check_port_is_free(host, port)
    resolve_locations(settings)  # fail before starting Ray
    with connect_to_cluster():
        if serve.status().proxies:
            raise InputError(
                "Ray Serve is already running on this cluster, with its own address and middleware: "
                "add skinray to its config file, as in deploy/serve.yaml"
            )
        application = build_application(settings, token_digest)
        try:
            _start_application(application, host, port, token_digest)
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
            _drain_requests()
        finally:
            serve.shutdown()  # type: ignore[no-untyped-call]


def monitor_deployment() -> NoReturn:
    """Block while the deployment exists, and raise `SkinrayError` once Ray has died or Serve has been shut down.

    Logs a warning while no replica runs, which is not fatal: Serve keeps trying to start one.
    """
    had_replica = True
    while True:
        time.sleep(_MONITOR_INTERVAL_SECONDS)
        has_replica = _wait_for_availability().get(_ROUTE_PREFIX)
        if has_replica is None:
            raise SkinrayError(f"the application `{_APPLICATION_NAME}` was deleted from Ray Serve")
        if had_replica and not has_replica:
            logger.warning("no replica is running: requests get 503 until Serve has started one")
        had_replica = has_replica


def _wait_for_availability() -> RouteAvailability:
    """Return the result of `fetch_route_availability`, or raise `SkinrayError` after the outage timeout."""
    responses: queue.SimpleQueue[RouteAvailability] = queue.SimpleQueue()
    is_abandoned = threading.Event()

    def query_controller() -> None:
        while not is_abandoned.is_set():
            try:
                return responses.put(fetch_route_availability())
            except _CONTROLLER_ERRORS:
                is_abandoned.wait(_MONITOR_INTERVAL_SECONDS)

    # If Ray's GCS has died, looking up the controller blocks, and takes no timeout.
    threading.Thread(target=query_controller, daemon=True).start()
    try:
        return responses.get(timeout=_OUTAGE_TIMEOUT_SECONDS)
    except queue.Empty:
        message = f"Ray has stopped: Serve's controller did not respond for {_OUTAGE_TIMEOUT_SECONDS:g} seconds"
        raise SkinrayError(message) from None
    finally:
        is_abandoned.set()


def _start_application(application: serve.Application, host: str, port: int, token_digest: str | None) -> None:
    environment = {
        _PROXY_HOOK_VARIABLE: f"{guard.__name__}.{guard.proxy_middleware.__name__}",
        DIGEST_VARIABLE: token_digest or "",
    }
    try:
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": host, "port": port},
            controller_options={"runtime_env": {"env_vars": environment}},
        )
        serve.run(application, name=_APPLICATION_NAME, route_prefix=_ROUTE_PREFIX)
    except (RuntimeError, TimeoutError, RayError, RayServeException) as error:
        raise _build_start_error(error) from error


def _build_start_error(error: Exception) -> SkinrayError:
    """Return the error to report for `error`. Serve keeps a replica's exception only as text, in its status."""
    status = serve.status().applications.get(_APPLICATION_NAME)
    messages = [deployment.message for deployment in status.deployments.values()] if status else []
    cause = "\n".join([str(error), *messages]).strip().splitlines()[-1]
    input_error_prefix = f"{InputError.__module__}.{InputError.__name__}: "
    error_type = InputError if cause.startswith(input_error_prefix) else SkinrayError
    return error_type(f"the deployment did not start: {cause.removeprefix(input_error_prefix)}")


def _drain_requests() -> None:
    """Make the proxy refuse new requests, and wait until it has responded to those that are open."""
    time.sleep(_ACCEPT_BACKLOG_SECONDS)
    deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS + CONTROLLER_TIMEOUT_SECONDS
    try:
        while any(call_in_serve_proxies(drain_proxy, _OUTAGE_TIMEOUT_SECONDS)) and time.monotonic() < deadline:
            time.sleep(_DRAIN_POLL_INTERVAL_SECONDS)
    except _CONTROLLER_ERRORS as error:
        logger.warning("could not drain open requests: %s", error)


def _check_port_is_free(host: str, port: int) -> None:
    """Raise `InputError` if `port` is in use. Serve sets SO_REUSEPORT, so it would share it with another deployment."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            raise InputError(f"cannot listen on {host} port {port}: {error.strerror}") from error
