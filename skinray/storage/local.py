"""The storage backend for mounted filesystems. Every path is absolute. `operations` documents the functions."""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from skinray.errors import InputError
from skinray.storage.types import (
    AccessDeniedError,
    DirectoryFilter,
    FileInfo,
    ListingFailure,
    ListingFailureCause,
    ListingFailureHandler,
)

_TEMPORARY_NAME = re.compile(r"_[0-9a-f]{32}\.tmp")
_NO_HARD_LINK_ERRNOS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK}
_DANGLING_LINK_ERRNOS = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP}


def make_temporary_name() -> str:
    """Return a unique file name that Parquet readers skip, since it starts with an underscore."""
    return f"_{uuid.uuid4().hex}.tmp"


def is_temporary_name(name: str) -> bool:
    """Return whether `name` came from `make_temporary_name`."""
    return _TEMPORARY_NAME.fullmatch(name) is not None


@contextmanager
def translate_errors(path: str) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise AccessDeniedError(f"access to {path} is denied: check its permissions") from error
    except OSError as error:
        if error.errno in (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP):
            raise InputError(f"cannot use {path}: {error.strerror}") from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            error.filename = path  # `write` names no file, and `open` names the temporary one
        raise


def exists(path: str) -> bool:
    return _stat_if_present(path) is not None


def get_file_info(path: str) -> FileInfo | None:
    status = _stat_if_present(path)
    return _build_file_info(path, status) if status and stat.S_ISREG(status.st_mode) else None


def read_bytes(path: str) -> bytes:
    try:
        with translate_errors(path), open(path, "rb") as file:
            return file.read()
    except (IsADirectoryError, NotADirectoryError) as error:
        raise FileNotFoundError(errno.ENOENT, "No such file", path) from error


def write_bytes(path: str, data: bytes) -> None:
    with translate_errors(path), _stage_file(path, data) as temporary_path:
        try:
            os.replace(temporary_path, path)
        except IsADirectoryError as error:
            raise InputError(f"cannot write {path}: it is a directory") from error


def create_file(path: str, data: bytes) -> bool:
    with translate_errors(path), _stage_file(path, data) as temporary_path:
        try:
            os.link(temporary_path, path)  # unlike a rename, this fails if `path` exists
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in _NO_HARD_LINK_ERRNOS:
                raise
            raise InputError(
                f"cannot create {path} atomically: its filesystem does not support hard links ({error.strerror}); "
                "use one that does, such as ext4, XFS or NFS, or an s3:// URI"
            ) from error
    return True


def remove(path: str) -> None:
    with translate_errors(path):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            with suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(path)


def list_names(path: str) -> list[str]:
    with translate_errors(path), suppress(FileNotFoundError, NotADirectoryError):
        return sorted(os.listdir(path))
    return []


def walk(root: str, on_failure: ListingFailureHandler | None, prune: DirectoryFilter | None) -> Iterator[FileInfo]:
    def scan_directory(directory: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[FileInfo]:
        try:
            with translate_errors(directory):
                status = os.stat(directory)
                identity = (status.st_dev, status.st_ino)
                if identity in ancestors:  # a cycle of symbolic links
                    return
                with os.scandir(directory) as entries:
                    for entry in entries:
                        yield from scan_entry(entry, ancestors | {identity})
        except FileNotFoundError:  # deleted since its parent was listed
            return
        except (OSError, InputError) as error:
            if on_failure is None or directory == root:
                raise
            on_failure(ListingFailure(directory, ListingFailureCause.UNREADABLE_DIRECTORY, str(error)))

    def scan_entry(entry: os.DirEntry[str], ancestors: frozenset[tuple[int, int]]) -> Iterator[FileInfo]:
        try:
            status = entry.stat()
        except OSError as error:
            if error.errno == errno.ENOENT and not os.path.islink(entry.path):  # deleted since it was listed
                return
            if on_failure is None:
                # Whoever reads the entry gets the error, so it is not lost.
                yield _build_file_info(entry.path, entry.stat(follow_symlinks=False))
            else:
                on_failure(_describe_stat_failure(entry.path, error))
            return
        if stat.S_ISREG(status.st_mode):
            yield _build_file_info(entry.path, status)
        elif stat.S_ISDIR(status.st_mode) and not (prune and prune(entry.path)):
            yield from scan_directory(entry.path, ancestors)

    if os.path.isdir(root):
        yield from scan_directory(root, frozenset())
    elif file_info := get_file_info(root):
        yield file_info


def make_directories(directory: str) -> None:
    """Create `directory` and its missing parents."""
    try:
        os.makedirs(directory, exist_ok=True)
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"cannot write into {directory}: it or one of its parents is not a directory") from error


def _sync_directory(directory: str) -> None:
    """Flush the entries of `directory` to disk, so that a new name survives a power failure."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _stage_file(path: str, data: bytes) -> Iterator[str]:
    """Yield a temporary file beside `path` that durably holds `data`, for the block to rename or link."""
    directory = os.path.dirname(path)
    make_directories(directory)
    temporary_path = os.path.join(directory, make_temporary_name())
    try:
        with open(temporary_path, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary_path
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary_path)
    _sync_directory(directory)


def _stat_if_present(path: str) -> os.stat_result | None:
    with translate_errors(path), suppress(FileNotFoundError, NotADirectoryError):
        return os.stat(path)
    return None


def _build_file_info(path: str, status: os.stat_result) -> FileInfo:
    version = f"{status.st_size}-{status.st_mtime_ns}"
    return FileInfo(path, status.st_size, version, change_token=f"{status.st_ino}-{status.st_ctime_ns}")


def _describe_stat_failure(path: str, error: OSError) -> ListingFailure:
    if error.errno in _DANGLING_LINK_ERRNOS:
        return ListingFailure(path, ListingFailureCause.DANGLING_LINK, f"{path} is a dangling symbolic link")
    return ListingFailure(path, ListingFailureCause.UNREADABLE_ENTRY, f"cannot inspect {path}: {error.strerror}")
