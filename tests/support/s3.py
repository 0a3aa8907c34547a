"""Fixtures for a real S3 server (moto) on loopback."""

import http.client
import http.server
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import pytest

from skinray import storage

# Above the ports of Ray's workers, and below those that the kernel assigns: a port from either range may be taken
# between the probe and its use.
_PORTS = range(20_000, 32_768)
_candidates = itertools.islice(itertools.cycle(_PORTS), os.getpid() * 97 % len(_PORTS), None)


def find_free_port() -> int:
    """Return an unused loopback port, a different one on each call."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", next(_candidates)))
            return probe.getsockname()[1]


@contextmanager
def run_moto_server(port: int, **settings: str) -> Iterator[str]:
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 120
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None and time.monotonic() < deadline, "moto's server did not start"
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


@contextmanager
def use_loopback_endpoint(port: int) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield


def create_bucket() -> str:
    uri = f"s3://test-{uuid.uuid4().hex[:12]}"
    filesystem, bucket = storage.get_filesystem(uri)
    filesystem.call_s3("create_bucket", Bucket=bucket)
    return uri


@contextmanager
def serve_temporary_bucket() -> Iterator[str]:
    """Start a server and yield the URI of an empty bucket, for code that cannot use fixtures."""
    with use_loopback_endpoint(port := find_free_port()), run_moto_server(port):
        yield create_bucket()


@pytest.fixture(scope="session", autouse=True)
def s3_port() -> Iterator[int]:
    """Point the AWS settings at loopback before any test: Ray's workers inherit them, and nothing can reach AWS."""
    with use_loopback_endpoint(port := find_free_port()):
        yield port


@pytest.fixture(scope="session")
def s3_server(s3_port: int) -> Iterator[str]:
    with run_moto_server(s3_port) as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_server: str) -> str:
    """The URI of a new, empty bucket."""
    return create_bucket()


class _FaultInjectingHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # so that `Expect: 100-continue` is answered

    def forward_request(self) -> None:
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault := self.server.select_fault(self):
            status, code = fault
            body = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            headers = [("Content-Length", len(body))]
        else:
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as upstream:
                upstream.request(self.command, self.path, request_body, dict(self.headers))
                response = upstream.getresponse()
                status, headers, body = response.status, response.getheaders(), response.read()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request


@pytest.fixture
def s3_proxy(s3: str, s3_port: int, monkeypatch: pytest.MonkeyPatch) -> Iterator[http.server.HTTPServer]:
    """A proxy in front of moto. Set its `select_fault` to a function from a request to `(status, code)` or None."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _FaultInjectingHandler) as proxy:
        proxy.upstream_port = s3_port
        proxy.select_fault = lambda request: None
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        yield proxy
        proxy.shutdown()
