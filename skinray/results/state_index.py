"""An in-memory index of the stored rows and of each file's current row, in about 80 bytes per row.

The current row of a file is decided by its latest row or state event. Timestamps are in microseconds since the epoch.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Int64Array = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
Records = NDArray[np.void]
Strings: TypeAlias = Sequence[str | None] | pa.Array | pa.ChunkedArray

# The columns of a row that the index is built from.
INDEXED_COLUMNS = ("model_id", "uri", "version", "sha256", "scored_at", "status", "error")

# Of the records with one key, that with the highest `rank` counts. A rank of 0 means that there is no record.
# `error` is 0 unless the status is `error`. `commit` is a commit number in the part that holds the row.
ROW_RECORD = np.dtype([("rank", "i8"), ("sha256", "i8"), ("error", "i8"), ("commit", "i8")])
# Here the rank is the timestamp, and `row_key` is 0 for a removed file.
_STATE_RECORD = np.dtype([("rank", "i8"), ("row_key", "i8"), ("change_token", "i8")])
# Added to the timestamp of a row without an error, so that it outranks every error row with its key.
_SUCCESS_RANK = 1 << 62
_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


class KeyStatus(NamedTuple):
    """What the index holds for some (`uri`, `version`) keys, with one element per key."""

    has_row: BoolArray
    is_current: BoolArray
    is_error: BoolArray
    scored_at: Int64Array
    # These two are the `hash_strings` of the row's `sha256` and of the file's change token.
    sha256_hashes: Int64Array
    change_token_hashes: Int64Array


def hash_strings(strings: Strings) -> Int64Array:
    """Return a 64-bit hash of each of `strings`, or 0 for None. The hashes are valid only in this process."""
    if isinstance(strings, pa.Array | pa.ChunkedArray):
        if strings.null_count == len(strings):
            return np.zeros(len(strings), np.int64)
        strings = strings.to_pylist()
    return np.fromiter(map(hash, strings), np.int64, len(strings)) ^ hash(None)


def compute_row_keys(uri_hashes: Int64Array, versions: Strings) -> Int64Array:
    """Return the hash of each (`uri`, `version`) pair."""
    return uri_hashes * _ODD_MULTIPLIER + hash_strings(versions)


def get_timestamps(column: pa.ChunkedArray) -> Int64Array:
    """Return the timestamp `column` in microseconds since the epoch, and at least 1."""
    return np.asarray(np.maximum(column.cast(pa.int64()).to_numpy(), 1))


def to_mask(column: pa.ChunkedArray) -> BoolArray:
    """Return the boolean `column`, which has no nulls, as a NumPy mask."""
    return np.asarray(column, bool)


def get_ranks(rows: pa.Table) -> Int64Array:
    """Return the `rank` of the `ROW_RECORD` of each of `rows`."""
    return get_timestamps(rows["scored_at"]) + _SUCCESS_RANK * to_mask(pc.not_equal(rows["status"], "error"))


def get_scored_at(row_records: Records) -> Int64Array:
    """Return the timestamp of each `ROW_RECORD`, or 0 for an absent row."""
    return np.asarray(row_records["rank"] % _SUCCESS_RANK)


def build_row_records(rows: pa.Table, commit: int = 0) -> Records:
    """Return the `ROW_RECORD` of each of `rows`."""
    records = np.empty(len(rows), ROW_RECORD)
    records["rank"] = get_ranks(rows)
    records["sha256"] = hash_strings(rows["sha256"])
    records["error"] = (hash_strings(rows["error"]) | 1) * (records["rank"] < _SUCCESS_RANK)
    records["commit"] = commit
    return records


class RankedMap:
    """A map from int64 keys to the record with the highest `rank`; among equal ranks, the one added last.

    It is a list of sorted runs, each under half as long as its predecessor, so adding a few records stays cheap.
    """

    def __init__(self, dtype: np.dtype[np.void]) -> None:
        self._dtype = dtype
        self._runs: list[tuple[Int64Array, Records]] = []

    def add(self, keys: Int64Array, records: Records) -> None:
        if len(keys) == 0:
            return
        while self._runs and len(self._runs[-1][0]) <= 2 * len(keys):
            older_keys, older_records = self._runs.pop()
            keys = np.concatenate([older_keys, keys])
            records = np.concatenate([older_records, records])
        order = np.argsort(keys, kind="stable")
        sorted_keys = keys[order]
        is_last = np.append(sorted_keys[1:] != sorted_keys[:-1], True)
        if not is_last.all():
            order = order[np.lexsort((records["rank"][order], sorted_keys))][is_last]
        self._runs.append((sorted_keys[is_last], records.take(order)))

    def find(self, keys: Int64Array) -> Records:
        """Return the record of each of `keys`, or zeros for an absent key."""
        records = np.zeros(len(keys), self._dtype)
        for run_keys, run_records in self._runs:
            indices = np.minimum(run_keys.searchsorted(keys), len(run_keys) - 1)
            (matches,) = np.nonzero(run_keys[indices] == keys)
            if len(matches):
                candidates = run_records.take(indices[matches])
                is_higher = candidates["rank"] >= records["rank"][matches]
                records[matches[is_higher]] = candidates[is_higher]
        return records

    def get_keys(self) -> Int64Array:
        """Return the distinct keys, sorted."""
        keys = np.sort(np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in self._runs)]), kind="stable")
        return keys[np.append(keys[1:] != keys[:-1], True)] if len(keys) else keys


class StateIndex:
    """The index of the model `model_id`, or of all models if it is None. Adding a row or an event twice is harmless.

    Attributes:
        model_ids: The model of every row that was offered to `add_rows`, whether indexed or not.
    """

    def __init__(self, model_id: str | None = None) -> None:
        self._model_id = model_id
        self.model_ids: set[str] = set()
        self._rows: dict[str, RankedMap] = defaultdict(lambda: RankedMap(ROW_RECORD))
        self._states: dict[str, RankedMap] = defaultdict(lambda: RankedMap(_STATE_RECORD))
        self._removals = RankedMap(_STATE_RECORD)

    def add_rows(self, table: pa.Table, commit: int) -> None:
        """Index `table`, which has `INDEXED_COLUMNS` and is stored in the part that holds `commit`."""
        model_ids = pc.unique(table["model_id"]).to_pylist()
        self.model_ids.update(model_ids)
        for model_id, rows in self._split_by_model(table, model_ids):
            assert model_id is not None
            uri_hashes = hash_strings(rows["uri"])
            row_keys = compute_row_keys(uri_hashes, rows["version"])
            records = build_row_records(rows, commit)
            self._rows[model_id].add(row_keys, records)
            states = np.zeros(len(rows), _STATE_RECORD)
            states["rank"] = get_scored_at(records)
            states["row_key"] = row_keys
            self._states[model_id].add(uri_hashes, states)

    def add_events(self, table: pa.Table) -> None:
        """Index `table`, which has `STATE_SCHEMA`."""
        for model_id, events in self._split_by_model(table, pc.unique(table["model_id"]).to_pylist()):
            uri_hashes = hash_strings(events["uri"])
            states = np.zeros(len(events), _STATE_RECORD)
            states["rank"] = get_timestamps(events["changed_at"])
            if model_id is None:
                self._removals.add(uri_hashes, states)
            else:
                states["row_key"] = compute_row_keys(uri_hashes, events["version"])
                states["change_token"] = hash_strings(events["change_token"])
                self._states[model_id].add(uri_hashes, states)

    def find_rows(self, model_id: str, row_keys: Int64Array) -> Records:
        """Return the `ROW_RECORD` of the best row of each of `row_keys`."""
        return self._rows[model_id].find(row_keys)

    def find_states(self, model_id: str, uri_hashes: Int64Array) -> Records:
        """Return each file's latest state: its `rank` (a timestamp), its `row_key` and its `change_token`."""
        states = self._states[model_id].find(uri_hashes)
        removals = self._removals.find(uri_hashes)
        is_removed = removals["rank"] > states["rank"]
        states[is_removed] = removals[is_removed]
        return states

    def find_removal_times(self, uri_hashes: Int64Array) -> Int64Array:
        """Return when each file was last marked as removed, or 0."""
        return np.asarray(self._removals.find(uri_hashes)["rank"])

    def get_uri_hashes(self, model_id: str) -> Int64Array:
        """Return the hashes of all URIs with a row or an event of `model_id`, including removed files."""
        return self._states[model_id].get_keys()

    def _split_by_model(self, table: pa.Table, model_ids: list[str | None]) -> Iterable[tuple[str | None, pa.Table]]:
        for model_id in model_ids:
            if model_id is not None and self._model_id not in (None, model_id):
                continue
            if len(model_ids) == 1:
                yield model_id, table
            elif model_id is None:
                yield model_id, table.filter(table["model_id"].is_null())
            else:
                yield model_id, table.filter(pc.equal(table["model_id"], model_id))
