"""Running the HTTP API, through `skinray serve` or in this process, and sending requests to it."""

import asyncio
import itertools
import os
import pickle
import socket
import subprocess
import tempfile
import threading
import urllib.parse
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple
from uuid import uuid4

import psutil
import pytest
import urllib3
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tests.support.programs import SKINRAY
from tests.support.s3 import find_free_port
from tests.support.waiting import wait_until


class ResponseRecord(NamedTuple):
    uri: str
    status: int
    model_id: str | None
    retry_after: str | None


class ApiClient:
    """An HTTP client for the API at `url`. It never retries."""

    def __init__(self, url: str, token: str | None = None) -> None:
        self.url = url
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = urllib3.PoolManager(maxsize=64, retries=False, timeout=180)

    def send_request(self, method: str, path: str, **options) -> urllib3.BaseHTTPResponse:
        return self._http.request(method, self.url + path, **{"headers": self.headers, **options})

    def score_image(self, data: bytes, **query: str) -> urllib3.BaseHTTPResponse:
        return self.send_request("POST", f"/v1/score?{urllib.parse.urlencode(query)}", body=data)

    @contextmanager
    def generate_load(
        self, bodies: Sequence[bytes], client_count: int, interval_seconds: float = 0
    ) -> Iterator[list[ResponseRecord]]:
        """Send `bodies` under new URIs from `client_count` threads during the block, and yield the growing records."""
        records: list[ResponseRecord] = []
        stop_event = threading.Event()
        indices = itertools.count()
        run_id = uuid4().hex

        def run_client() -> None:
            while not stop_event.wait(interval_seconds):
                index = next(indices)
                uri = f"load/{run_id}/{index}"
                response = self.score_image(bodies[index % len(bodies)], uri=uri)
                model_id = response.json()["model_id"] if response.status == 200 else None
                records.append(ResponseRecord(uri, response.status, model_id, response.headers.get("Retry-After")))

        with ThreadPoolExecutor(client_count) as pool:
            futures = [pool.submit(run_client) for _ in range(client_count)]
            try:
                yield records
            finally:
                stop_event.set()
            for future in futures:
                future.result()


class ServeProcess(NamedTuple):
    """A running `skinray serve`."""

    process: psutil.Popen
    client: ApiClient
    stderr: IO[str]

    def find_descendants(self, command_part: str) -> list[psutil.Process]:
        """Return the processes that the command started, and whose first argument contains `command_part`."""
        descendants = []
        for process in self.process.children(recursive=True):
            with suppress(psutil.Error):
                if command_part in "".join(process.cmdline()[:1]):
                    descendants.append(process)
        return descendants

    def read_stderr(self) -> str:
        self.stderr.seek(0)
        return self.stderr.read()


@contextmanager
def run_serve_command(model: object, out: object, *options: str, token: str | None = None) -> Iterator[ServeProcess]:
    """Run `skinray serve` during the block. If it is still running at the end, SIGTERM must make it exit with 0."""
    port = find_free_port()
    command = list(map(str, [SKINRAY, "serve", "--model", model, "--out", out, "--port", port, *options]))
    environment = os.environ | {"SKINRAY_TOKEN": token or ""}
    with (
        tempfile.TemporaryFile("a+") as stderr,
        psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=stderr) as process,
    ):
        server = ServeProcess(process, ApiClient(f"http://127.0.0.1:{port}", token), stderr)
        try:
            assert process.stdout.readline().startswith(b"Serving at"), server.read_stderr()
            yield server
        finally:
            was_running = process.poll() is None
            if was_running:
                process.terminate()
        if was_running:
            assert process.wait(120) == 0, server.read_stderr()


@contextmanager
def serve_in_process(model: object, out: object, token: str | None = None) -> Iterator[ApiClient]:
    """Serve a replica's API on loopback from a thread, without Ray."""
    import torch

    from skinray.serving.api import build_api
    from skinray.serving.auth import hash_token
    from skinray.serving.replica import ScoringService

    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        # This warning is the only part of `serve.batch` that needs a replica.
        patch.setattr(
            "ray.serve.batching._BatchQueue._warn_if_max_batch_size_exceeds_max_ongoing_requests", lambda _: 0
        )
        service = ScoringService(str(model), str(out), torch.get_num_threads(), require_gpu=False)
        api = build_api(service, token and hash_token(token))
        server = uvicorn.Server(uvicorn.Config(api, log_config=None, access_log=False))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield ApiClient(f"http://127.0.0.1:{listener.getsockname()[1]}", token)
        finally:
            server.should_exit = True
            thread.join()
            service.model.decoders.close()


class AsgiResponse(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    body: bytes


async def call_asgi_app(
    app, chunks: Iterable[bytes] | None = None, path="/v1/score", method="POST", stall=False, **headers
) -> AsgiResponse:
    """Send one request to the ASGI `app`. `chunks` is its body, which with `stall` never ends."""
    if chunks is not None and "content_length" not in headers:
        headers["transfer_encoding"] = "chunked"
    remaining_chunks = iter(chunks or ())
    is_body_complete = False
    messages = []

    async def receive():
        nonlocal is_body_complete
        chunk = next(remaining_chunks, None)
        if is_body_complete or (chunk is None and stall):
            await asyncio.Event().wait()
        is_body_complete = chunk is None
        return {"type": "http.request", "body": chunk or b"", "more_body": not is_body_complete}

    async def send(message):
        messages.append(message)

    raw_headers = [(name.replace("_", "-").encode(), value.encode("latin-1")) for name, value in headers.items()]
    await app({"type": "http", "method": method, "path": path, "headers": raw_headers}, receive, send)
    return AsgiResponse(messages[0]["status"], dict(messages[0]["headers"]), messages[1]["body"])


async def echo_body(scope, receive, send) -> None:
    """An ASGI application that responds with the request's body. It pickles messages, as Serve's proxy does."""

    async def receive_pickled():
        return pickle.loads(pickle.dumps(await receive()))

    with suppress(ClientDisconnect):
        await Response(await Request(scope, receive_pickled).body())(scope, receive, send)
