import errno
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from skinray import storage
from skinray.errors import InputError

SPECIAL_NAMES = ["a b.jpg", "[1].jpg", "1.jpg", "50%20.jpg", "#2.jpg", "what?.jpg", "*.jpg", "é+ü.jpg", "_DSC0001.JPG"]
NOBODY_UID = 65534


def list_relative_paths(root, **options):
    return sorted(file.uri.removeprefix(f"{root}/") for file in storage.walk(root, **options))


@contextmanager
def drop_root_privileges():
    """Run the block as a user whom file permissions apply to."""
    original_uid = os.geteuid()
    os.seteuid(original_uid or NOBODY_UID)
    try:
        yield
    finally:
        os.seteuid(original_uid)


def test_operations_take_names_literally(root):
    for name in SPECIAL_NAMES:
        storage.write_bytes(storage.join(root, "x [y]", name), name.encode())
    assert storage.list_names(root) == ["x [y]"]
    assert storage.list_names(storage.join(root, "x [y]")) == sorted(SPECIAL_NAMES)
    contents = {storage.get_name(file.uri): storage.read_bytes(file.uri).decode() for file in storage.walk(root)}
    assert contents == {name: name for name in SPECIAL_NAMES}

    for name in ("[1].jpg", "*.jpg"):
        storage.remove(storage.join(root, "x [y]", name))
    assert len(list(storage.walk(root))) == len(SPECIAL_NAMES) - 2


def test_operations_on_an_absent_location(root):
    assert not storage.exists(root)
    assert storage.list_names(root) == []
    assert list(storage.walk(root)) == []
    assert storage.get_file_info(root) is None
    storage.remove(root)
    with pytest.raises(FileNotFoundError):
        storage.read_bytes(root)


def test_exists_and_remove_distinguish_directories_with_a_common_prefix(root):
    storage.write_json(storage.join(root, "run", "a", "é.json"), {"é": 1})
    storage.write_json(storage.join(root, "run2", "é.json"), {"é": 2})
    assert storage.exists(storage.join(root, "run"))
    assert not storage.exists(storage.join(root, "ru"))
    storage.remove(storage.join(root, "run"))
    assert [storage.read_json(file.uri) for file in storage.walk(root)] == [{"é": 2}]


def test_file_info_version_changes_with_the_content(root):
    uri = storage.join(root, "file")
    storage.write_bytes(uri, b"")
    (before,) = storage.walk(root)
    assert storage.get_file_info(uri) == before
    assert list(storage.walk(uri)) == [before]
    assert storage.read_bytes(uri) == b""
    storage.write_bytes(uri, b"new")
    (after,) = storage.walk(root)
    assert after.size == 3
    assert after.version != before.version


def test_file_info_change_token_detects_a_replacement_with_equal_size_and_mtime(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).write_text(name)
        os.utime(tmp_path / name, ns=(5_000_000_000, 5_000_000_000))
    before = storage.get_file_info(tmp_path / "a")
    (tmp_path / "b").rename(tmp_path / "a")
    after = storage.get_file_info(tmp_path / "a")
    assert before.version == after.version == "1-5000000000"
    assert before.change_token != after.change_token


def test_get_arrow_filesystem_and_open_file_read_parquet(root):
    table = pa.table({"a": [1]})
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    uri = storage.join(root, "a.parquet")
    storage.write_bytes(uri, sink.getvalue().to_pybytes())
    filesystem, path = storage.get_arrow_filesystem(root)
    assert pq.read_table(path, filesystem=filesystem) == table
    with storage.open_file(uri) as file:
        assert pq.ParquetFile(file).read() == table


def test_open_file_passes_the_callers_errors_through(root):
    storage.write_bytes(root, b"not a Parquet file")
    with pytest.raises(pa.ArrowInvalid), storage.open_file(root) as file:
        pq.ParquetFile(file)


def test_create_file_never_overwrites(root):
    uri = storage.join(root, "file")
    assert storage.create_file(uri, b"first")
    assert not storage.create_file(uri, b"second")
    assert storage.read_bytes(uri) == b"first"
    assert storage.list_names(root) == ["file"]


@pytest.mark.parametrize("error_number", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_create_file_explains_a_filesystem_without_hard_links(tmp_path, monkeypatch, error_number):
    def fail_link(source, destination):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(os, "link", fail_link)
    with pytest.raises(InputError, match="does not support hard links"):
        storage.create_file(tmp_path / "file", b"data")
    assert storage.list_names(tmp_path) == []


def test_write_bytes_keeps_the_old_content_after_a_failure(tmp_path):
    storage.write_bytes(tmp_path / "a", b"old")
    with pytest.raises(TypeError):
        storage.write_bytes(tmp_path / "a", "not bytes")
    with pytest.raises(InputError, match="is not a directory"):
        storage.write_bytes(tmp_path / "a" / "b", b"")
    assert storage.list_names(tmp_path) == ["a"]
    assert storage.read_bytes(tmp_path / "a") == b"old"


def test_listings_and_remove_span_several_s3_pages(s3):
    names = [f"{index:04d}" for index in range(1005)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: storage.write_bytes(f"{s3}/many/{name}", b""), names))
    assert [storage.get_name(file.uri) for file in storage.walk(s3)] == names
    assert storage.list_names(f"{s3}/many") == names
    storage.remove(f"{s3}/many")
    assert storage.list_names(s3) == []


def test_walk_prunes_directories_and_visits_each_once(root):
    for path in ("a", "skip/b", "skip/deep/c", "keep/d", "keep/e", "keep/skip/f", "keep/skip.jpg"):
        storage.write_bytes(storage.join(root, path), b"")
    visited = []

    def prune(directory):
        visited.append(directory.removeprefix(f"{root}/"))
        return storage.get_name(directory) == "skip"

    assert list_relative_paths(root, prune=prune) == ["a", "keep/d", "keep/e", "keep/skip.jpg"]
    assert sorted(visited) == ["keep", "keep/skip", "skip"]


def test_walk_follows_links_and_reports_dangling_ones(tmp_path):
    storage.write_bytes(tmp_path / "elsewhere" / "a", b"a")
    root = tmp_path / "root"
    root.mkdir()
    for name, target in {"linked": "../elsewhere", "loop": ".", "dangling": "nowhere", "self": "self"}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    assert list_relative_paths(root) == ["dangling", "linked/a", "self"]

    failures = []
    assert list_relative_paths(root, on_failure=failures.append) == ["linked/a"]
    causes = {storage.get_name(failure.uri): failure.cause for failure in failures}
    assert causes == dict.fromkeys(["dangling", "self"], storage.ListingFailureCause.DANGLING_LINK)


def test_walk_reports_an_unreadable_directory_or_raises():
    # Only its owner can enter pytest's `tmp_path`.
    with drop_root_privileges(), tempfile.TemporaryDirectory() as root:
        for path in ("readable/a", "unreadable/b", "unsearchable/c"):
            storage.write_bytes(storage.join(root, path), b"")
        Path(root, "unreadable").chmod(0)
        with pytest.raises(storage.AccessDeniedError, match="unreadable"):
            list(storage.walk(root))

        Path(root, "unsearchable").chmod(0o400)
        failures = []
        assert list_relative_paths(root, on_failure=failures.append) == ["readable/a"]
        assert {failure.uri: failure.cause for failure in failures} == {
            f"{root}/unreadable": storage.ListingFailureCause.UNREADABLE_DIRECTORY,
            f"{root}/unsearchable/c": storage.ListingFailureCause.UNREADABLE_ENTRY,
        }
        with pytest.raises(storage.AccessDeniedError):
            list(storage.walk(f"{root}/unreadable", on_failure=failures.append))


def test_resolve_links_resolves_the_parents_of_an_absent_file(tmp_path):
    (tmp_path / "link").symlink_to("target")
    assert storage.resolve_links(tmp_path / "link" / "a") == str(tmp_path.resolve() / "target" / "a")
    assert storage.resolve_links("s3://bucket/a/") == "s3://bucket/a"


@pytest.mark.parametrize("uri", ["gs://bucket/key", "s3://", ""])
def test_normalize_uri_rejects_unsupported_locations(uri):
    with pytest.raises(InputError):
        storage.normalize_uri(uri)


@pytest.mark.parametrize("uri", ["s3://KEY:hunter2@bucket/a", "s3://KEY:1/hunter2+@bucket", "ftp://me:hunter2@host/a"])
def test_normalize_uri_masks_a_password(uri):
    with pytest.raises(InputError, match=r":\*\*\*@") as raised:
        storage.normalize_uri(uri)
    assert "hunter2" not in str(raised.value)


def test_normalize_uri_accepts_a_key_with_a_colon_and_an_at_sign():
    assert storage.normalize_uri("s3://bucket/12:30/a@2x.jpg") == "s3://bucket/12:30/a@2x.jpg"


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"format_version": 3}, "dataset format 3, and this skinray reads up to 2"),
        ({"format_version": "1"}, "damaged"),
        ({}, "damaged"),
        ([], "damaged"),
    ],
)
def test_check_format_version_rejects_newer_and_invalid_versions(document, message):
    with pytest.raises(InputError, match=message):
        storage.check_format_version("uri", document, "dataset", max_version=2)
