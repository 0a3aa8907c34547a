"""Read an image file from storage, with its size check, version and hash."""

import errno
import hashlib
from dataclasses import dataclass

from skinray import storage
from skinray.images.limits import check_file_size


@dataclass(frozen=True)
class ImageFile:
    """The encoded bytes of a file, and the version that they belong to."""

    info: storage.FileInfo
    data: bytes
    sha256: str


class FileChangedError(OSError):
    """The file was modified while it was read. A later attempt can succeed."""


def read_image_file(file: storage.Uri | storage.FileInfo) -> ImageFile:
    """Read and hash `file`, a URI or an entry of a listing. The returned version may be newer than the listed one.

    Raises `FileNotFoundError`, `FileChangedError`, storage's own errors, or, without reading, `FileTooLargeError`.
    """
    if not isinstance(file, storage.FileInfo):
        info = storage.get_file_info(file)
        if info is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", storage.normalize_uri(file))
    elif storage.is_local(file.uri):
        info = storage.get_file_info(file.uri) or file
    else:
        info = file
    check_file_size(info.size)
    data = storage.read_bytes(info.uri)
    if storage.is_local(info.uri):
        if storage.get_file_info(info.uri) != info:
            raise FileChangedError("the file is still being written")
    elif len(data) != info.size:
        # An object is replaced atomically, so a second request is made only when the size shows a change.
        info = storage.get_file_info(info.uri)
        if info is None or info.size != len(data):
            raise FileChangedError("the object changed while it was read")
    return ImageFile(info, data, hashlib.sha256(data).hexdigest())
