"""Responding with 503, in Serve's proxy, to requests that no replica will serve.

On its own, the proxy queues requests without a timeout while no replica runs, sends no response if a replica dies,
and is killed by `serve.shutdown` with its requests still open. A fixed timeout would not do: a legitimate request of
64 large images can take minutes.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skinray.cluster import get_serve_details
from skinray.serving.middleware import HttpError, HttpMiddleware, get_route_path
from skinray.serving.protocol import HEALTH_PATH, PROXY_HEALTH_PATH

DEPLOYMENT_NAME = "Scoring"
CONTROLLER_TIMEOUT_SECONDS = 5.0
POLL_INTERVAL_SECONDS = 1.0
DRAIN_TIMEOUT_SECONDS = 60.0
DRAIN_UPLOAD_TIMEOUT_SECONDS = 5.0

_SHUTDOWN_MESSAGE = "the deployment is shutting down"

logger = logging.getLogger(__name__)

# By each application's route prefix, whether it has a replica. None marks an application other than skinray's.
RouteAvailability = Mapping[str, bool | None]


@dataclass
class ProxyState:
    """The number of open requests in a proxy, and the monotonic time at which it began to drain them."""

    request_count: int = 0
    drain_start_time: float | None = None

    def drain_requests(self) -> int:
        """Refuse new requests from now on, and return the number of those that are still open."""
        if self.drain_start_time is None:
            self.drain_start_time = time.monotonic()
        return self.request_count

    def has_drained_for(self, seconds: float) -> bool:
        return self.drain_start_time is not None and time.monotonic() - self.drain_start_time >= seconds


# Serve constructs the middleware, so `drain_proxy` can reach its state only through the process.
PROCESS_STATE = ProxyState()


def drain_proxy() -> int:
    """Call `drain_requests` for the proxy in this process."""
    return PROCESS_STATE.drain_requests()


def fetch_route_availability() -> RouteAvailability:
    """Query Serve's controller for whether each application has a replica. A stopping one still serves requests."""
    availability: dict[str, bool | None] = {}
    for application in get_serve_details(CONTROLLER_TIMEOUT_SECONDS).applications.values():
        if application.route_prefix:
            deployment = application.deployments.get(DEPLOYMENT_NAME)
            has_replica = None if deployment is None else any(item.state != "STARTING" for item in deployment.replicas)
            availability[application.route_prefix] = has_replica
    return availability


class AvailabilityMiddleware(HttpMiddleware):
    """Responds with 503 if a request's replica dies, its application has no replica, or `state` is draining.

    `fetch_availability` queries Serve's controller, and may block. It is called at most once per poll interval, and
    only while requests are waiting.
    """

    def __init__(self, app: ASGIApp, fetch_availability: Callable[[], RouteAvailability], state: ProxyState) -> None:
        super().__init__(app)
        self._fetch_availability = fetch_availability
        self._state = state
        self._availability: asyncio.Task[RouteAvailability] | None = None
        self._fetch_time = -math.inf

    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._state.drain_start_time is not None:
            raise HttpError(503, _SHUTDOWN_MESSAGE)
        # A health check must not queue behind other requests, or a busy deployment would be reported as down.
        if self._state.request_count and _is_health_check(scope) and await self._has_replica(scope):
            await JSONResponse({"status": "ok"})(scope, receive, send)
            return
        self._state.request_count += 1
        try:
            await self._forward_request(scope, receive, send)
        finally:
            self._state.request_count -= 1

    async def _forward_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_uploading = True
        is_response_started = False
        failure_message = "the replica stopped before it responded; sending the request again is safe"

        async def receive_until_unavailable() -> Message:
            """Simulate a disconnect, which makes the proxy cancel the request, once it cannot be served."""
            nonlocal is_uploading, failure_message
            while True:
                if self._state.has_drained_for(DRAIN_UPLOAD_TIMEOUT_SECONDS if is_uploading else DRAIN_TIMEOUT_SECONDS):
                    failure_message = _SHUTDOWN_MESSAGE
                    return {"type": "http.disconnect"}
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_INTERVAL_SECONDS):
                        message = await receive()
                    is_uploading = message.get("more_body", False)
                    return message
                if not is_uploading and await self._has_replica(scope) is False and not is_response_started:
                    failure_message = "no replica is running"
                    return {"type": "http.disconnect"}

        async def send_and_record(message: Message) -> None:
            nonlocal is_response_started
            is_response_started = True
            await send(message)

        await self.app(scope, receive_until_unavailable, send_and_record)
        if not is_response_started:
            raise HttpError(503, failure_message)

    async def _has_replica(self, scope: Scope) -> bool | None:
        """Return whether the application that serves the request `scope` has a replica, or None if that is unknown."""
        is_stale = time.monotonic() - self._fetch_time >= POLL_INTERVAL_SECONDS
        if self._availability is None or (is_stale and self._availability.done()):
            self._fetch_time = time.monotonic()
            self._availability = asyncio.create_task(self._query_controller())
        availability = await asyncio.shield(self._availability)
        path = get_route_path(scope) + "/"
        route_prefixes = [prefix for prefix in availability if path.startswith(prefix.rstrip("/") + "/")]
        return availability[max(route_prefixes, key=len)] if route_prefixes else None

    async def _query_controller(self) -> RouteAvailability:
        try:
            return await asyncio.to_thread(self._fetch_availability)
        except Exception as error:  # replicas keep serving while the controller restarts
            logger.warning("could not query Serve's controller: %s", error)
            return {}


def _is_health_check(scope: Scope) -> bool:
    path = get_route_path(scope)
    return scope["method"] == "GET" and path.endswith(HEALTH_PATH) and path != PROXY_HEALTH_PATH
