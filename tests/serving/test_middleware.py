import asyncio
from dataclasses import replace

import pytest

from skinray.serving.auth import hash_token
from skinray.serving.body_buffer import BodyBufferMiddleware
from skinray.serving.middleware import AuthMiddleware, RequestLimitMiddleware, RequestLimits
from tests.support.serve_clients import call_asgi_app, echo_body

LIMITS = RequestLimits(max_image_body_bytes=100, max_other_body_bytes=10)


def get_status(app, *arguments, **options) -> int:
    return asyncio.run(call_asgi_app(app, *arguments, **options)).status


def test_auth_middleware_requires_the_token_except_for_health_and_docs() -> None:
    app = AuthMiddleware(echo_body, hash_token("secret"))
    for invalid in ("", "Bearer", "Bearer secre", "Basic secret", "Bearer é", f"Bearer {hash_token('secret')}"):
        assert get_status(app, authorization=invalid) == 401
    assert get_status(app, authorization="bearer secret") == 200
    paths = ("/healthz", "/docs", "/v1/model", "/-/routes")
    assert [get_status(app, path=path, method="GET") for path in paths] == [200, 200, 401, 401]


def test_auth_middleware_without_a_token_refuses_other_hosts_and_origins() -> None:
    app = AuthMiddleware(echo_body, None)
    assert get_status(app, host="[::1]:8000", origin="http://localhost:8000") == 200
    assert get_status(app, host="example.org:8000") == 403
    assert get_status(app, host="127.0.0.1:8000", origin="https://example.org") == 403


@pytest.mark.parametrize("inner_app", [echo_body, BodyBufferMiddleware(echo_body)], ids=["streamed", "buffered"])
def test_request_limit_middleware_stops_reading_an_oversized_body(inner_app) -> None:
    app = RequestLimitMiddleware(inner_app, LIMITS)
    chunks = iter([b"x" * 10] * 1000)
    assert get_status(app, chunks, content_length="10000") == 413
    assert get_status(app, chunks) == 413
    assert len(list(chunks)) == 1000 - 11
    assert get_status(app, [b"x" * 100]) == 200
    assert get_status(app, [b"x" * 11], path="/v1/intervene") == 413
    assert get_status(app, [b"x"], path="/healthz", method="GET") == 413


def test_request_limit_middleware_times_out_an_upload_but_not_a_response() -> None:
    async def respond_slowly(scope, receive, send) -> None:
        await asyncio.sleep(0.1)
        await echo_body(scope, receive, send)

    app = RequestLimitMiddleware(BodyBufferMiddleware(respond_slowly), replace(LIMITS, upload_timeout_seconds=0.01))
    assert get_status(app, [b"x"], stall=True) == 408
    assert get_status(app, [b"x"]) == 200
