"""Rows for tests of RESULTS that need no model."""

import hashlib

import pyarrow as pa

from skinray import storage
from skinray.results import CommitLog, Evidence, Result, to_table
from skinray.results.commit_log import parse_part_names


def make_result(uri: object, content: bytes = b"", **fields) -> Result:
    """Return a row for a file with `content`. With an `error` in `fields` it is an error row."""
    defaults = {"version": "1", "model_id": "m", "status": "error"}
    if "error" not in fields:
        defaults["status"] = "ok"
        defaults["probabilities"] = {"mel": 0.25, "nv": 0.75}
        defaults["evidence"] = [Evidence("streaks", 0.5, 1.0, [[0.0, 1.0]])]
    return Result(uri=str(uri), sha256=hashlib.sha256(content).hexdigest(), **defaults | fields)


def make_rows(*uris: object, **fields) -> pa.Table:
    """Return a table with the `make_result` of each of `uris`."""
    return to_table(make_result(uri, **fields) for uri in uris)


def read_stored_uris(results_uri: storage.Uri) -> list[str]:
    """Return the sorted `uri` column of all parts, as a plain Parquet reader sees it."""
    log = CommitLog(storage.normalize_uri(results_uri))
    parts = parse_part_names(storage.list_names(results_uri))
    return sorted(uri for _, table in log.iter_columns(parts, ["uri"]) for uri in table["uri"].to_pylist())
