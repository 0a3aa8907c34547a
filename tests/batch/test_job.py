import errno
import os
import pickle
import socket
import socketserver
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import timedelta

import pandas as pd
import pyarrow as pa
import pytest

import skinray
from skinray import images, storage
from skinray.batch import job, ray_pipeline, recorder, score_archive
from skinray.batch.file_scorer import ScoringJobConfig
from skinray.errors import InputError
from skinray.results import FailureKind, read_results
from tests.support.archives import (
    CRASHING_DECODER,
    POISON,
    encode_lesion,
    install_sitecustomize,
    make_lesion_files,
    write_archive,
)
from tests.support.results import read_stored_uris

UNUSUAL_NAMES = [
    "_DSC0001.JPG",
    "a b [1] (2).jpg",
    "100%25 #1?.jpg",
    "nævus é.jpg",
    ".hidden/x.jpg",
    "no suffix",
    "*.txt",
]
NON_IMAGES = {"Thumbs.db": b"x", ".DS_Store": b"x", "._x.jpg": b"x", "notes.txt": b"see page 2", "README": b""}
UNSUPPORTED_IMAGES = {"IMG_1.CR3": b"\0\0\0\x18ftypcrx " + bytes(64), "IMG_2.jxl": b"\xff\x0a" + bytes(64)}


def get_counts(summary):
    """Return the file counts of `summary` that are not zero."""
    names = ("new", "errors", "skipped", "removed", "not_images", "unfetched", "inaccessible")
    return {name: getattr(summary, name) for name in names if getattr(summary, name)}


@pytest.fixture
def commit_every_batch(monkeypatch):
    monkeypatch.setattr(recorder, "COMMIT_INTERVAL_SECONDS", 0)


def test_score_archive_reads_only_new_or_changed_files(root, score, monkeypatch):
    damaged_files = {"cut.jpg": encode_lesion(0)[:600], "empty.png": b""}
    files = dict.fromkeys(UNUSUAL_NAMES, encode_lesion(1)) | NON_IMAGES | damaged_files
    archive = write_archive(f"{root}/archive", files)
    out = f"{archive}/results"

    summary = score(archive, out)
    assert get_counts(summary) == {"new": 9, "errors": 2, "not_images": 5}
    assert summary.failure is None
    assert summary.device.startswith(("cpu", "cuda"))
    assert f" on {summary.device}" in str(summary)
    rows = read_results(out).set_index("uri")
    assert set(rows.index) == {f"{archive}/{name}" for name in [*UNUSUAL_NAMES, *damaged_files]}
    assert "truncated" in rows.loc[f"{archive}/cut.jpg", "error"]
    (summary_file,) = storage.walk(f"{out}/_runs")
    assert storage.read_json(summary_file.uri) == summary.model_dump(mode="json")

    read_uris = []
    read_bytes = storage.read_bytes
    monkeypatch.setattr(storage, "read_bytes", lambda uri: read_uris.append(str(uri)) or read_bytes(uri))
    assert get_counts(score(archive, out)) == {"skipped": 9, "not_images": 5}
    write_archive(archive, {"cut.jpg": encode_lesion(0), "new.png": encode_lesion(2, "PNG")})
    assert get_counts(score(archive, out)) == {"new": 2, "skipped": 8, "not_images": 5}
    fetched_uris = {uri for uri in read_uris if uri.startswith(archive) and not uri.startswith(out)}
    assert fetched_uris == {f"{archive}/cut.jpg", f"{archive}/new.png"}
    assert read_results(out).set_index("uri").loc[f"{archive}/cut.jpg", "status"] != "error"


def test_a_run_with_nothing_new_imports_neither_torch_nor_ray(tmp_path, score, causalproto_model):
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(2)), tmp_path / "out"
    score(archive, out)
    os.chmod(f"{archive}/0.jpg", 0o600)
    script = (
        "import sys, skinray.batch;"
        "assert skinray.batch.score_archive(*sys.argv[1:]).skipped == 2;"
        "assert not {'ray', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, archive, causalproto_model, out], check=True)


@pytest.mark.parametrize(("core_count", "file_count", "uses_ray"), [(3, 5, False), (4, 4, False), (4, 5, True)])
def test_ray_is_started_only_for_many_files_and_cores_for_two_actors(
    core_count, file_count, uses_ray, tmp_path, score, monkeypatch
):
    def refuse_cluster():
        raise InputError("a cluster was requested")

    monkeypatch.setattr(job, "MAX_FILES_IN_PROCESS", 4)
    monkeypatch.setattr("joblib.cpu_count", lambda: core_count)
    monkeypatch.setattr(ray_pipeline, "connect_to_cluster", refuse_cluster)
    archive = write_archive(tmp_path / "archive", make_lesion_files(file_count))
    with pytest.raises(InputError, match="a cluster was requested") if uses_ray else nullcontext():
        assert score(archive, tmp_path / "results").new == file_count


def test_overlapping_runs_store_each_row_once(root, score, commit_every_batch):
    archive, out = write_archive(f"{root}/archive", make_lesion_files(70)), f"{root}/out"
    barrier = threading.Barrier(2, timeout=120)
    with ThreadPoolExecutor(2) as pool:
        summaries = list(pool.map(lambda _: score(archive, out, progress=lambda *_: barrier.wait()), range(2)))
    assert [summary.failure for summary in summaries] == [None, None]
    assert [summary.new + summary.skipped for summary in summaries] == [70, 70]
    assert sum(summary.new for summary in summaries) == len(read_stored_uris(out)) == 70


def test_a_long_run_compacts_as_it_goes(tmp_path, score, commit_every_batch, monkeypatch):
    monkeypatch.setattr("skinray.batch.listing.FILES_PER_CHUNK", 1)
    monkeypatch.setattr("skinray.results.writer.COMPACTION_INTERVAL_PARTS", 8)
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(40)), tmp_path / "out"
    names = set()
    score(archive, out, progress=lambda *_: names.update(os.listdir(out)))
    assert "part-000000000000-000000000007.parquet" in names


def test_scoring_on_ray_agrees_with_predict(tmp_path, s3, cluster, causalproto_model, mica_model):
    files = make_lesion_files(70)
    archive, out = write_archive(f"{s3}/archive", files), tmp_path / "results"
    models = [causalproto_model, mica_model]
    with ThreadPoolExecutor(2) as pool:
        summaries = list(pool.map(lambda model: score_archive(archive, model, out, workers=1), models))
    assert [summary.failure for summary in summaries] == [None, None]
    assert all(summary.device for summary in summaries)
    assert sum(summary.new for summary in summaries) == len(pd.read_parquet(out)) == 140

    rows = read_results(out).set_index(["model_id", "uri"])
    for model in models:
        for name, expected in zip(files, skinray.load(model).predict(list(files.values())), strict=True):
            row = rows.loc[expected.model_id, f"{archive}/{name}"]
            assert row["status"] == expected.status
            assert row["status"] != "ok" or row["diagnosis"] == expected.diagnosis
            assert row["probabilities"] == pytest.approx(expected.probabilities, abs=0.01)


def test_an_actor_whose_gpu_torch_cannot_use_reports_the_driver(tmp_path, causalproto_model, monkeypatch):
    monkeypatch.setattr("ray.get_gpu_ids", lambda: [0])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(ray_pipeline, "ScoringMetrics", lambda path: None)
    actor = ray_pipeline.ScoreImages(ScoringJobConfig(str(tmp_path), str(causalproto_model), "id", 96), 1)
    error = pickle.loads(actor(pa.table({"task_id": [0]}))["outcome"][0].as_py())
    assert isinstance(error, InputError)
    assert "NVIDIA driver" in str(error)


@pytest.mark.slow
def test_a_file_that_crashes_its_decoder_or_its_actor_affects_no_other_file(
    tmp_path, causalproto_model, skinray_cli, monkeypatch
):
    crashing_actor = """
import sys
sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith("fatal.jpg") and os._exit(1))
"""
    install_sitecustomize(CRASHING_DECODER + crashing_actor, tmp_path / "site", monkeypatch)
    archive = write_archive(tmp_path / "archive", make_lesion_files(3) | {"poison.jpg": encode_lesion(0) + POISON})
    os.link(f"{archive}/0.jpg", f"{archive}/fatal.jpg")
    process = skinray_cli("score", archive, "--model", causalproto_model, "--out", tmp_path / "out", "--workers", "1")

    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    assert f"not fetched: {archive}/fatal.jpg: its worker died" in process.stdout
    rows = read_results(tmp_path / "out").set_index("uri")
    assert len(rows) == 4
    assert list(rows.index[rows["status"] == "error"]) == [f"{archive}/poison.jpg"]


@pytest.mark.slow
def test_a_killed_decoder_gives_no_row_and_is_retried_by_the_next_run(tmp_path, causalproto_model, in_process):
    archive = write_archive(tmp_path / "archive", make_lesion_files(1) | {"large.jpg": encode_lesion(0) + POISON})
    with pytest.MonkeyPatch.context() as patch:
        install_sitecustomize(CRASHING_DECODER.replace("SIGSEGV", "SIGKILL"), tmp_path / "site", patch)
        summary = score_archive(archive, causalproto_model, tmp_path / "out")
    assert get_counts(summary) == {"new": 1, "unfetched": 1}
    assert summary.unfetched_files[0].kind is FailureKind.DECODER_UNAVAILABLE
    assert "tries them again" in summary.failure
    assert get_counts(score_archive(archive, causalproto_model, tmp_path / "out")) == {"new": 1, "skipped": 1}


def test_retry_errors_rescores_only_error_rows(root, score):
    archive = write_archive(f"{root}/archive", {"good.jpg": encode_lesion(0)})
    out = f"{root}/out"
    score(archive, out)
    write_archive(archive, {"unlucky.jpg": encode_lesion(1)})

    def fail_decoding(pool, data):
        raise images.ImageError("the file crashed the decoder")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images.DecoderPool, "decode", fail_decoding)
        score(archive, out)
    write_archive(archive, {"empty.jpg": b""})
    assert get_counts(score(archive, out)) == {"new": 1, "errors": 1, "skipped": 2}
    assert get_counts(score(archive, out, retry_errors=True)) == {"new": 1, "skipped": 2}
    assert read_results(out).query("status == 'error'")["uri"].tolist() == [f"{archive}/empty.jpg"]
    assert len(read_stored_uris(out)) == 4


def test_a_transient_read_error_is_retried_in_the_run_and_by_the_next(tmp_path, score, monkeypatch):
    archive = write_archive(tmp_path / "archive", make_lesion_files(3))
    remaining_failures = {f"{archive}/0.jpg": 2, f"{archive}/1.jpg": 4}
    read_bytes = storage.read_bytes

    def read_or_fail(uri):
        if remaining_failures.get(uri):
            remaining_failures[uri] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(uri)

    monkeypatch.setattr(storage, "read_bytes", read_or_fail)
    summary = score(archive, tmp_path / "out")
    assert get_counts(summary) == {"new": 2, "unfetched": 1}
    assert "could not be fetched" in summary.failure
    assert summary.unfetched_files[0].uri == f"{archive}/1.jpg"
    assert get_counts(score(archive, tmp_path / "out")) == {"new": 1, "skipped": 2}


def test_inaccessible_entries_are_listed_by_cause_and_keep_their_rows(tmp_path, score, monkeypatch):
    archive = write_archive(tmp_path / "archive", {"private/a.jpg": encode_lesion(0)})
    score(archive, tmp_path / "out")
    write_archive(archive, make_lesion_files(2))
    os.symlink("nowhere", f"{archive}/link.jpg")
    scandir = os.scandir
    read_bytes = storage.read_bytes

    def scan_unless_private(path):  # chmod does not restrict root
        if str(path).endswith("private"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    def delete_then_read(uri):
        if uri == f"{archive}/1.jpg":
            os.remove(uri)
        return read_bytes(uri)

    monkeypatch.setattr(os, "scandir", scan_unless_private)
    monkeypatch.setattr(storage, "read_bytes", delete_then_read)
    summary = score(archive, tmp_path / "out")
    assert summary.failure is None
    assert {failure.uri: failure.kind for failure in summary.inaccessible_files} == {
        f"{archive}/private": FailureKind.UNREADABLE_DIRECTORY,
        f"{archive}/link.jpg": FailureKind.DANGLING_LINK,
        f"{archive}/1.jpg": FailureKind.DELETED,
    }
    assert f"unreadable directory: {archive}/private" in str(summary)
    assert set(read_results(tmp_path / "out")["uri"]) == {f"{archive}/private/a.jpg", f"{archive}/0.jpg"}


def test_a_glacier_object_is_listed_and_does_not_fail_the_run(s3, score):
    archive = write_archive(f"{s3}/archive", make_lesion_files(2))
    filesystem, path = storage.get_filesystem(f"{archive}/cold.jpg")
    filesystem.pipe_file(path, encode_lesion(3), StorageClass="GLACIER")
    summary = score(archive, f"{s3}/out")
    assert get_counts(summary) == {"new": 2, "inaccessible": 1}
    assert summary.failure is None
    assert "Glacier" in str(summary)


def test_snapshots_trash_and_partial_transfers_are_skipped_and_counted(root, score):
    directories = [".snapshot/hourly.0", "#recycle", "$RECYCLE.BIN", "site/.Trash-1000"]
    names = [".x.jpg.Ab12Cd", "y.jpg.part", *(f"{directory}/a.jpg" for directory in directories)]
    archive = write_archive(f"{root}/archive", dict.fromkeys(["a.jpg", *names], encode_lesion(0)))
    assert get_counts(score(archive, f"{root}/out")) == {"new": 1, "not_images": 6}
    assert get_counts(score(f"{archive}/.snapshot/hourly.0", f"{root}/snapshot-out")) == {"new": 1}


def test_unsupported_formats_get_error_rows_that_name_the_format(tmp_path, score):
    summary = score(write_archive(tmp_path / "archive", UNSUPPORTED_IMAGES), tmp_path / "out")
    assert "2 of 2 new files were unreadable" in summary.failure
    raw_error, jpeg_xl_error = read_results(tmp_path / "out").sort_values("uri")["error"]
    assert "camera raw" in raw_error
    assert "JPEG XL" in jpeg_xl_error


@pytest.mark.parametrize("resolution", ["repair", "remove", "accept", "next night"])
def test_a_night_of_unreadable_files_fails_until_it_is_resolved(tmp_path, score, resolution, monkeypatch):
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(8)), tmp_path / "out"
    score(archive, out)
    damaged_files = {f"night/{index}.jpg": b"" for index in range(3)}
    write_archive(archive, damaged_files)
    assert "3 of 3 new files were unreadable" in score(archive, out).failure
    assert "3 of the 3 files scored since the last successful run" in score(archive, out).failure
    assert score(f"{archive}/0.jpg", out).failure is None
    write_archive(archive, {"late.jpg": encode_lesion(0)})
    assert "3 of the 4 files" in score(archive, out).failure

    if resolution == "repair":
        write_archive(archive, dict.fromkeys(damaged_files, encode_lesion(0)))
    elif resolution == "remove":
        storage.remove(f"{archive}/night")
    elif resolution == "accept":
        score(archive, out, max_error_share=1)
    else:
        monkeypatch.setattr(job, "_RETRY_WINDOW", timedelta(0))
        assert score(archive, out).failure is not None
        write_archive(archive, {"next.jpg": encode_lesion(0)})
    assert [score(archive, out).failure for _ in range(2)] == [None, None]


def test_a_full_disk_keeps_the_stored_rows(tmp_path, score, commit_every_batch, monkeypatch):
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(70)), tmp_path / "out"

    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        summary = score(archive, out, progress=lambda *_: patch.setattr(os, "fsync", fail_fsync))
    assert "No space left" in summary.failure
    assert summary.new == len(pd.read_parquet(out)) == 32
    assert get_counts(score(archive, out)) == {"new": 38, "skipped": 32}
    assert len(pd.read_parquet(out)) == 70


@pytest.fixture
def s3_outage(s3_port, s3, monkeypatch):
    """An event. While it is set, every connection to S3 is closed."""
    outage = threading.Event()

    def forward_bytes(source, destination):
        with suppress(OSError):
            while (data := source.recv(65536)) and not outage.is_set():
                destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)

    class ProxyHandler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", s3_port)) as server:
                threading.Thread(target=forward_bytes, args=(self.request, server), daemon=True).start()
                forward_bytes(server, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr(storage.get_filesystem(s3)[0], "retries", 1)
        yield outage
        proxy.shutdown()


def test_an_s3_outage_ends_the_run_and_the_same_command_completes_it(s3, s3_outage, score, commit_every_batch):
    archive, out = write_archive(f"{s3}/archive", make_lesion_files(36)), f"{s3}/out"
    summary = score(archive, out, progress=lambda *_: s3_outage.set())
    s3_outage.clear()
    assert "stopped early" in summary.failure
    assert len(read_results(out)) == 32
    assert get_counts(score(archive, out)) == {"new": 4, "skipped": 32}


def test_non_utf8_names_oversized_files_and_special_files(tmp_path, score):
    files = {os.fsdecode(b"latin-\xe9.jpg"): encode_lesion(0), "ok.jpg": encode_lesion(1)}
    archive, out = write_archive(tmp_path / "archive", files), tmp_path / "out"
    for name in ("huge.jpg", "video.mp4"):
        with open(f"{archive}/{name}", "wb") as file:
            file.truncate(images.MAX_FILE_BYTES + 1)
    os.symlink("nowhere", f"{archive}/\x1b[2Jlink.jpg")
    os.mkfifo(f"{archive}/pipe.jpg")

    summary = score(archive, out)
    assert get_counts(summary) == {"new": 3, "errors": 1, "not_images": 1, "inaccessible": 1}
    assert "\x1b" not in str(summary)
    assert f"{archive}/latin-\\xe9.jpg" in set(read_results(out)["uri"])
    assert get_counts(score(archive, out)) == {"skipped": 3, "not_images": 1, "inaccessible": 1}


def test_invalid_input_is_refused_before_anything_is_written(tmp_path, s3, causalproto_model):
    archive, out = write_archive(tmp_path / "archive", make_lesion_files(1)), tmp_path / "out"
    (tmp_path / "link").symlink_to(archive)
    for arguments, options, message in [
        ((tmp_path / "typo", causalproto_model, out), {}, "does not exist"),
        ((f"{s3}/typo", causalproto_model, out), {}, "does not exist"),
        ((archive, causalproto_model, f"{s3}-typo/out"), {}, "bucket .* does not exist"),
        ((archive, archive, out), {}, "model"),
        ((archive, causalproto_model, archive), {}, "is the archive"),
        ((archive, causalproto_model, tmp_path / "link"), {}, "is the archive"),
        ((archive, causalproto_model, f"{archive}/0.jpg"), {}, "is a file"),
        ((archive, causalproto_model, out), {"workers": 0}, "at least 1"),
        ((archive, causalproto_model, out), {"max_error_share": 50}, "between 0 and 1"),
        ((archive, causalproto_model, out), {"endpoint": "localhost"}, "must be a URL"),
    ]:
        with pytest.raises(InputError, match=message):
            score_archive(*arguments, **options)
    assert not out.exists()
    assert os.listdir(archive) == ["0.jpg"]


def test_the_shared_archive_scores_without_an_error(tmp_path, shared_data, score):
    summary = score(shared_data / "archive", tmp_path)
    assert (summary.new, summary.errors, summary.failure) == (32, 0, None)
