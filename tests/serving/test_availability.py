import asyncio

import pytest
from starlette.responses import Response

from skinray.serving import availability
from skinray.serving.availability import AvailabilityMiddleware, ProxyState
from skinray.serving.body_buffer import BodyBufferMiddleware
from tests.support.serve_clients import call_asgi_app


@pytest.fixture(autouse=True)
def short_poll_interval(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(availability, "POLL_INTERVAL_SECONDS", 0.01)


def build_proxy(fetch_availability, state: ProxyState | None = None, response_seconds: float | None = 0.2):
    """Return the middleware around an application that responds after `response_seconds` (None: never)."""

    async def respond_unless_disconnected(scope, receive, send) -> None:
        try:
            async with asyncio.timeout(response_seconds):
                while (await receive())["type"] != "http.disconnect":
                    pass
        except TimeoutError:
            await Response()(scope, receive, send)

    app = BodyBufferMiddleware(respond_unless_disconnected)
    return AvailabilityMiddleware(app, fetch_availability, state or ProxyState())


@pytest.mark.parametrize(
    ("chunks", "path"), [([b"x"], "/v1/score"), (None, "/healthz"), (None, "/other-skin/v1/model")]
)
def test_availability_middleware_responds_503_without_a_replica(chunks, path: str) -> None:
    app = build_proxy(lambda: {"/": False, "/other": None}, response_seconds=None)
    response = asyncio.run(call_asgi_app(app, chunks, path=path, method="POST" if chunks else "GET"))
    assert response.status == 503
    assert response.headers[b"retry-after"] == b"1"
    assert b"no replica" in response.body


@pytest.mark.parametrize("path", ["/skin/v1/score", "/other/v1/score"])
def test_availability_middleware_waits_for_a_slow_replica_or_another_application(path: str) -> None:
    app = build_proxy(lambda: {"/": False, "/skin": True, "/other": None})
    assert asyncio.run(call_asgi_app(app, [b"x"], path=path)).status == 200


def test_availability_middleware_keeps_serving_without_the_controller() -> None:
    def raise_timeout():
        raise TimeoutError

    assert asyncio.run(call_asgi_app(build_proxy(raise_timeout), [b"x"])).status == 200


def test_availability_middleware_does_not_queue_a_health_check_behind_requests() -> None:
    async def run_requests() -> int:
        app = build_proxy(lambda: {"/": True}, response_seconds=None)
        queued_request = asyncio.create_task(call_asgi_app(app, [b"x"]))
        await asyncio.sleep(0)
        response = await asyncio.wait_for(call_asgi_app(app, path="/healthz", method="GET"), 60)
        queued_request.cancel()
        return response.status

    assert asyncio.run(run_requests()) == 200


def test_drain_requests_completes_open_requests_and_refuses_new_and_stalled_ones(monkeypatch) -> None:
    monkeypatch.setattr(availability, "DRAIN_UPLOAD_TIMEOUT_SECONDS", 0.02)

    async def run_requests() -> None:
        state = ProxyState()
        app = build_proxy(lambda: {"/": True}, state)
        open_request = asyncio.create_task(call_asgi_app(app, [b"x"]))
        stalled_request = asyncio.create_task(call_asgi_app(app, [b"x"], stall=True))
        await asyncio.sleep(0)
        assert state.drain_requests() == 2
        assert (await call_asgi_app(app, [b"x"])).status == 503
        assert (await call_asgi_app(app, path="/healthz", method="GET")).status == 503
        assert (await stalled_request).status == 503
        assert (await open_request).status == 200
        assert state.drain_requests() == 0

    asyncio.run(run_requests())


def test_drain_requests_responds_503_after_its_timeout(monkeypatch) -> None:
    monkeypatch.setattr(availability, "DRAIN_TIMEOUT_SECONDS", 0.02)

    async def run_request() -> int:
        state = ProxyState()
        request = asyncio.create_task(call_asgi_app(build_proxy(lambda: {"/": True}, state, None), [b"x"]))
        await asyncio.sleep(0)
        state.drain_requests()
        return (await request).status

    assert asyncio.run(run_request()) == 503
