"""File operations on any URI, dispatched to the local or the S3 backend."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

from skinray.errors import InputError
from skinray.storage import local, s3
from skinray.storage.types import DirectoryFilter, FileInfo, ListingFailureHandler
from skinray.storage.uri import S3_PREFIX, Uri, is_local, normalize_uri

if TYPE_CHECKING:
    import fsspec
    import pyarrow.fs


def get_filesystem(uri: Uri) -> tuple["fsspec.AbstractFileSystem", str]:
    """Return the fsspec filesystem of `uri`, and the path of `uri` in it."""
    import fsspec

    uri = normalize_uri(uri)
    if is_local(uri):
        return fsspec.filesystem("file"), uri
    return s3.get_filesystem(), uri.removeprefix(S3_PREFIX)


def get_arrow_filesystem(uri: Uri) -> tuple["pyarrow.fs.FileSystem", str]:
    """Return the pyarrow filesystem of `uri`, and the path of `uri` in it.

    Given a bare `s3://` URI, pyarrow and Ray ask AWS for the bucket's region even if AWS_ENDPOINT_URL is set.
    """
    import pyarrow.fs

    filesystem, path = get_filesystem(uri)
    if is_local(uri):
        return pyarrow.fs.LocalFileSystem(), path
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem)), path


def translate_errors(uri: Uri) -> AbstractContextManager[None]:
    """Return a context manager that translates the backend's errors about `uri`. Other exceptions pass through."""
    uri = normalize_uri(uri)
    return local.translate_errors(uri) if is_local(uri) else s3.translate_errors(uri)


@contextmanager
def open_file(uri: Uri) -> Iterator[BinaryIO]:
    """Open `uri` for seekable binary reading, with no read-ahead on S3. Errors in the block are translated."""
    filesystem, path = get_filesystem(uri)
    with translate_errors(uri), filesystem.open(path, "rb", cache_type="none") as file:
        yield file


def exists(uri: Uri) -> bool:
    """Return whether `uri` is a file or a directory. On S3, a directory exists once it contains an object."""
    uri = normalize_uri(uri)
    return local.exists(uri) if is_local(uri) else s3.exists(uri)


def require_visible(*uris: Uri) -> None:
    """Raise InputError unless all `uris` exist. A Ray worker calls this with locations that its driver has seen."""
    for uri in uris:
        if not exists(uri):
            raise InputError(
                f"a Ray worker cannot see {normalize_uri(uri)}: on several machines, use s3:// or a shared disk"
            )


def get_file_info(uri: Uri) -> FileInfo | None:
    """Return the metadata of the file at `uri`, or None if it is absent or not a regular file."""
    uri = normalize_uri(uri)
    return local.get_file_info(uri) if is_local(uri) else s3.get_file_info(uri)


def read_bytes(uri: Uri) -> bytes:
    """Return the content of `uri`. Raise FileNotFoundError if it is absent or a directory."""
    uri = normalize_uri(uri)
    return local.read_bytes(uri) if is_local(uri) else s3.read_bytes(uri)


def write_bytes(uri: Uri, data: bytes) -> None:
    """Replace the content of `uri` with `data`, atomically and durably. Missing parent directories are created."""
    uri = normalize_uri(uri)
    if is_local(uri):
        local.write_bytes(uri, data)
    else:
        s3.write_bytes(uri, data)


def create_file(uri: Uri, data: bytes) -> bool:
    """Write `data` like `write_bytes`, but only if `uri` does not exist. Return whether this call created it.

    It needs hard links on disk, and conditional writes (If-None-Match) on S3.
    """
    uri = normalize_uri(uri)
    return local.create_file(uri, data) if is_local(uri) else s3.create_file(uri, data)


def read_json(uri: Uri) -> Any:
    """Return the parsed content of `uri`. Raise InputError if it is not JSON."""
    data = read_bytes(uri)
    try:
        return json.loads(data)
    except ValueError as error:
        raise InputError(f"{normalize_uri(uri)} is not valid JSON: {error}") from error


def write_json(uri: Uri, value: Any) -> None:
    """Write `value` to `uri` as indented UTF-8 JSON, atomically."""
    write_bytes(uri, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())


def remove(uri: Uri) -> None:
    """Delete the file or the directory tree at `uri`, if it exists."""
    uri = normalize_uri(uri)
    if is_local(uri):
        local.remove(uri)
    else:
        s3.remove(uri)


def list_names(uri: Uri) -> list[str]:
    """Return the sorted names of the files and directories directly inside `uri`; none if it is not a directory."""
    uri = normalize_uri(uri)
    return local.list_names(uri) if is_local(uri) else s3.list_names(uri)


def walk(
    uri: Uri, *, on_failure: ListingFailureHandler | None = None, prune: DirectoryFilter | None = None
) -> Iterator[FileInfo]:
    """Yield every file below `uri`, in no fixed order, following symbolic links.

    A file yields itself, and an absent `uri` yields nothing.

    Args:
        on_failure: Called for each unreadable subdirectory or dangling link, after which the walk continues. Without
            it, an unreadable subdirectory raises, and a dangling link is yielded, so that reading it raises.
            An unreadable `uri` always raises.
        prune: Called once with the URI of each subdirectory. If it returns True, the subdirectory is skipped.
    """
    uri = normalize_uri(uri)
    return local.walk(uri, on_failure, prune) if is_local(uri) else s3.walk(uri, on_failure, prune)
