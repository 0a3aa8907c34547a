"""The values and errors that both storage backends return."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from skinray.errors import InputError


class AccessDeniedError(InputError):
    """The user lacks permission for one file or directory. Others may still be accessible."""


class ArchivedObjectError(InputError):
    """An S3 object is in an archive storage class, such as Glacier, and must be restored before it can be read."""


class FileInfo(NamedTuple):
    """The metadata of one file.

    Attributes:
        version: `SIZE-MTIME_NS` on disk, the ETag on S3. RESULTS stores it, so its spelling is fixed.
        change_token: `INODE-CTIME_NS` on disk, the ETag on S3. It changes when a file is replaced by another of equal
            size and mtime, but also after a chmod, a copy or some remounts. If only the token differs, compare hashes.
    """

    uri: str
    size: int
    version: str
    change_token: str = ""


class ListingFailureCause(enum.StrEnum):
    UNREADABLE_DIRECTORY = "unreadable_directory"
    DANGLING_LINK = "dangling_link"
    # `stat` failed, so the entry may be a file or a directory.
    UNREADABLE_ENTRY = "unreadable_entry"


class ListingFailure(NamedTuple):
    """An entry that `walk` could not inspect. Files at or below `uri` may still exist."""

    uri: str
    cause: ListingFailureCause
    message: str


ListingFailureHandler = Callable[[ListingFailure], object]
DirectoryFilter = Callable[[str], bool]
