"""`skinray serve` on a real Ray. The tests share one deployment, and each leaves it serving MICA or stopped."""

import hashlib
import http.client
import os
import resource
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import duckdb
import psutil
import pytest
import torch

import skinray
from skinray.batch import score_archive
from skinray.bundle import read_manifest
from skinray.images import MAX_FILE_BYTES
from skinray.results import SCHEMA
from tests.support.archives import encode_lesion, write_archive
from tests.support.s3 import find_free_port
from tests.support.serve_clients import ApiClient, ServeProcess, run_serve_command
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

IMAGES = [encode_lesion(seed) for seed in range(12)]
REPLICA_COMMAND = "ray::ServeReplica"


@pytest.fixture(scope="module")
def directory(tmp_path_factory: pytest.TempPathFactory, mica_model) -> Path:
    """The directory of the deployment's `results`, and of its `model`, which is a symbolic link."""
    path = tmp_path_factory.mktemp("serve")
    (path / "model").symlink_to(mica_model)
    return path


@pytest.fixture(scope="module")
def get_server(directory: Path) -> Iterator[Callable[[], ServeProcess]]:
    """A function that returns the shared deployment, and starts another if a test has stopped it."""
    servers = []
    with ExitStack() as stack:

        def get_running_server() -> ServeProcess:
            if not servers or servers[-1].process.poll() is not None:
                arguments = (directory / "model", directory / "results", "--max-replicas", "2")
                servers.append(stack.enter_context(run_serve_command(*arguments, token="secret")))
            return servers[-1]

        yield get_running_server


@pytest.fixture
def server(get_server) -> ServeProcess:
    return get_server()


def read_stored_uris(directory: Path) -> set[str]:
    return set(skinray.read_results(directory / "results", columns=["uri"])["uri"])


def replace_model_link(directory: Path, model: object) -> None:
    (directory / "next").symlink_to(str(model))
    os.replace(directory / "next", directory / "model")


def open_connection(client: ApiClient) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection(urlsplit(client.url).netloc, timeout=180))


def assert_matches_predict(client: ApiClient, model: object) -> None:
    with ThreadPoolExecutor(len(IMAGES)) as pool:
        results = [response.json() for response in pool.map(client.score_image, IMAGES)]
    for result, expected in zip(results, skinray.load(model).predict(IMAGES), strict=True):
        assert list(result) == SCHEMA.names
        assert result["model_id"] == expected.model_id
        assert result["diagnosis"] == expected.diagnosis
        assert result["probabilities"] == pytest.approx(expected.probabilities, abs=0.01)


def test_serve_matches_predict(server: ServeProcess, mica_model) -> None:
    assert_matches_predict(server.client, mica_model)


def test_serve_checks_the_token_and_the_size_in_the_proxy(server: ServeProcess) -> None:
    client = server.client
    assert client.send_request("POST", "/v1/score", body=IMAGES[0], headers={}).status == 401
    assert client.send_request("GET", "/-/routes", headers={}).status == 401
    for path in ("/healthz", "/docs", "/docs/files/swagger-ui.css"):
        assert client.send_request("GET", path, headers={}).status == 200
    with open_connection(client) as connection:
        connection.request("POST", "/v1/score", headers=client.headers | {"Content-Length": str(MAX_FILE_BYTES + 1)})
        assert connection.getresponse().status == 413


def measure_own_memory(process: psutil.Process) -> int:
    """Return the resident bytes of `process` outside Ray's object store, whose pages the raylet owns and reuses."""
    return sum(mapping.rss for mapping in process.memory_maps() if "plasma" not in mapping.path)


def test_serve_passes_a_large_body_whole_and_the_proxy_keeps_no_copy(server: ServeProcess) -> None:
    (proxy,) = server.find_descendants("ray::ProxyActor")
    initial_bytes = measure_own_memory(proxy)
    body = IMAGES[0] + os.urandom(95_000_000)
    assert server.client.score_image(body).json()["sha256"] == hashlib.sha256(body).hexdigest()
    assert measure_own_memory(proxy) - initial_bytes < len(body) / 4


def test_serve_stays_healthy_with_1024_stalled_uploads(server: ServeProcess) -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 4096), hard_limit))
    client = server.client
    with ExitStack() as stack:
        for _ in range(1024):
            connection = stack.enter_context(open_connection(client))
            connection.request("POST", "/v1/score", b"x", client.headers | {"Content-Length": "100"})
        wait_until(lambda: client.score_image(IMAGES[0]).status == 503)
        assert client.send_request("GET", "/healthz").status == 200
    wait_until(lambda: client.score_image(IMAGES[0]).status == 200)


def test_serve_changes_the_model_without_dropping_a_request(
    server: ServeProcess, directory: Path, tmp_path: Path, mica_model, causalproto_model, monkeypatch
) -> None:
    def wait_until_served(model: object) -> None:
        model_id = read_manifest(model).id
        wait_until(lambda: [record.model_id for record in records[-30:]] == [model_id] * 30)

    client = server.client
    with client.generate_load(IMAGES, client_count=4, interval_seconds=0.05) as records:
        wait_until_served(mica_model)
        replace_model_link(directory, causalproto_model)
        wait_until_served(causalproto_model)
        assert_matches_predict(client, causalproto_model)
        assert client.send_request("POST", "/v1/intervene", json={"corrections": {}}).status == 422
        replace_model_link(directory, mica_model)
        wait_until_served(mica_model)
    assert {record.status for record in records} == {200}
    assert {record.uri for record in records} <= read_stored_uris(directory)

    # The rows of both models, from Serve and from batch runs, read as one table.
    monkeypatch.setattr("skinray.batch.job.has_cluster_address", lambda: False)
    archive = write_archive(tmp_path / "archive", {"a.jpg": IMAGES[0]})
    for model in (mica_model, causalproto_model):
        score_archive(archive, model, directory / "results")
    query = "select distinct model_id, uri = $batch from read_parquet($files) where uri like 'load/%' or uri = $batch"
    parameters = {"files": f"{directory}/results/*.parquet", "batch": f"{archive}/a.jpg"}
    assert len(duckdb.execute(query, parameters).fetchall()) == 4


def test_serve_loses_no_acknowledged_row_when_a_replica_is_killed(server: ServeProcess, directory: Path) -> None:
    with server.client.generate_load(IMAGES, client_count=16, interval_seconds=0.02) as records:
        wait_until(lambda: len(records) > 50)
        server.find_descendants(REPLICA_COMMAND)[0].kill()
        kill_index = len(records)
        wait_until(lambda: sum(record.status == 200 for record in records[kill_index:]) > 100)
    assert {(record.status, record.retry_after) for record in records} <= {(200, None), (503, "1")}
    assert {record.uri for record in records if record.status == 200} <= read_stored_uris(directory)


def test_serve_responds_503_without_a_replica_and_recovers(server: ServeProcess, directory: Path, mica_model) -> None:
    client = server.client
    replace_model_link(directory, directory / "missing")
    try:
        for replica in server.find_descendants(REPLICA_COMMAND):
            replica.kill()
        wait_until(lambda: "no replica is running" in server.read_stderr())
        for response in (client.score_image(IMAGES[0]), client.send_request("GET", "/healthz")):
            assert response.status == 503
            assert response.headers["Retry-After"] == "1"
            assert response.json() == {"error": "no replica is running"}
    finally:
        replace_model_link(directory, mica_model)
    wait_until(lambda: client.score_image(IMAGES[0]).status == 200)


def test_serve_drains_open_requests_on_sigterm(server: ServeProcess, directory: Path) -> None:
    client = server.client
    uris = [f"drain/{index}" for index in range(150)]
    # Suspended replicas keep every request open until the drain has begun.
    replicas = server.find_descendants(REPLICA_COMMAND)
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(client)) for _ in uris]
        with ExitStack() as suspension:
            for replica in replicas:
                replica.suspend()
                suspension.callback(replica.resume)
            for connection, uri in zip(connections, uris, strict=True):
                connection.request("POST", f"/v1/score?uri={uri}", IMAGES[0], client.headers)
            # The proxy accepts connections in order, so it has accepted those once a new one gets a response.
            assert ApiClient(client.url).send_request("GET", "/-/healthz").status == 200
            server.process.terminate()
            wait_until(lambda: client.send_request("GET", "/-/healthz").status == 503)
            assert client.score_image(IMAGES[0]).status == 503
        responses = [connection.getresponse() for connection in connections]
        failures = [(response.status, response.read()) for response in responses if response.status != 200]
    assert server.process.wait(120) == 0
    assert not failures
    assert set(uris) <= read_stored_uris(directory)


def test_serve_exits_with_1_when_ray_dies(server: ServeProcess) -> None:
    (gcs_server,) = server.find_descendants("gcs_server")
    gcs_server.kill()
    assert server.process.wait(120) == 1
    assert "skinray: Ray has stopped" in server.read_stderr()
    assert "Traceback" not in server.read_stderr()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where torch has no GPU")
def test_serve_refuses_a_reserved_gpu_that_torch_cannot_use(tmp_path: Path, mica_model, skinray_cli, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    process = skinray_cli("serve", "--model", mica_model, "--out", tmp_path, "--port", find_free_port())
    assert process.returncode == 2
    assert "NVIDIA driver" in process.stderr
    assert "Traceback" not in process.stderr


def test_serve_refuses_a_public_host_without_a_token_and_a_port_in_use(tmp_path, mica_model, skinray_cli) -> None:
    command = ("serve", "--model", mica_model, "--out", tmp_path / "out")
    # This address is reserved for documentation, so nothing can listen on it even if the check fails.
    process = skinray_cli(*command, "--host", "192.0.2.1")
    assert process.returncode == 2
    assert "without a token" in process.stderr
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as listener:
        process = skinray_cli(*command, "--port", listener.getsockname()[1])
    assert process.returncode == 2
    assert "cannot listen" in process.stderr
    assert not (tmp_path / "out").exists()
