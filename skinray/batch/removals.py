"""Finding the files that have left an archive. A file that may only be unreachable is never one of them."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skinray import storage
from skinray.batch.archive import Archive, has_no_files, is_within
from skinray.batch.listing import Listing
from skinray.errors import InputError
from skinray.results import ResultsReader, ResultsWriter, hash_strings, iter_recent_summaries


class RemovalOutcome(NamedTuple):
    """The number of files that were marked as removed, and the directories that appear to be unmounted."""

    removed_count: int
    unmounted_directories: list[str]


def mark_removed_files(
    archive: Archive, listing: Listing, absent_uris: Sequence[str], writer: ResultsWriter
) -> RemovalOutcome:
    """Mark the files of `archive` that have rows but are not in `listing`, or are in `absent_uris`, as removed."""
    uri_hashes = listing.uri_hashes[~np.isin(listing.uri_hashes, hash_strings(absent_uris))]
    times_by_uri = writer.find_unlisted_files(archive.roots, uri_hashes)

    unreachable_roots = {failure.uri for failure in listing.failures}
    unreachable_roots |= {alias.translate_uri(uri) for alias in archive.aliases for uri in unreachable_roots}
    unmounted_directories = set()
    if storage.is_local(archive.uri):
        unmounted_directories = _find_unmounted_directories(times_by_uri, writer.uri)
    unreachable_roots |= unmounted_directories
    if unreachable_roots:
        times_by_uri = {
            uri: time for uri, time in times_by_uri.items() if unreachable_roots.isdisjoint(_iter_ancestors(uri))
        }
    if listing.pending_count or listing.restored_count:
        times_by_uri |= _find_moved_files(archive, writer)
    return RemovalOutcome(writer.mark_removed(times_by_uri, listing.started_at), sorted(unmounted_directories))


def _find_unmounted_directories(times_by_uri: dict[str, int], results_uri: str) -> set[str]:
    """Return the empty directories that have not changed since before a run that found files below them.

    Deleting a file updates its directory's ctime, so those files were in another file system, mounted there.
    """

    @functools.cache
    def inspect_nearest_directory(directory: str) -> tuple[str, int | None]:
        """Return the nearest existing ancestor of `directory`, and its ctime in microseconds if it is empty."""
        try:
            with os.scandir(directory) as entries:
                return directory, None if any(entries) else os.stat(directory).st_ctime_ns // 1000
        except (FileNotFoundError, NotADirectoryError):
            return inspect_nearest_directory(os.path.dirname(directory))
        except OSError:
            return directory, None

    @functools.cache
    def get_run_intervals() -> list[tuple[float, float]]:
        summaries = iter_recent_summaries(results_uri)
        return [(summary.started_at.timestamp() * 1e6, summary.finished_at.timestamp() * 1e6) for summary in summaries]

    directories = set()
    for uri, time in times_by_uri.items():
        directory, ctime = inspect_nearest_directory(os.path.dirname(uri))
        if ctime is None or ctime >= time or directory in directories:
            continue
        # A file can be deleted after it is read and before it is scored.
        if not any(start <= ctime and time <= end for start, end in get_run_intervals()):
            directories.add(directory)
    return directories


def _find_moved_files(archive: Archive, writer: ResultsWriter) -> dict[str, int]:
    """Return the files of the earlier locations of `archive`, as `find_unlisted_files` does.

    An earlier location now holds no file, and most of its files are in `archive` with the same name and content.
    """
    moved_files: dict[str, int] = {}
    for root in filter(_is_vacated, archive.other_roots):
        times_by_uri = writer.find_unlisted_files([root], np.empty(0, np.int64))
        if times_by_uri:
            reader = ResultsReader(writer.uri)
            is_moved = np.isin(
                _hash_names_and_contents(reader, [root]), _hash_names_and_contents(reader, archive.roots)
            )
            if 2 * is_moved.sum() > len(is_moved):
                moved_files |= times_by_uri
    return moved_files


def _is_vacated(root: str) -> bool:
    with suppress(OSError, InputError):
        return has_no_files(root)
    return False


def _hash_names_and_contents(reader: ResultsReader, roots: Iterable[str]) -> NDArray[np.int64]:
    """Return a hash of the file name and `sha256` of each current row at or below `roots`."""
    hashes = [np.empty(0, np.int64)]
    for table in reader.iter_batches(["uri", "sha256"]):
        identities = [
            f"{uri.rpartition('/')[2]}/{sha256}"
            for uri, sha256 in zip(table["uri"].to_pylist(), table["sha256"].to_pylist(), strict=True)
            if any(is_within(uri, root) for root in roots)
        ]
        hashes.append(hash_strings(identities))
    return np.concatenate(hashes)


def _iter_ancestors(uri: str) -> Iterator[str]:
    """Yield `uri` and each directory above it."""
    while uri:
        yield uri
        uri = uri.rpartition("/")[0]
