"""Comparing an archive's listing with RESULTS, to find the files that need a row."""

import hashlib
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from skinray import images, storage
from skinray.batch.archive import Alias, Archive, encode_uri, is_within
from skinray.errors import InputError
from skinray.results import FailureKind, FetchFailure, FileState, ResultsWriter, hash_strings
from skinray.storage import FileInfo

T = TypeVar("T")

FILES_PER_CHUNK = 32

_FILES_PER_LOOKUP = 16_384
_HASH_THREADS = 8
# If other bytes already have a row under a file's version, the file's row gets the version `VERSION+HASH_PREFIX`.
_VERSION_SEPARATOR = "+"
_VERSION_HASH_LENGTH = 12
_NON_IMAGE_KEY_BYTES = 16


@dataclass
class Listing:
    """The outcome of `list_archive`.

    Attributes:
        chunks: The files to score, from `serialize_files`, in a few bytes each.
        restored_count: How many files match a stored row that was not their current one.
        uri_hashes: The sorted `hash_strings` of the stored URIs of all files that are scored or pending.
    """

    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    chunks: list[bytes] = field(default_factory=list)
    pending_count: int = 0
    scored_count: int = 0
    restored_count: int = 0
    non_image_count: int = 0
    failures: list[FetchFailure] = field(default_factory=list)
    uri_hashes: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))


class NonImageCache:
    """The files that were opened once and held no image. They get no row, so each run would otherwise read them."""

    def __init__(self, writer: ResultsWriter) -> None:
        self._uri = storage.join(writer.uri, f"_non_image_files-{writer.model_id}.keys")
        self._keys: set[bytes] = set()
        with suppress(FileNotFoundError):
            data = storage.retry_on_transient_error(storage.read_bytes)(self._uri)
            starts = range(0, len(data), _NON_IMAGE_KEY_BYTES)
            self._keys = {data[start : start + _NON_IMAGE_KEY_BYTES] for start in starts}
        self._saved_count = len(self._keys)

    def __contains__(self, file: FileInfo) -> bool:
        return bool(self._keys) and self._compute_key(file) in self._keys

    def add(self, file: FileInfo) -> None:
        self._keys.add(self._compute_key(file))

    def save(self) -> None:
        if len(self._keys) > self._saved_count:
            storage.retry_on_transient_error(storage.write_bytes)(self._uri, b"".join(self._keys))

    @staticmethod
    def _compute_key(file: FileInfo) -> bytes:
        identity = f"{encode_uri(file.uri)}\0{get_change_token(file)}"
        return hashlib.blake2b(identity.encode(), digest_size=_NON_IMAGE_KEY_BYTES).digest()


@storage.retry_on_transient_error
def list_archive(
    archive: Archive, writer: ResultsWriter, non_images: NonImageCache, model_uri: str, retry_errors: bool
) -> Listing:
    """List `archive`, and record in `writer` which stored row describes each file that needs no new one.

    With `retry_errors`, a file whose row is an error is pending.
    """
    listing = Listing()
    # RESULTS and MODEL may lie inside the archive, and a model contains images.
    own_directories = {storage.resolve_links(writer.uri), storage.resolve_links(model_uri)}

    def should_prune(directory: str) -> bool:
        if images.is_system_directory(storage.get_name(directory)):
            listing.non_image_count += 1
            return True
        if directory in own_directories:
            return True
        if not os.path.islink(directory):
            return False
        # The target of a link such as `latest` is listed under its own name.
        target = storage.resolve_links(directory)
        is_listed = is_within(target, archive.uri) and not images.is_system_file(f"{target[len(archive.uri) :]}/_")
        return is_listed or target in own_directories

    def add_failure(failure: storage.ListingFailure) -> None:
        if failure.cause is storage.ListingFailureCause.DANGLING_LINK:
            kind = FailureKind.DANGLING_LINK
        else:
            kind = FailureKind.UNREADABLE_DIRECTORY
        listing.failures.append(FetchFailure(encode_uri(failure.uri), encode_uri(failure.message), kind))

    files = storage.walk(archive.uri, on_failure=add_failure, prune=should_prune)
    with ThreadPoolExecutor(_HASH_THREADS) as pool:
        matcher = _FileMatcher(archive, writer, non_images, listing, pool, retry_errors)
        pending_files = itertools.chain.from_iterable(map(matcher.find_pending, batched(files, _FILES_PER_LOOKUP)))
        for chunk in batched(pending_files, FILES_PER_CHUNK):
            listing.chunks.append(serialize_files(chunk))
            listing.pending_count += len(chunk)
    listing.uri_hashes = np.sort(np.concatenate([listing.uri_hashes, *matcher.uri_hashes]))
    return listing


def record_change_tokens(listing: Listing, writer: ResultsWriter, excluded_uris: set[str]) -> None:
    """Record the listed change token of each pending file on disk that now has a row, except `excluded_uris`.

    A token predates the read of its file, so a change at any later time is noticed by the next run.
    """
    for chunks in batched(listing.chunks, _FILES_PER_LOOKUP // FILES_PER_CHUNK):
        files = deserialize_files(chunks)
        states = [FileState(encode_uri(file.uri), file.version, get_change_token(file)) for file in files]
        writer.set_current_versions([state for state in states if state.uri not in excluded_uris], listing.started_at)


def get_change_token(file: FileInfo) -> str:
    """Return a string that changes whenever the content of `file` may have: its listed version and storage's token."""
    return f"{file.version.partition(_VERSION_SEPARATOR)[0]}:{file.change_token}"


def serialize_files(files: Sequence[FileInfo]) -> bytes:
    """Return `files` as one compressed chunk."""
    return zlib.compress(json.dumps(files).encode(), 1)


def deserialize_files(chunks: Iterable[bytes]) -> list[FileInfo]:
    """Return the files of all `chunks`."""
    return [FileInfo(*fields) for chunk in chunks for fields in json.loads(zlib.decompress(chunk))]


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield consecutive lists of `size` items; the last may be shorter."""
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


class _FileMatcher:
    """Matches listed files with stored rows, and counts them in `listing`."""

    def __init__(
        self,
        archive: Archive,
        writer: ResultsWriter,
        non_images: NonImageCache,
        listing: Listing,
        pool: ThreadPoolExecutor,
        retry_errors: bool,
    ) -> None:
        self._archive = archive
        self._writer = writer
        self._non_images = non_images
        self._listing = listing
        self._pool = pool
        self._retry_errors = retry_errors
        self._is_local = storage.is_local(archive.uri)
        self.uri_hashes: list[NDArray[np.int64]] = []

    def find_pending(self, files: list[FileInfo]) -> list[FileInfo]:
        """Return those of `files` that need a row, each with the version to store it under."""
        spellings = [None, *self._archive.aliases]
        if self._is_local:
            for alias in spellings:
                files = self._drop_unchanged(files, _get_uris(files, alias))

        candidates = [file for file in files if not self._is_non_image(file)]
        self._listing.non_image_count += len(files) - len(candidates)
        pending_files: list[FileInfo] = []
        for alias in spellings:
            candidates, changed_files = self._match_versions(candidates, _get_uris(candidates, alias))
            pending_files += changed_files
        pending_files += candidates
        self.uri_hashes.append(hash_strings(_get_uris(pending_files, None)))
        return pending_files

    def _is_non_image(self, file: FileInfo) -> bool:
        is_system_file = file.uri != self._archive.uri and images.is_system_file(file.uri.rpartition("/")[2])
        return is_system_file or file in self._non_images

    def _drop_unchanged(self, files: list[FileInfo], uris: list[str]) -> list[FileInfo]:
        """Return `files` without those whose change token is the one recorded for their current row."""
        uri_hashes = hash_strings(uris)
        status = self._writer.get_key_status(uri_hashes)
        is_unchanged = status.has_row & (status.change_token_hashes == hash_strings(list(map(get_change_token, files))))
        if self._retry_errors:
            is_unchanged &= ~status.is_error
        self._count_scored(uri_hashes[is_unchanged])
        return list(itertools.compress(files, (~is_unchanged).tolist()))

    def _match_versions(self, files: list[FileInfo], uris: list[str]) -> tuple[list[FileInfo], list[FileInfo]]:
        """Return the files whose listed version has no row, and those that have such a row but must be scored."""
        uri_hashes = hash_strings(uris)
        status = self._writer.get_key_status(uri_hashes, [file.version for file in files])
        is_trusted = status.is_current
        if self._is_local:
            # A row without a change token is from an interrupted run or an earlier release.
            is_trusted = is_trusted & (status.change_token_hashes == 0) & (_get_ctimes(files) <= status.scored_at)
        # The row of a file that was too large to read has no hash, and depends only on the size.
        indices_to_hash = np.flatnonzero(status.has_row & ~is_trusted & (status.sha256_hashes != 0)).tolist()

        versions = [file.version for file in files]
        is_unreadable = np.zeros(len(files), bool)
        digests = self._pool.map(_compute_sha256, [files[index] for index in indices_to_hash])
        for index, sha256 in zip(indices_to_hash, digests, strict=True):
            if sha256 is None:
                is_unreadable[index] = True
            elif hash_strings([sha256])[0] != status.sha256_hashes[index]:
                versions[index] += _VERSION_SEPARATOR + sha256[:_VERSION_HASH_LENGTH]

        has_listed_version = status.has_row
        if indices_to_hash:
            status = self._writer.get_key_status(uri_hashes, versions)
        # A file that cannot be hashed keeps its current row, and the next run tries to hash it again.
        is_scored = status.has_row & (status.is_current | ~is_unreadable) & ~(status.is_error & self._retry_errors)
        self._count_scored(uri_hashes[is_scored])
        self._listing.restored_count += int((is_scored & ~status.is_current).sum())
        states = [
            FileState(uris[index], versions[index], get_change_token(files[index]) if self._is_local else None)
            for index in np.flatnonzero(is_scored & ~is_unreadable & (self._is_local | ~status.is_current)).tolist()
        ]
        self._writer.set_current_versions(states, self._listing.started_at)

        changed_indices = np.flatnonzero(has_listed_version & ~is_scored).tolist()
        changed_files = [files[index]._replace(version=versions[index]) for index in changed_indices]
        return list(itertools.compress(files, (~has_listed_version).tolist())), changed_files

    def _count_scored(self, uri_hashes: NDArray[np.int64]) -> None:
        self._listing.scored_count += len(uri_hashes)
        self.uri_hashes.append(uri_hashes)


def _get_uris(files: list[FileInfo], alias: Alias | None) -> list[str]:
    """Return the URI of each of `files` as RESULTS stores it, spelled with `alias` if that is given."""
    uris = [encode_uri(file.uri) for file in files]
    return uris if alias is None else list(map(alias.translate_uri, uris))


def _get_ctimes(files: list[FileInfo]) -> NDArray[np.int64]:
    """Return when each of the local `files` was last written or renamed, in microseconds since the epoch."""
    return np.array([int(file.change_token.partition("-")[2]) // 1000 for file in files], np.int64)


def _compute_sha256(file: FileInfo) -> str | None:
    """Return the hash of `file`, or None if it cannot be read or has changed since it was listed."""
    try:
        image_file = storage.retry_on_transient_error(images.read_image_file)(file)
    except (OSError, InputError):
        return None
    return image_file.sha256 if image_file.info == file else None
