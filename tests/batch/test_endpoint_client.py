"""`score --endpoint` against a replica's API in this process."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pytest

import skinray
from skinray.batch import endpoint_client, score_archive
from skinray.errors import InputError
from skinray.images import DecoderKilledError, DecoderPool, ImageError
from skinray.results import ResultsWriter, RunSummary
from tests.support.archives import encode_lesion, write_archive
from tests.support.serve_clients import serve_in_process

TOKEN = "secret"
COMPARED_COLUMNS = ["uri", "version", "sha256", "status", "error", "diagnosis"]
COMPARED_FIELDS = ["new", "skipped", "errors", "not_images", "unfetched", "removed", "failure", "device"]


@pytest.fixture(autouse=True)
def configure_client(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SKINRAY_TOKEN", TOKEN)
    monkeypatch.setattr("skinray.batch.job.has_cluster_address", lambda: False)


@pytest.fixture
def url(mica_model, tmp_path: Path) -> Iterator[str]:
    with serve_in_process(mica_model, tmp_path / "remote", TOKEN) as client:
        yield client.url


@pytest.fixture
def score_both_ways(url: str, mica_model, tmp_path: Path):
    """A function that scores `tmp_path/archive` locally and through the endpoint, and asserts the same outcome."""

    def read_rows(name: str) -> pd.DataFrame:
        return skinray.read_results(tmp_path / name, columns=COMPARED_COLUMNS).sort_values("uri", ignore_index=True)

    def score_and_compare(**options) -> RunSummary:
        arguments = (tmp_path / "archive", mica_model)
        expected = score_archive(*arguments, tmp_path / "local", max_error_share=1, **options)
        summary = score_archive(*arguments, tmp_path / "remote", max_error_share=1, endpoint=url, **options)
        pd.testing.assert_frame_equal(read_rows("remote"), read_rows("local"))
        for name in COMPARED_FIELDS:
            assert getattr(summary, name) == getattr(expected, name), name
        return summary

    return score_and_compare


def fail_decoding(monkeypatch: pytest.MonkeyPatch, failing_data: bytes, error: ImageError) -> None:
    decode = DecoderPool.decode

    def decode_or_raise(pool: DecoderPool, data: bytes):
        if data == failing_data:
            raise error
        return decode(pool, data)

    monkeypatch.setattr(DecoderPool, "decode", decode_or_raise)


@pytest.mark.slow
def test_endpoint_client_matches_a_local_run_as_the_archive_changes(score_both_ways, tmp_path: Path) -> None:
    archive = tmp_path / "archive"
    files = {f"{index} #%é+&.jpg": encode_lesion(index % 12) for index in range(40)}
    write_archive(archive, files | {"bare": encode_lesion(0), "a.jpg": encode_lesion(1), "b.jpg": b"", "a.txt": b"a"})
    summary = score_both_ways()
    assert summary.new == 43
    assert summary.errors == 1
    assert summary.not_images == 1
    assert summary.device == "cpu"

    original = shutil.copy2(archive / "a.jpg", tmp_path)
    write_archive(archive, {"a.jpg": encode_lesion(2)})
    os.rename(archive / "bare", archive / "renamed")
    assert score_both_ways().removed == 1
    shutil.copy2(original, archive)
    assert score_both_ways().skipped == 43


@pytest.mark.slow
def test_endpoint_client_retries_errors_and_killed_decoders_like_a_local_run(score_both_ways, tmp_path: Path) -> None:
    write_archive(tmp_path / "archive", {f"{seed}.jpg": encode_lesion(seed) for seed in range(3)})
    with pytest.MonkeyPatch.context() as patch:
        fail_decoding(patch, encode_lesion(0), DecoderKilledError("the decoder was killed"))
        fail_decoding(patch, encode_lesion(1), ImageError("a fault of an earlier release"))
        summary = score_both_ways()
    assert summary.unfetched == 1
    assert summary.errors == 1
    assert score_both_ways().new == 1
    assert score_both_ways(retry_errors=True).new == 1
    assert "error" not in set(skinray.read_results(tmp_path / "remote")["status"])


def test_endpoint_client_refuses_another_token_model_or_results(url, mica_model, causalproto_model, tmp_path) -> None:
    archive = write_archive(tmp_path / "archive", {"a.jpg": encode_lesion(0)})
    with pytest.raises(InputError, match="--out must name"):
        score_archive(archive, mica_model, tmp_path / "elsewhere", endpoint=url)
    with pytest.raises(InputError, match="serves model"):
        score_archive(archive, causalproto_model, tmp_path / "remote", endpoint=url)
    with pytest.raises(InputError, match="do not appear"):
        score_archive(archive, mica_model, shutil.copytree(tmp_path / "remote", tmp_path / "copy"), endpoint=url)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="SKINRAY_TOKEN"):
        patch.delenv("SKINRAY_TOKEN")
        score_archive(archive, mica_model, tmp_path / "remote", endpoint=url)


def test_endpoint_client_stops_the_run_when_503_outlasts_its_retries(url, mica_model, tmp_path, monkeypatch) -> None:
    attempts = []

    def raise_disk_full(_, results):
        attempts.append(results)
        raise OSError("No space left on device")

    monkeypatch.setattr(endpoint_client, "_RETRY_POLICY", endpoint_client._RETRY_POLICY.new(total=2))
    monkeypatch.setattr(ResultsWriter, "commit_results", raise_disk_full)
    archive = write_archive(tmp_path / "archive", {"a.jpg": encode_lesion(0)})
    assert "HTTP status 503" in score_archive(archive, mica_model, tmp_path / "remote", endpoint=url).failure
    assert len(attempts) == 3
