"""Adding rows and state events to RESULTS."""

import enum
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skinray import storage
from skinray.results.commit_log import CommitLog, Part, count_commits, get_log_length
from skinray.results.compaction import compact_log
from skinray.results.directory import ensure_results_directory
from skinray.results.reader import iter_selected_rows, select_rows, to_microseconds
from skinray.results.schema import SCHEMA, STATE_SCHEMA, FileState, Result, from_table, to_table
from skinray.results.state_index import (
    INDEXED_COLUMNS,
    BoolArray,
    Int64Array,
    KeyStatus,
    Records,
    StateIndex,
    build_row_records,
    compute_row_keys,
    get_scored_at,
    get_timestamps,
    hash_strings,
)

# Every commit lists the log, so this bounds its cost. A plain Parquet reader that races with compaction may have to
# read again, so compaction is not done more often.
COMPACTION_INTERVAL_PARTS = 128

_MAX_EVENTS_PER_COMMIT = 65_536


class CommitOutcome(enum.Enum):
    """What a commit did with one row."""

    ADDED = enum.auto()
    ALREADY_STORED = enum.auto()
    # The key has a row without an error that was made from other bytes.
    CONFLICT = enum.auto()


class StoredResult(NamedTuple):
    """`result` is the stored row if `outcome` is ALREADY_STORED, and otherwise the row that was offered."""

    result: Result
    outcome: CommitOutcome


class _LogCursor:
    """A writer's position in `log`."""

    def __init__(self, log: CommitLog) -> None:
        self.log = log
        self.next_commit = log.read_head()
        self.part_count = 0
        self._read_count: int | None = None

    def is_consistent(self, live_parts: list[Part]) -> bool:
        """Return False if a part before the cursor was deleted or restored."""
        end = self.next_commit
        commit_count = sum(min(last + 1, end) - first for first, last in live_parts if first < end)
        return self._read_count in (None, commit_count)

    def get_unread_parts(self, live_parts: list[Part]) -> list[Part]:
        return [part for part in live_parts if self._read_count is None or part.last >= self.next_commit]

    def advance(self, live_parts: list[Part]) -> None:
        self.next_commit = max(self.next_commit, get_log_length(live_parts))
        self.part_count = len(live_parts)
        self._read_count = count_commits(live_parts)

    def append(self, table: pa.Table) -> bool:
        """Commit `table` at the cursor, and return False if another writer took that commit number first."""
        part = Part(self.next_commit, self.next_commit)
        if not self.log.create_part(part, [table]):
            return False
        # A stalled writer can find its number free because that commit has since been merged and deleted.
        if part not in self.log.list_live_parts():
            storage.remove(self.log.get_part_uri(part))
            return False
        self.next_commit += 1
        self.part_count += 1
        self._read_count = (self._read_count or 0) + 1
        return True


class ResultsWriter:
    """Writes the rows of the model `model_id`. Any number of writers, in any processes, may use one `uri`."""

    def __init__(self, uri: storage.Uri, model_id: str) -> None:
        self.uri = storage.normalize_uri(uri)
        self.model_id = model_id
        self.id = ensure_results_directory(self.uri)
        self._row_log = CommitLog(self.uri)
        self._state_log = CommitLog.open_state_log(self.uri)
        self._lock = threading.RLock()
        self._compaction_lock = threading.Lock()
        self._compacted_part_count = 0
        self._recorded_lengths = (0, 0)
        self._reset_index()
        self.refresh()

    @storage.retry_on_transient_error
    def refresh(self) -> None:
        """Index what other writers have committed."""
        with self._lock:
            self._sync_index()

    def has_rows(self, uris: Sequence[str], versions: Sequence[str]) -> BoolArray:
        """Return whether each (`uri`, `version`) key had a row at the last refresh or commit."""
        return self.get_key_status(hash_strings(uris), versions).has_row

    def get_key_status(self, uri_hashes: Int64Array, versions: Sequence[str] | None = None) -> KeyStatus:
        """Return the status of each key at the last refresh or commit.

        `uri_hashes` come from `hash_strings`. Without `versions`, each file's current version is used.
        """
        with self._lock:
            states = self._index.find_states(self.model_id, uri_hashes)
            row_keys = states["row_key"] if versions is None else compute_row_keys(uri_hashes, versions)
            rows = self._index.find_rows(self.model_id, row_keys)
        has_row = rows["rank"] > 0
        return KeyStatus(
            has_row=has_row,
            is_current=has_row & (states["row_key"] == row_keys),
            is_error=rows["error"] != 0,
            scored_at=get_scored_at(rows),
            sha256_hashes=rows["sha256"],
            change_token_hashes=states["change_token"],
        )

    @storage.retry_on_transient_error
    def commit(self, rows: pa.Table) -> list[CommitOutcome]:
        """Durably store those of `rows` that are new, in order, and return the outcome of each.

        A row is new if its key has no row, or only an error row that differs from it. Unless its outcome is CONFLICT,
        its version becomes the current version of its `uri`.
        """
        uris = rows["uri"].to_pylist()
        versions = rows["version"].to_pylist()
        row_keys = compute_row_keys(hash_strings(uris), versions)
        records = build_row_records(rows)
        with self._lock:
            while True:
                self._sync_index()
                stored_records = self._index.find_rows(self.model_id, row_keys)
                outcomes = _decide_outcomes(row_keys, records, stored_records)
                is_new = [outcome is CommitOutcome.ADDED for outcome in outcomes]
                if not any(is_new):
                    break
                new_rows = rows if all(is_new) else rows.filter(is_new)
                if self._row_cursor.append(new_rows):
                    self._index.add_rows(new_rows, self._row_cursor.next_commit - 1)
                    break
            states = {
                uri: FileState(uri, version)
                for uri, version, outcome in zip(uris, versions, outcomes, strict=True)
                if outcome is not CommitOutcome.CONFLICT
            }
            self._append_events(functools.partial(self._build_state_events, list(states.values()), None))
        return outcomes

    def commit_results(self, results: Sequence[Result]) -> list[StoredResult]:
        """Commit `results` like `commit`, and return each outcome with the row that is stored for its key."""
        rows = to_table(results)
        for _ in range(2):
            outcomes = self.commit(rows)
            is_stored = [outcome is not CommitOutcome.ADDED for outcome in outcomes]
            keys = [(result.uri, result.version) for result in results]
            stored_keys = set(itertools.compress(keys, is_stored))
            stored_results = self._read_stored_results(stored_keys) if stored_keys else {}
            if stored_results.keys() == stored_keys:
                return [
                    StoredResult(stored_results[key] if outcome is CommitOutcome.ALREADY_STORED else result, outcome)
                    for key, result, outcome in zip(keys, results, outcomes, strict=True)
                ]
            # The index is stale: the last part was deleted, and another writer reused its commit number.
            with self._lock:
                self._reset_index()
        raise OSError(f"the parts of {self.uri} changed while they were read")

    @storage.retry_on_transient_error
    def set_current_versions(self, states: Sequence[FileState], listed_at: datetime) -> None:
        """Record `states`, as a listing that began at `listed_at` found them.

        A state is ignored if its key has no row, or if another version of its file was committed after `listed_at`.
        """
        for start in range(0, len(states), _MAX_EVENTS_PER_COMMIT):
            batch = states[start : start + _MAX_EVENTS_PER_COMMIT]
            with self._lock:
                self._sync_index()
                self._append_events(functools.partial(self._build_state_events, batch, to_microseconds(listed_at)))

    @storage.retry_on_transient_error
    def find_unlisted_files(self, roots: Sequence[str], listed_uri_hashes: Int64Array) -> dict[str, int]:
        """Return the files at or below `roots` that have a current row of any model, but are not listed.

        `listed_uri_hashes` is sorted. Each URI maps to the time of its latest row or event, in microseconds.
        """
        with self._lock:
            self._sync_index()
            index = self._index
            if index.model_ids <= {self.model_id}:
                uri_hashes = index.get_uri_hashes(self.model_id)
                uri_hashes = uri_hashes[~_is_in_sorted(uri_hashes, listed_uri_hashes)]
                if not index.find_states(self.model_id, uri_hashes)["row_key"].any():
                    return {}
        times_by_uri: dict[str, int] = {}

        def scan_parts(log: CommitLog, time_column: str, parts: list[Part]) -> None:
            for _, table in log.iter_columns(parts, ["model_id", "uri", time_column]):
                is_below_root = [pc.starts_with(table["uri"], f"{root.rstrip('/')}/") for root in roots]
                is_in_scope = functools.reduce(pc.or_, is_below_root, pc.is_in(table["uri"], pa.array(roots)))
                table = table.filter(pc.and_(is_in_scope, table["model_id"].is_valid()))
                uris = table["uri"].to_pylist()
                uri_hashes = hash_strings(uris)
                times = get_timestamps(table[time_column])
                with self._lock:
                    is_present = times >= index.find_removal_times(uri_hashes)
                for offset in np.flatnonzero(is_present & ~_is_in_sorted(uri_hashes, listed_uri_hashes)):
                    times_by_uri[uris[offset]] = max(times_by_uri.get(uris[offset], 0), int(times[offset]))

        for log, time_column in ((self._row_log, "scored_at"), (self._state_log, "changed_at")):
            log.retry_on_compaction(functools.partial(scan_parts, log, time_column))
        return times_by_uri

    def mark_removed(self, times_by_uri: dict[str, int], listed_at: datetime) -> int:
        """Mark files from `find_unlisted_files` as removed, for all models, and return how many were marked.

        A file with a row from after `listed_at` is kept: it may have arrived after its directory was listed.
        """
        listed_time = to_microseconds(listed_at)
        now = _get_current_time()
        removals = [(uri, time) for uri, time in times_by_uri.items() if not listed_time < time <= now]
        for start in range(0, len(removals), _MAX_EVENTS_PER_COMMIT):
            events = [
                {"uri": uri, "changed_at": max(listed_time, time + 1)}
                for uri, time in removals[start : start + _MAX_EVENTS_PER_COMMIT]
            ]
            with self._lock:
                build_events = functools.partial(pa.Table.from_pylist, events, STATE_SCHEMA)
                storage.retry_on_transient_error(self._append_events)(build_events)
        return len(removals)

    @storage.retry_on_transient_error
    def replace_missing_parts(self) -> list[str]:
        """Create an empty part in place of each missing one, which makes RESULTS readable again. Return their URIs."""
        return [
            log.get_part_uri(part)
            for log in (self._row_log, self._state_log)
            for part in log.find_missing_parts()
            if log.create_part(part, [])
        ]

    @storage.retry_on_transient_error
    def compact(self) -> None:
        """Record the length of both logs, and merge their small parts. Commits can proceed meanwhile."""
        with self._compaction_lock:
            self._write_heads()
            # If compaction fails, `compact_if_needed` waits a full interval before it tries again.
            self._compacted_part_count = self._count_parts()
            compact_log(self._row_log)
            compact_log(self._state_log)
            self.refresh()
            self._compacted_part_count = self._count_parts()

    def compact_if_needed(self) -> None:
        """Record the length of both logs, and compact them once `COMPACTION_INTERVAL_PARTS` parts were added."""
        if self._count_parts() >= self._compacted_part_count + COMPACTION_INTERVAL_PARTS:
            self.compact()
        else:
            self._write_heads()

    def _count_parts(self) -> int:
        return self._row_cursor.part_count + self._state_cursor.part_count

    def _write_heads(self) -> None:
        lengths = (self._row_cursor.next_commit, self._state_cursor.next_commit)
        for log, length, recorded_length in zip(
            (self._row_log, self._state_log), lengths, self._recorded_lengths, strict=True
        ):
            if length > recorded_length:
                log.write_head(length)
        self._recorded_lengths = lengths

    @storage.retry_on_transient_error
    def _reset_index(self) -> None:
        row_cursor = _LogCursor(self._row_log)
        self._state_cursor = _LogCursor(self._state_log)
        self._row_cursor = row_cursor
        self._index = StateIndex(self.model_id)

    def _sync_index(self) -> None:
        def index_events(live_parts: list[Part]) -> bool:
            if not self._state_cursor.is_consistent(live_parts):
                return False
            unread_parts = self._state_cursor.get_unread_parts(live_parts)
            for _, events in self._state_log.iter_columns(unread_parts, STATE_SCHEMA.names):
                self._index.add_events(events)
            self._state_cursor.advance(live_parts)
            return True

        def index_rows(live_parts: list[Part]) -> bool:
            if not self._row_cursor.is_consistent(live_parts):
                return False
            unread_parts = self._row_cursor.get_unread_parts(live_parts)
            for part, rows in self._row_log.iter_columns(unread_parts, INDEXED_COLUMNS):
                self._index.add_rows(rows, part.first)
            self._row_cursor.advance(live_parts)
            return True

        while not (self._state_log.retry_on_compaction(index_events) and self._row_log.retry_on_compaction(index_rows)):
            self._reset_index()

    def _append_events(self, build_events: Callable[[], pa.Table | None]) -> None:
        """Commit the result of `build_events`, which is called again if another writer commits first."""
        while (events := build_events()) is not None:
            if self._state_cursor.append(events):
                self._index.add_events(events)
                return
            self._sync_index()

    def _build_state_events(self, states: Sequence[FileState], listed_time: int | None) -> pa.Table | None:
        """Return the events that record those of `states` that differ from the index, or None if none differs."""
        uri_hashes = hash_strings([state.uri for state in states])
        row_keys = compute_row_keys(uri_hashes, [state.version for state in states])
        token_hashes = hash_strings([state.change_token for state in states])
        latest = self._index.find_states(self.model_id, uri_hashes)
        now = _get_current_time()
        observed_time = listed_time or now

        is_other_version = latest["row_key"] != row_keys
        is_superseded = is_other_version & (observed_time < latest["rank"]) & (latest["rank"] <= now)
        is_changed = is_other_version | ((token_hashes != 0) & (token_hashes != latest["change_token"]))
        (offsets,) = np.nonzero(is_changed & ~is_superseded)
        offsets = offsets[self._index.find_rows(self.model_id, row_keys[offsets])["rank"] > 0]
        if len(offsets) == 0:
            return None
        # An event must be later than the state that it replaces, even if the clocks of two writers disagree.
        times = np.maximum(latest["rank"][offsets] + 1, observed_time)
        columns = zip(*(states[offset] for offset in offsets.tolist()), strict=True)
        return pa.table([[self.model_id] * len(offsets), *columns, times], schema=STATE_SCHEMA)

    @storage.retry_on_transient_error
    def _read_stored_results(self, keys: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Result]:
        uris, versions = zip(*keys, strict=True)
        with self._lock:
            selection = select_rows(self._index, self.model_id, compute_row_keys(hash_strings(uris), versions))
        tables = iter_selected_rows(self._row_log, {self.model_id: selection}, SCHEMA.names, uris)
        return {(result.uri, result.version): result for table in tables for result in from_table(table)}


def _decide_outcomes(row_keys: Int64Array, records: Records, stored_records: Records) -> list[CommitOutcome]:
    """Return the outcome of each offered `ROW_RECORD`, given the stored ones and those offered before it."""
    added_records: dict[int, tuple[int, ...]] = {}
    outcomes = []
    for row_key, record, stored_record in zip(
        row_keys.tolist(), records.tolist(), stored_records.tolist(), strict=True
    ):
        rank, sha256, error, _ = record
        stored_rank, stored_sha256, stored_error, _ = added_records.get(row_key, stored_record)
        if stored_rank and not stored_error:
            outcomes.append(CommitOutcome.ALREADY_STORED if sha256 == stored_sha256 else CommitOutcome.CONFLICT)
        elif stored_rank and (rank < stored_rank or (sha256, error) == (stored_sha256, stored_error)):
            outcomes.append(CommitOutcome.ALREADY_STORED)
        else:
            outcomes.append(CommitOutcome.ADDED)
            added_records[row_key] = record
    return outcomes


def _is_in_sorted(values: Int64Array, sorted_values: Int64Array) -> BoolArray:
    return np.asarray(sorted_values.searchsorted(values) < sorted_values.searchsorted(values, "right"))


def _get_current_time() -> int:
    return time.time_ns() // 1000
