"""Parsing and joining URIs. A URI is a local path or `s3://bucket/key`; nothing here globs or URL-decodes."""

import os
import re

from skinray.errors import InputError
from skinray.escaping import mask_password

Uri = str | os.PathLike[str]

S3_PREFIX = "s3://"

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_USER_AND_PASSWORD = re.compile(r"(?!arn:)[^/:]*:.*@", re.DOTALL)


def normalize_uri(uri: Uri) -> str:
    """Return `uri` as an absolute path or an `s3://` URI, with no trailing slash. Symbolic links are kept."""
    text = os.fspath(uri)
    scheme = _SCHEME.match(text)
    if scheme is None:
        if not text:
            raise InputError("a location is empty: give a local path or an s3:// URI")
        return os.path.abspath(os.path.expanduser(text))
    path = text[scheme.end() :]
    if scheme[1].lower() == "file":
        return os.path.abspath(path)
    if scheme[1].lower() != "s3":
        raise InputError(f"{mask_password(text)}: only local paths and s3:// URIs are supported")
    if not path or path.startswith("/"):
        raise InputError(f"{text} names no bucket: write s3://bucket/key")
    if credentials := _USER_AND_PASSWORD.match(path):
        raise InputError(
            f"{S3_PREFIX}{path.partition(':')[0]}:***@{path[credentials.end() :]} contains credentials: "
            "write s3://bucket/key, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    return S3_PREFIX + path.rstrip("/")


def resolve_links(uri: Uri) -> str:
    """Return the normalized `uri` with all symbolic links resolved. It need not exist."""
    uri = normalize_uri(uri)
    return os.path.realpath(uri) if is_local(uri) else uri


def join(uri: Uri, *parts: str) -> str:
    """Return the normalized `uri` followed by the non-empty `parts`."""
    return "/".join([normalize_uri(uri).rstrip("/"), *(part.strip("/") for part in parts if part)]) or "/"


def get_parent(uri: Uri) -> str:
    """Return the URI of the directory that contains `uri`."""
    return normalize_uri(uri).rpartition("/")[0] or "/"


def get_name(uri: Uri) -> str:
    """Return the last component of `uri`."""
    return normalize_uri(uri).rpartition("/")[2]


def is_uri(text: str) -> bool:
    """Return whether `text` starts with a scheme, as opposed to being a path or a name."""
    return _SCHEME.match(text) is not None


def is_local(uri: Uri) -> bool:
    """Return whether `uri` is on a mounted filesystem, as opposed to S3."""
    return not normalize_uri(uri).startswith(S3_PREFIX)
