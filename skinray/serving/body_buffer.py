"""Buffering request bodies in Serve's proxy, within a memory limit.

The proxy reads a body as fast as `receive` returns it, whether or not a replica has capacity. When a replica asks for
the body, the proxy pickles all that it has read and copies the pickle to the object store. To avoid those two copies
of a whole body, this middleware returns one block at a time, and the next only after the proxy has pickled the last.
"""

import asyncio
import mmap
from collections.abc import AsyncGenerator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from skinray.serving.middleware import HttpError, HttpMiddleware, get_content_length


@dataclass
class BufferLimits:
    """The limits on all requests with a body in one proxy, from their first byte to their response."""

    # The blocks in transit add about 130 MB to this, in the heap and in Ray's object store.
    max_bytes: int = 320_000_000
    max_requests: int = 1024
    # Each block costs a round trip from the replica, and exists twice while it is in transit.
    block_bytes: int = 1_000_000


class BodyBufferMiddleware(HttpMiddleware):
    """Reads a whole body before it passes the request on, so that a slow client occupies no replica.

    Responds with 503 to a request that would exceed `limits`. A request without a body, such as a health check, is
    exempt.
    """

    def __init__(self, app: ASGIApp, limits: BufferLimits | None = None) -> None:
        super().__init__(app)
        self._limits = limits or BufferLimits()
        self._request_count = 0
        self._buffered_bytes = 0

    async def handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        content_length = get_content_length(scope)
        if not content_length and "transfer-encoding" not in Headers(scope=scope):
            await self.app(scope, receive, send)
            return
        if self._request_count >= self._limits.max_requests:
            raise HttpError(503, f"the deployment is at its limit of {self._limits.max_requests} uploads")
        self._check_capacity(content_length)

        self._request_count += 1
        with closing(_Body(self._limits.block_bytes)) as body:
            try:
                # Only received bytes count, so a stalled upload cannot reserve its whole Content-Length.
                async for chunk in Request(scope, receive).stream():
                    self._check_capacity(len(chunk))
                    body.append(chunk)
                    self._buffered_bytes += len(chunk)
                await self._forward_request(scope, body, receive, send)
            except ClientDisconnect:
                pass
            finally:
                self._request_count -= 1
                self._buffered_bytes -= body.byte_count

    async def _forward_request(self, scope: Scope, body: "_Body", receive: Receive, send: Send) -> None:
        # After the body, the only message that `receive` returns is `http.disconnect`.
        disconnect = asyncio.ensure_future(receive())
        messages = body.iter_messages(disconnect)
        try:
            await self.app(scope, lambda: anext(messages), send)
        finally:
            disconnect.cancel()

    def _check_capacity(self, byte_count: int) -> None:
        if self._buffered_bytes + byte_count > self._limits.max_bytes:
            raise HttpError(503, f"the deployment is at its limit of {self._limits.max_bytes / 1e6:g} MB of uploads")


class _BlockMessage(dict[str, Any]):
    """An ASGI `http.request` message that is unpickled with the contents of `block` as its body.

    Serve's proxy reads only the message's type, and pickles it when a replica asks for it. So pickling is the one
    signal of the replica's progress, and `pickled` reports it.
    """

    def __init__(self, block: mmap.mmap, more_body: bool) -> None:
        super().__init__(type="http.request", more_body=more_body)
        self._block = block
        self.pickled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def __reduce__(self) -> tuple[type[dict[str, Any]], tuple[Message]]:
        with self._block as block:
            data = block[: block.tell()]
        self.pickled.set_result(None)
        return dict, ({**self, "body": data},)


class _Body:
    """A request's body in anonymous memory maps, which return to the kernel on closing. The heap's memory may not."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._blocks: list[mmap.mmap] = []
        self.byte_count = 0

    def append(self, chunk: bytes) -> None:
        remaining = memoryview(chunk)
        while remaining:
            offset = self.byte_count % self._block_bytes
            if offset == 0:
                self._blocks.append(mmap.mmap(-1, self._block_bytes))
            written_bytes = self._blocks[-1].write(remaining[: self._block_bytes - offset])
            self.byte_count += written_bytes
            remaining = remaining[written_bytes:]

    async def iter_messages(self, disconnect: asyncio.Future[Message]) -> AsyncGenerator[Message, None]:
        """Yield each block once the previous one is pickled, and then, or earlier, the result of `disconnect`."""
        if not self._blocks:
            yield {"type": "http.request", "body": b"", "more_body": False}
        for block in self._blocks:
            message = _BlockMessage(block, more_body=block is not self._blocks[-1])
            yield message
            futures: list[asyncio.Future[Any]] = [message.pickled, disconnect]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if disconnect.done():
                break
        yield await disconnect

    def close(self) -> None:
        for block in self._blocks:
            block.close()
