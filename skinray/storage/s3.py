"""The storage backend for S3. Every URI is normalized. `operations` documents the functions."""

import errno
import functools
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from skinray.errors import InputError, SkinrayError
from skinray.escaping import mask_password
from skinray.storage.types import (
    AccessDeniedError,
    ArchivedObjectError,
    DirectoryFilter,
    FileInfo,
    ListingFailureHandler,
)
from skinray.storage.uri import S3_PREFIX

_DELETE_THREAD_COUNT = 32
_INVALID_CREDENTIALS_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "AuthFailure"}
_EXPIRED_CREDENTIALS_CODES = {"ExpiredToken", "TokenRefreshRequired"}
_CREDENTIAL_VARIABLES = "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or AWS_PROFILE"


def get_filesystem() -> Any:
    """Return the `S3FileSystem` for this process and its current AWS_* environment variables."""
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _create_filesystem(os.getpid(), settings)


@functools.lru_cache(maxsize=8)
def _create_filesystem(process_id: int, settings: tuple[tuple[str, str], ...]) -> Any:
    """Create a client. The parameters are cache keys: a client reads its settings once, and cannot cross a fork."""
    import s3fs

    # With any concurrency s3fs sends a HEAD before each GET: twice the requests, and errors that give no cause.
    return s3fs.S3FileSystem(
        use_listings_cache=False,
        skip_instance_cache=True,
        max_concurrency=1,
        config_kwargs={"max_pool_connections": 64},
    )


def split_uri(uri: str) -> tuple[str, str]:
    """Return the bucket and the key of `uri`."""
    bucket, _, key = uri.removeprefix(S3_PREFIX).partition("/")
    return bucket, key


def request_object(operation: str, uri: str, **parameters: Any) -> Any:
    """Call the S3 API's `operation` on the object at `uri`, and return the response."""
    bucket, key = split_uri(uri)
    with translate_errors(uri):
        return get_filesystem().call_s3(operation, Bucket=bucket, Key=key, **parameters)


def exists(uri: str) -> bool:
    return bool(get_file_info(uri) or _get_first_key(uri) or not split_uri(uri)[1])


def get_file_info(uri: str) -> FileInfo | None:
    _, key = split_uri(uri)
    if not key:
        return None
    try:
        response = request_object("head_object", uri)
    except FileNotFoundError:
        return None
    except AccessDeniedError:
        # A response to HEAD has no body to give the cause. A listing distinguishes invalid credentials from missing
        # permissions, and both from a policy that allows `directory/*` and so denies the key `directory` itself.
        _get_first_key(uri)
        first_key = None
        with suppress(AccessDeniedError):
            first_key = _get_first_key(uri, Prefix=key)
        if first_key == key:
            raise
        return None
    return _build_file_info(uri, response["ContentLength"], response["ETag"])


def read_bytes(uri: str) -> bytes:
    if not split_uri(uri)[1]:
        raise FileNotFoundError(errno.ENOENT, "No such file", uri)
    with translate_errors(uri):
        data: bytes = get_filesystem().cat_file(uri.removeprefix(S3_PREFIX))
    return data


def write_bytes(uri: str, data: bytes) -> None:
    with translate_errors(uri):
        get_filesystem().pipe_file(uri.removeprefix(S3_PREFIX), data)


def create_file(uri: str, data: bytes) -> bool:
    try:
        with translate_errors(uri):
            get_filesystem().pipe_file(uri.removeprefix(S3_PREFIX), data, mode="create")
    except OSError as error:
        # Object stores differ in how they report a failed If-None-Match.
        if isinstance(error, FileExistsError) or get_file_info(uri):
            return False
        raise
    return True


def remove(uri: str) -> None:
    # s3fs's `rm` reads brackets and asterisks as a glob. DeleteObjects is not portable: some stores require a
    # Content-MD5 header that botocore no longer sends, and others lack the operation.
    bucket, key = split_uri(uri)
    delete_object = functools.partial(request_object, "delete_object")
    with ThreadPoolExecutor(_DELETE_THREAD_COUNT) as pool:
        for page in _iter_pages(uri):
            list(pool.map(delete_object, [f"{S3_PREFIX}{bucket}/{item['Key']}" for item in page.get("Contents", [])]))
    if key:
        delete_object(uri)


def list_names(uri: str) -> list[str]:
    names: set[str] = set()
    for page in _iter_pages(uri, Delimiter="/"):
        names.update(item["Key"].rpartition("/")[2] for item in page.get("Contents", []))
        names.update(item["Prefix"][:-1].rpartition("/")[2] for item in page.get("CommonPrefixes", []))
    return sorted(names - {""})


def walk(root: str, on_failure: ListingFailureHandler | None, prune: DirectoryFilter | None) -> Iterator[FileInfo]:
    # S3 lists a whole prefix or fails, so `on_failure` is never called. It lists a directory's keys consecutively, so
    # a small cache is enough to call `prune` once per directory.
    @functools.lru_cache(maxsize=1024)
    def is_pruned(directory: str) -> bool:
        if prune is None or directory == root:
            return False
        return is_pruned(directory.rpartition("/")[0]) or prune(directory)

    bucket, _ = split_uri(root)
    is_directory = False
    for item in itertools.chain.from_iterable(page.get("Contents", []) for page in _iter_pages(root)):
        # Consoles represent a directory as an empty object whose key ends in a slash.
        if item["Key"].endswith("/"):
            continue
        is_directory = True
        uri = f"{S3_PREFIX}{bucket}/{item['Key']}"
        if not is_pruned(uri.rpartition("/")[0]):
            yield _build_file_info(uri, item["Size"], item["ETag"])
    if not is_directory and (file_info := get_file_info(root)):
        yield file_info


def _build_file_info(uri: str, size: int, quoted_etag: str) -> FileInfo:
    etag = quoted_etag.strip('"')
    return FileInfo(uri, size, version=etag, change_token=etag)


def _iter_pages(uri: str, **parameters: Any) -> Iterator[dict[str, Any]]:
    """Yield the ListObjectsV2 responses for the directory `uri`. s3fs's own listings buffer every page."""
    bucket, key = split_uri(uri)
    parameters.setdefault("Prefix", f"{key}/" if key else "")
    while True:
        with translate_errors(uri):
            page = get_filesystem().call_s3("list_objects_v2", Bucket=bucket, **parameters)
        yield page
        if not page.get("IsTruncated"):
            return
        parameters["ContinuationToken"] = page["NextContinuationToken"]


def _get_first_key(uri: str, **parameters: Any) -> str | None:
    objects = next(_iter_pages(uri, MaxKeys=1, **parameters)).get("Contents")
    return objects[0]["Key"] if objects else None


@contextmanager
def translate_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except SkinrayError:
        raise
    except Exception as error:
        translated = _translate_error(uri, error)
        if translated is None:
            raise
        # A traceback prints the cause, and botocore's messages quote the endpoint URL.
        has_password = mask_password(str(error)) != str(error)
        raise translated from (None if has_password else error)


def get_error_code(error: BaseException | None) -> str | None:
    """Return the S3 error code of `error` or of its cause: s3fs wraps botocore's errors in OSErrors."""
    from botocore.exceptions import ClientError

    while error is not None and not isinstance(error, ClientError):
        error = error.__cause__
    return error.response.get("Error", {}).get("Code") if error else None


def _translate_error(uri: str, error: Exception) -> Exception | None:
    """Return the exception to raise in place of `error`, or None if `error` is clear or does not come from S3."""
    import aiohttp
    from botocore import exceptions as boto

    cause = error.__cause__ if isinstance(error, OSError) and error.__cause__ else error
    code = get_error_code(error)
    message = mask_password(str(error))
    bucket, _ = split_uri(uri)
    if code == "400" and getattr(cause, "operation_name", None) == "HeadObject":
        # A response to HEAD has no body. A listing raises the real cause, such as an expired token.
        with suppress(OSError):
            _get_first_key(uri)
        return InputError(f"S3 rejected the request for {uri} (HTTP 400): check whether AWS_SESSION_TOKEN has expired")
    if code == "NoSuchBucket":
        return InputError(f"the bucket {bucket} does not exist: check its name, and AWS_ENDPOINT_URL if you set it")
    if code == "InvalidBucketName" or isinstance(cause, boto.ParamValidationError):
        return InputError(f"{uri} is not a valid S3 location: check the bucket's name")
    if code == "InvalidObjectState":
        return ArchivedObjectError(f"{uri} is in an archive storage class, such as Glacier: restore it to read it")
    if code in _EXPIRED_CREDENTIALS_CODES:
        return InputError(f"the AWS credentials for {uri} have expired ({code}): renew {_CREDENTIAL_VARIABLES}")
    if code in _INVALID_CREDENTIALS_CODES:
        return InputError(f"S3 rejected the credentials for {uri} ({code}): check {_CREDENTIAL_VARIABLES}")
    if isinstance(cause, boto.NoCredentialsError | boto.PartialCredentialsError | boto.ProfileNotFound):
        return InputError(f"no AWS credentials were found for {uri} ({cause}): set {_CREDENTIAL_VARIABLES}")
    if isinstance(error, ValueError) and "endpoint" in message.lower():
        return InputError(f"cannot use {uri}: check AWS_ENDPOINT_URL ({message})")
    if isinstance(error, PermissionError):
        return AccessDeniedError(f"access to {uri} is denied: the credentials lack permission for it")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such file", uri)
    if isinstance(error, FileExistsError):
        return None
    if code is not None:
        return OSError(f"S3 returned {code} for {uri}: {message}")
    if isinstance(error, boto.BotoCoreError | aiohttp.ClientError | TimeoutError):
        return OSError(f"could not reach {uri}: {message or type(error).__name__}")
    return None
