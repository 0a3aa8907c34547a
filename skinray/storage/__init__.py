"""Files on disk and on S3. A URI is a local path or `s3://bucket/key`, and names are taken literally.

A permanent failure (a missing bucket, denied access, invalid credentials) raises InputError. A failure that may be
transient raises OSError.
"""

from skinray.storage.format_version import check_format_version
from skinray.storage.local import is_temporary_name, make_temporary_name
from skinray.storage.lock import LOCK_FILE, DirectoryLockedError
from skinray.storage.operations import (
    create_file,
    exists,
    get_arrow_filesystem,
    get_file_info,
    get_filesystem,
    list_names,
    open_file,
    read_bytes,
    read_json,
    remove,
    require_visible,
    translate_errors,
    walk,
    write_bytes,
    write_json,
)
from skinray.storage.output_directory import (
    OutputKind,
    check_output_directory,
    flatten_settings,
    initialize_output_directory,
    initialize_resumable_directory,
    list_output_names,
    lock_output_directory,
)
from skinray.storage.retry import retry_on_transient_error
from skinray.storage.types import AccessDeniedError, ArchivedObjectError, FileInfo, ListingFailure, ListingFailureCause
from skinray.storage.uri import Uri, get_name, get_parent, is_local, is_uri, join, normalize_uri, resolve_links

__all__ = [
    "LOCK_FILE",
    "AccessDeniedError",
    "ArchivedObjectError",
    "DirectoryLockedError",
    "FileInfo",
    "ListingFailure",
    "ListingFailureCause",
    "OutputKind",
    "Uri",
    "check_format_version",
    "check_output_directory",
    "create_file",
    "exists",
    "flatten_settings",
    "get_arrow_filesystem",
    "get_file_info",
    "get_filesystem",
    "get_name",
    "get_parent",
    "initialize_output_directory",
    "initialize_resumable_directory",
    "is_local",
    "is_temporary_name",
    "is_uri",
    "join",
    "list_names",
    "list_output_names",
    "lock_output_directory",
    "make_temporary_name",
    "normalize_uri",
    "open_file",
    "read_bytes",
    "read_json",
    "remove",
    "require_visible",
    "resolve_links",
    "retry_on_transient_error",
    "translate_errors",
    "walk",
    "write_bytes",
    "write_json",
]
