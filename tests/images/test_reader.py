import hashlib

import pytest

from skinray import images, storage


def test_read_image_file_returns_the_bytes_hash_and_current_version(tmp_path):
    path = tmp_path / "x.jpg"
    path.write_bytes(b"old")
    listed_info = storage.get_file_info(path)
    path.write_bytes(b"newer")
    for source in (path, listed_info):
        file = images.read_image_file(source)
        assert file.data == b"newer"
        assert file.sha256 == hashlib.sha256(b"newer").hexdigest()
        assert file.info == storage.get_file_info(path)


def test_read_image_file_raises_for_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        images.read_image_file(tmp_path / "missing.jpg")


def test_read_image_file_rejects_an_oversized_file(tmp_path):
    path = tmp_path / "x.jpg"
    with path.open("wb") as file:
        file.truncate(images.MAX_FILE_BYTES + 1)
    with pytest.raises(images.FileTooLargeError, match="200 MB"):
        images.read_image_file(path)


def test_read_image_file_detects_a_concurrent_write(tmp_path, monkeypatch):
    path = tmp_path / "x.jpg"
    path.write_bytes(b"first half")

    def read_and_append(uri):
        data = path.read_bytes()
        path.write_bytes(data + b", second half")
        return data

    monkeypatch.setattr(storage, "read_bytes", read_and_append)
    with pytest.raises(images.FileChangedError):
        images.read_image_file(path)
