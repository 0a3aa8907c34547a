"""The ASGI middleware that runs both in Serve's proxy and in each replica: authentication and per-request limits."""

import asyncio
import hmac
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skinray.images import MAX_FILE_BYTES
from skinray.serving.auth import TOKEN_VARIABLE, hash_token, is_loopback
from skinray.serving.protocol import DOCS_FILES_PATH, HEALTH_PATH, PROXY_HEALTH_PATH, RETRY_AFTER_SECONDS, SCORE_PATH

_PUBLIC_PATHS = (HEALTH_PATH, PROXY_HEALTH_PATH, "/docs", "/openapi.json")
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": str(RETRY_AFTER_SECONDS)}}


class HttpError(HTTPException):
    """An error that the client receives as `{"error": detail}`."""

    def to_response(self) -> JSONResponse:
        headers = {**_HEADERS_BY_STATUS.get(self.status_code, {}), **(self.headers or {})}
        # The detail may quote a client's JSON, which can contain lone surrogates that UTF-8 cannot encode.
        message = self.detail.encode(errors="backslashreplace").decode()
        return JSONResponse({"error": message}, self.status_code, headers)


class HttpMiddleware(ABC):
    """Base class that passes HTTP requests to `handle_request`, and refuses WebSockets, which the API doesn't use."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] != "http":
            await self.app(scope, receive, send)
        else:
            try:
                await self.handle_request(scope, receive, send)
            except HttpError as error:
                await error.to_response()(scope, receive, send)

    @abstractmethod
    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass the request to `self.app`, or raise `HttpError` before the response starts."""


class AuthMiddleware(HttpMiddleware):
    """Requires the token with the digest `token_digest` or, if that is None, a request addressed to loopback."""

    def __init__(self, app: ASGIApp, token_digest: str | None) -> None:
        super().__init__(app)
        self._token_digest = token_digest

    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _is_public(scope):
            self._authenticate_request(Headers(scope=scope))
        await self.app(scope, receive, send)

    def _authenticate_request(self, headers: Headers) -> None:
        if self._token_digest is not None:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(hash_token(token.strip()), self._token_digest):
                raise HttpError(401, "send the deployment's token as `Authorization: Bearer TOKEN`")
        # A web page in a local browser can reach loopback too, but its requests have its own site as Host or Origin.
        elif not all(map(_is_loopback_url, [f"//{headers.get('host', 'localhost')}", *headers.getlist("origin")])):
            raise HttpError(403, f"without {TOKEN_VARIABLE}, the deployment accepts only requests to localhost")


@dataclass
class RequestLimits:
    """The limits on the body of one request."""

    max_image_body_bytes: int = MAX_FILE_BYTES
    max_other_body_bytes: int = 1_000_000
    upload_timeout_seconds: float = 120


class RequestLimitMiddleware(HttpMiddleware):
    """Responds with 413 or 408 as soon as a body exceeds `limits`. It buffers nothing."""

    def __init__(self, app: ASGIApp, limits: RequestLimits | None = None) -> None:
        super().__init__(app)
        self._limits = limits or RequestLimits()

    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        max_bytes = self._get_max_body_bytes(scope)
        _check_body_size(get_content_length(scope), max_bytes)
        timeout_seconds = self._limits.upload_timeout_seconds
        deadline: float | None = asyncio.get_running_loop().time() + timeout_seconds
        received_bytes = 0

        async def receive_within_limits() -> Message:
            nonlocal deadline, received_bytes
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HttpError(408, f"the body did not arrive within {timeout_seconds:g} seconds") from None
            received_bytes += len(message.get("body", b""))
            _check_body_size(received_bytes, max_bytes)
            if not message.get("more_body"):
                deadline = None  # further calls wait for the client to disconnect
            return message

        await self.app(scope, receive_within_limits, send)

    def _get_max_body_bytes(self, scope: Scope) -> int:
        if _is_public(scope):
            return 0
        if scope["path"].endswith(SCORE_PATH):
            return self._limits.max_image_body_bytes
        return self._limits.max_other_body_bytes


def get_content_length(scope: Scope) -> int:
    """Return the Content-Length of the request `scope`, or 0 if it has none."""
    return int(Headers(scope=scope).get("content-length", 0))


def get_route_path(scope: Scope) -> str:
    """Return the path of the request `scope` without the ASGI root path."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def _check_body_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise HttpError(413, f"the body is larger than the limit of {max_bytes / 1e6:g} MB")


def _is_public(scope: Scope) -> bool:
    path = get_route_path(scope)
    return scope["method"] in ("GET", "HEAD") and (path in _PUBLIC_PATHS or path.startswith(DOCS_FILES_PATH + "/"))


def _is_loopback_url(url: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(url).hostname or "")
    return False
