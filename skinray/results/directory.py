"""Recognising and creating a RESULTS directory."""

import json
import uuid

from skinray import storage
from skinray.errors import InputError
from skinray.results.commit_log import CommitLog, Part, parse_part_names
from skinray.results.schema import FORMAT_VERSION

_MARKER_NAME = "_results.json"


def _has_only_results_files(uri: str, names: list[str]) -> bool:
    """Accept a directory without the marker, such as one that another writer is creating."""
    return all(name.startswith("_") or parse_part_names([name]) for name in names)


_OUTPUT_KIND = storage.OutputKind("results", _MARKER_NAME, _has_only_results_files)


def read_results_id(uri: storage.Uri) -> str | None:
    """Return the id of the RESULTS at `uri`, which is the same under any of its paths, or None if it is no RESULTS."""
    marker_uri = storage.join(uri, _MARKER_NAME)
    try:
        marker = storage.read_json(marker_uri)
    except FileNotFoundError:
        return None
    storage.check_format_version(marker_uri, marker, "results", FORMAT_VERSION)
    return str(marker["id"])


@storage.retry_on_transient_error
def ensure_results_directory(uri: str) -> str:
    """Return the id of the RESULTS at `uri`, creating it if `uri` is absent or empty."""
    if results_id := read_results_id(uri):
        return results_id
    storage.check_output_directory(uri, _OUTPUT_KIND)
    _check_exclusive_creation(uri)
    log = CommitLog(uri)
    if not log.list_live_parts():
        # DuckDB rejects a directory with no Parquet file, and pandas would not know the columns.
        log.create_part(Part(0, 0), [])
    marker = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex}
    storage.create_file(storage.join(uri, _MARKER_NAME), json.dumps(marker).encode())
    return ensure_results_directory(uri)


def _check_exclusive_creation(uri: str) -> None:
    probe_uri = storage.join(uri, storage.make_temporary_name())
    storage.write_bytes(probe_uri, b"")
    try:
        was_overwritten = storage.create_file(probe_uri, b"")
    finally:
        storage.remove(probe_uri)
    if was_overwritten:
        raise InputError(f"{uri} cannot hold results: its object store ignores conditional writes (If-None-Match)")
