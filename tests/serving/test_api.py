"""A replica's HTTP interface, served in this process."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import skinray
from skinray.batch import score_archive
from skinray.images import DecoderKilledError, DecoderPool
from tests.support.archives import encode_lesion, write_archive
from tests.support.serve_clients import ApiClient, serve_in_process

IMAGES = [encode_lesion(seed) for seed in range(4)]
TRUNCATED_IMAGE = IMAGES[1][:600]
FORM_FILE = ("images", ("a.jpg", IMAGES[0]))
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("api") / "results"


@pytest.fixture(scope="module")
def client(mica_model, results_directory: Path) -> Iterator[ApiClient]:
    with serve_in_process(mica_model, results_directory) as api_client:
        yield api_client


def read_current_rows(results_directory: Path) -> pd.DataFrame:
    return skinray.read_results(results_directory).set_index("uri")


def assert_is_current_row(response, results_directory: Path) -> None:
    assert response.status == 200
    result = response.json()
    row = read_current_rows(results_directory).loc[result["uri"]]
    assert row["sha256"] == result["sha256"]
    assert row["status"] == result["status"]
    assert row["scored_at"] == pd.Timestamp(result["scored_at"])
    assert row["probabilities"] == pytest.approx(result["probabilities"])


def test_score_stores_one_row_for_repeated_requests_and_returns_it(client, results_directory: Path) -> None:
    uri = "file:///no/such/<b>é #1.jpg"
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: client.score_image(IMAGES[0], uri=uri, version="7"), range(8)))
    responses.append(client.score_image(IMAGES[0], uri=uri, version="7"))
    rows = pd.read_parquet(results_directory)
    assert rows[rows["uri"] == uri]["version"].tolist() == ["7"]
    assert sum(int(response.headers["Skinray-Rows-Added"]) for response in responses) == 1
    for response in responses:
        assert_is_current_row(response, results_directory)


@pytest.mark.parametrize("other_bytes", [IMAGES[1], TRUNCATED_IMAGE], ids=["image", "damaged"])
def test_score_responds_409_to_other_bytes_for_a_scored_key(client, results_directory: Path, other_bytes) -> None:
    original = client.score_image(IMAGES[0], uri="conflict", version="1")
    conflict = client.score_image(other_bytes, uri="conflict", version="1")
    assert conflict.status == 409
    assert conflict.json()["diagnosis"] is None
    assert_is_current_row(original, results_directory)


@pytest.mark.parametrize("versions", [None, "aba"], ids=["default-version", "explicit-version"])
def test_score_makes_a_resent_version_current(client, results_directory: Path, versions: str | None) -> None:
    for index, image in enumerate([IMAGES[0], IMAGES[1], IMAGES[0]]):
        query = {"uri": f"restored/{versions}"} | ({"version": versions[index]} if versions else {})
        assert_is_current_row(client.score_image(image, **query), results_directory)


def test_score_replaces_the_error_row_of_a_damaged_upload(client, results_directory: Path) -> None:
    key = {"uri": "interrupted", "version": "1"}
    assert client.score_image(TRUNCATED_IMAGE, **key).status == 422
    assert client.score_image(b"", **key).status == 415
    assert read_current_rows(results_directory).loc["interrupted", "status"] == "error"
    assert_is_current_row(client.score_image(IMAGES[1], **key), results_directory)


def test_score_stores_a_row_again_after_its_part_was_deleted_and_replaced(mica_model, tmp_path, monkeypatch) -> None:
    monkeypatch.setattr("skinray.batch.job.has_cluster_address", lambda: False)
    results_directory = tmp_path / "results"
    with serve_in_process(mica_model, results_directory) as client:
        assert client.score_image(IMAGES[0], uri="deleted").status == 200
        max(results_directory.glob("part-*.parquet")).unlink()
        score_archive(write_archive(tmp_path / "archive", {"a.jpg": IMAGES[1]}), mica_model, results_directory)
        assert_is_current_row(client.score_image(IMAGES[0], uri="deleted"), results_directory)


def test_score_responds_503_and_stores_no_row_when_the_decoder_is_killed(client, results_directory, monkeypatch):
    def raise_killed(*_):
        raise DecoderKilledError("the decoder was killed")

    with monkeypatch.context() as patch:
        patch.setattr(DecoderPool, "decode", raise_killed)
        response = client.score_image(IMAGES[0], uri="killed")
    assert response.status == 503
    assert response.headers["Retry-After"] == "1"
    assert "killed" not in read_current_rows(results_directory).index
    assert_is_current_row(client.score_image(IMAGES[0], uri="killed"), results_directory)


def test_score_responds_503_while_results_cannot_be_written(client, results_directory: Path, tmp_path: Path) -> None:
    os.rename(results_directory, tmp_path / "moved")
    results_directory.touch()
    try:
        response = client.score_image(IMAGES[0], uri="unstored")
    finally:
        results_directory.unlink()
        os.rename(tmp_path / "moved", results_directory)
    assert response.status == 503
    assert response.headers["Retry-After"] == "1"
    assert_is_current_row(client.score_image(IMAGES[0], uri="unstored"), results_directory)


def test_score_isolates_a_bad_image_from_its_batch(client, results_directory: Path, tmp_path: Path) -> None:
    (tmp_path / "real.jpg").write_bytes(IMAGES[0])
    bodies = [IMAGES[0], TRUNCATED_IMAGE, IMAGES[2], str(tmp_path / "real.jpg").encode(), b"", IMAGES[3]]
    with ThreadPoolExecutor(6) as pool:
        assert [response.status for response in pool.map(client.score_image, bodies)] == [200, 422, 200, 415, 415, 200]

    uris = ["form/0", "form/1", "form/2"]
    fields = [("images", ("same.jpg", body)) for body in bodies[:3]] + [("uri", uri) for uri in uris]
    response = client.send_request("POST", "/v1/score", fields=fields)
    assert response.status == 200
    assert [row["uri"] for row in response.json()] == uris
    assert [row["status"] == "error" for row in response.json()] == [False, True, False]
    assert set(uris) <= set(read_current_rows(results_directory).index)


MALFORMED_REQUESTS = {
    "too many images": ("/v1/score", {"fields": [FORM_FILE] * 65}),
    "too many uris": ("/v1/score", {"fields": [FORM_FILE, ("uri", "a"), ("uri", "b")]}),
    "unknown field": ("/v1/score", {"fields": [("path", "a.jpg")]}),
    "invalid form": ("/v1/score", {"body": b"not a form", "headers": MULTIPART_HEADERS}),
    "long uri": ("/v1/score?uri=" + "x" * 5000, {"body": IMAGES[0]}),
    "deep JSON": ("/v1/intervene", {"body": b"[" * 100_000, "headers": JSON_HEADERS}),
    "NaN": ("/v1/intervene", {"body": b'{"values": {"a": NaN}, "corrections": {}}', "headers": JSON_HEADERS}),
    "surrogate": ("/v1/intervene", {"body": b'{"corrections": {"\\ud800": true}}', "headers": JSON_HEADERS}),
    "no concept values": ("/v1/intervene", {"json": {"corrections": {}}}),
}


@pytest.mark.parametrize("name", MALFORMED_REQUESTS)
def test_api_responds_4xx_with_a_message_to_a_malformed_request(client, name: str) -> None:
    path, options = MALFORMED_REQUESTS[name]
    response = client.send_request("POST", path, **options)
    assert response.status in (400, 422)
    assert response.json()["error"]


def test_api_limits_a_chunked_body_without_the_proxy(client) -> None:
    assert (
        client.send_request("POST", "/v1/intervene", body=iter([b" " * 1_000_001]), headers=JSON_HEADERS).status == 413
    )


def test_model_endpoint_reports_the_device(client, mica_model) -> None:
    metadata = client.send_request("GET", "/v1/model").json()
    assert metadata["model_id"] == skinray.load(mica_model).manifest.id
    assert metadata["device"] == "cpu"


def test_openapi_page_loads_nothing_from_other_sites(client) -> None:
    paths = client.send_request("GET", "/openapi.json").json()["paths"]
    assert set(paths) == {"/v1/score", "/v1/intervene", "/v1/model", "/healthz"}
    page = client.send_request("GET", "/docs").data.decode()
    assert "://" not in page
    assert "/docs/files/swagger-ui.css" in page
    assert client.send_request("GET", "/docs/files/swagger-ui.css").status == 200


def test_intervene_applies_corrections_to_a_result(client, mica_model) -> None:
    def post_intervention(body: dict):
        return client.send_request("POST", "/v1/intervene", json=body)

    result = client.score_image(IMAGES[0]).json()
    values = {concept["name"]: concept["value"] for concept in result["evidence"]}
    corrections = {name: value < 0.5 for name, value in values.items()}
    unchanged = post_intervention(result | {"corrections": {}}).json()
    assert unchanged["probabilities"] == pytest.approx(result["probabilities"], abs=1e-3)

    corrected = post_intervention({"values": values, "corrections": corrections}).json()
    expected = skinray.load(mica_model).intervene(values, corrections)
    assert corrected["diagnosis"] == expected["diagnosis"]
    assert corrected["explanation"] == expected["explanation"]
    assert corrected["probabilities"] != pytest.approx(result["probabilities"], abs=1e-3)
    assert post_intervention(result | {"corrections": {"typo": True}}).status == 422
    assert post_intervention(result | {"corrections": {}, "model_id": "another"}).status == 409
