import asyncio
import pickle

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import Response

from skinray.serving.body_buffer import BodyBufferMiddleware, BufferLimits
from tests.support.serve_clients import call_asgi_app, echo_body

LIMITS = BufferLimits(max_bytes=150, max_requests=3, block_bytes=16)


@given(st.lists(st.lists(st.binary(max_size=60), max_size=4), max_size=6))
def test_body_buffer_delivers_a_body_whole_or_refuses_it_and_releases_its_bytes(bodies: list[list[bytes]]) -> None:
    app = BodyBufferMiddleware(echo_body, LIMITS)
    for chunks in [*bodies, [b"x" * LIMITS.max_bytes]]:
        response = asyncio.run(call_asgi_app(app, chunks))
        if len(b"".join(chunks)) <= LIMITS.max_bytes:
            assert response.body == b"".join(chunks)
        else:
            assert response.status == 503


@pytest.mark.parametrize("stalled_chunks", [[b"x" * 150], [b"", b"", b""]], ids=["bytes", "requests"])
def test_body_buffer_at_its_limit_refuses_uploads_but_not_health_checks(stalled_chunks: list[bytes]) -> None:
    async def run_requests() -> None:
        app = BodyBufferMiddleware(echo_body, LIMITS)
        tasks = [asyncio.create_task(call_asgi_app(app, [chunk], stall=True)) for chunk in stalled_chunks]
        await asyncio.sleep(0)
        response = await call_asgi_app(app, [b"x" * 60])
        assert response.status == 503
        assert response.headers[b"retry-after"] == b"1"
        assert (await call_asgi_app(app, path="/healthz", method="GET")).status == 200
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert (await call_asgi_app(app, [b"x" * 60])).status == 200

    asyncio.run(run_requests())


def test_body_buffer_gives_the_proxy_one_block_at_a_time() -> None:
    batches = []

    async def read_like_the_proxy(scope, receive, send) -> None:
        queue = []

        async def fill_queue() -> None:
            while True:
                queue.append(await receive())

        task = asyncio.create_task(fill_queue())
        while not batches or batches[-1][-1]["more_body"]:
            await asyncio.sleep(0.005)
            if queue:
                batches.append(pickle.loads(pickle.dumps(queue)))
                queue.clear()
        task.cancel()
        await Response()(scope, receive, send)

    asyncio.run(call_asgi_app(BodyBufferMiddleware(read_like_the_proxy, LIMITS), [b"x" * 50]))
    assert [[len(message["body"]) for message in batch] for batch in batches] == [[16], [16], [16], [2]]


def test_body_buffer_admits_only_the_documented_bytes_and_returns_them_to_the_kernel() -> None:
    def get_resident_megabytes() -> float:
        return psutil.Process().memory_info().rss / 1e6

    async def upload_six_bodies() -> tuple[list[int], float]:
        may_respond = asyncio.Event()

        async def respond_later(scope, receive, send) -> None:
            await may_respond.wait()
            await Response()(scope, receive, send)

        app = BodyBufferMiddleware(respond_later)
        tasks = [asyncio.create_task(call_asgi_app(app, [b"x" * 100_000] * 950)) for _ in range(6)]
        await asyncio.sleep(0)
        peak_megabytes = get_resident_megabytes()
        may_respond.set()
        return [response.status for response in await asyncio.gather(*tasks)], peak_megabytes

    initial_megabytes = get_resident_megabytes()
    statuses, peak_megabytes = asyncio.run(upload_six_bodies())
    assert statuses == [200] * 3 + [503] * 3
    assert peak_megabytes - initial_megabytes < 320
    assert get_resident_megabytes() - initial_megabytes < 20
