"""Reading the current rows of RESULTS, in memory that follows the selection."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from skinray import storage
from skinray.bundle import read_manifest
from skinray.errors import InputError
from skinray.results.commit_log import CommitLog, Part
from skinray.results.directory import read_results_id
from skinray.results.schema import SCHEMA, STATE_SCHEMA
from skinray.results.state_index import (
    INDEXED_COLUMNS,
    Int64Array,
    StateIndex,
    compute_row_keys,
    get_ranks,
    get_scored_at,
    hash_strings,
    to_mask,
)

if TYPE_CHECKING:
    import pandas as pd

_MODEL_ID = re.compile(r"[0-9a-f]{16}")
_BATCH_ROWS = 2048


class RowSelection(NamedTuple):
    """Some rows of one model, as parallel arrays sorted by `row_keys`. See `ROW_RECORD`."""

    row_keys: Int64Array
    ranks: Int64Array
    commits: Int64Array


class ResultsReader:
    """A snapshot of the current rows at `uri`: for each model, the row of the current version of each present file.

    Args:
        model: Keeps only the rows of this model, given by its id or its location.
        since: Keeps only the rows scored at or after this datetime, date or ISO 8601 text. The default zone is UTC.
    """

    def __init__(
        self, uri: storage.Uri, model: storage.Uri | None = None, since: datetime | date | str | None = None
    ) -> None:
        uri = storage.normalize_uri(uri)
        min_scored_at = 1 if since is None else max(to_microseconds(_parse_since(since)), 1)
        self._log = CommitLog(uri)
        if read_results_id(uri) is None and not self._log.list_live_parts():
            raise InputError(f"{uri} holds no skinray results")
        model_id = None if model is None else _resolve_model_id(model)
        index = _load_index(self._log, CommitLog.open_state_log(uri), model_id)
        if model_id is not None and model_id not in index.model_ids and not _MODEL_ID.fullmatch(model_id):
            raise InputError(f"model {model_id} is neither the id nor the location of a model")

        self._selections: dict[str, RowSelection] = {}
        for indexed_model_id in index.model_ids:
            row_keys = index.find_states(indexed_model_id, index.get_uri_hashes(indexed_model_id))["row_key"]
            self._selections[indexed_model_id] = select_rows(index, indexed_model_id, row_keys, min_scored_at)

    def iter_batches(
        self, columns: Sequence[str] | None = None, uris: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """Yield `columns` of each row once, in bounded batches and in no fixed order. `uris` keeps only those files."""
        return iter_selected_rows(self._log, self._selections, _validate_columns(columns), uris)


def read_results(
    uri: storage.Uri,
    columns: Sequence[str] | None = None,
    model: storage.Uri | None = None,
    since: datetime | date | str | None = None,
) -> "pd.DataFrame":
    """Return `columns` of the current rows at `uri`, ordered by `scored_at`. `ResultsReader` describes the filters."""
    import pandas as pd

    columns = _validate_columns(columns)
    read_columns = list(dict.fromkeys([*columns, "scored_at"]))
    batches = ResultsReader(uri, model, since).iter_batches(read_columns)
    frames = [_convert_to_pandas(batch) for batch in batches]
    frame = pd.concat(frames or [_convert_to_pandas(SCHEMA.empty_table().select(read_columns))], ignore_index=True)
    frames.clear()
    return frame.sort_values("scored_at", kind="stable", ignore_index=True)[columns]


def select_rows(index: StateIndex, model_id: str, row_keys: Int64Array, min_scored_at: int = 1) -> RowSelection:
    """Return the best row of each of the distinct `row_keys` that has one scored at or after `min_scored_at`."""
    row_keys = np.sort(row_keys)
    records = index.find_rows(model_id, row_keys)
    is_selected = get_scored_at(records) >= min_scored_at
    return RowSelection(row_keys[is_selected], records["rank"][is_selected], records["commit"][is_selected])


def iter_selected_rows(
    log: CommitLog, selections: Mapping[str, RowSelection], columns: Sequence[str], uris: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    """Yield `columns` of the rows in `selections`, which is keyed by model id. `uris` keeps only those files.

    Rows are identified by key and not by offset, so a part that is compacted meanwhile is read from its replacement.
    """
    matcher = _RowMatcher(selections)
    uri_filter = None if uris is None else pa.array(uris, pa.string())

    def iter_part(part: Part) -> Iterator[pa.Table]:
        with log.open_part(part) as file:
            for row_group in range(file.num_row_groups):
                keys = file.read_row_group(row_group, INDEXED_COLUMNS, use_threads=False)
                indices = matcher.match_rows(log.select_columns(keys, INDEXED_COLUMNS), uri_filter)
                if (indices < 0).all():
                    continue
                for batch in file.iter_batches(_BATCH_ROWS, [row_group], columns, use_threads=False):
                    batch_indices, indices = np.split(indices, [len(batch)])
                    is_selected = batch_indices >= 0
                    if is_selected.any():
                        matcher.is_unread[batch_indices[is_selected]] = False
                        rows = batch if is_selected.all() else batch.filter(is_selected)
                        yield log.select_columns(pa.Table.from_batches([rows]), columns)
                    if (indices < 0).all():
                        break

    live_parts = log.list_live_parts()
    while True:
        commits = matcher.get_unread_commits()
        try:
            for part in live_parts:
                if commits.searchsorted(part.first) < commits.searchsorted(part.last, "right"):
                    yield from iter_part(part)
            return
        except FileNotFoundError:
            previous_parts = live_parts
            live_parts = log.list_live_parts()
            if live_parts == previous_parts:
                raise


def to_microseconds(time: datetime) -> int:
    """Return the time-zone-aware `time` in microseconds since the epoch."""
    return (time - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


class _RowMatcher:
    """Numbers the rows of all `selections` consecutively, and finds them among stored rows."""

    def __init__(self, selections: Mapping[str, RowSelection]) -> None:
        self._selections = {model_id: rows for model_id, rows in selections.items() if len(rows.row_keys)}
        sizes = [len(selection.row_keys) for selection in self._selections.values()]
        self._first_indices = dict(zip(self._selections, itertools.accumulate(sizes, initial=0), strict=False))
        self.is_unread = np.ones(sum(sizes), bool)

    def get_unread_commits(self) -> Int64Array:
        """Return the sorted numbers of the commits that hold an unread row."""
        commits = np.concatenate([np.empty(0, np.int64), *(rows.commits for rows in self._selections.values())])
        return np.unique(commits[self.is_unread])

    def match_rows(self, keys: pa.Table, uri_filter: pa.Array | None) -> Int64Array:
        """Return the number of each row of `keys` that is selected, unread and in `uri_filter`; otherwise -1."""
        indices = np.full(len(keys), -1)
        for model_id in self._selections.keys() & pc.unique(keys["model_id"]).to_pylist():
            is_candidate = pc.equal(keys["model_id"], model_id)
            if uri_filter is not None:
                is_candidate = pc.and_(is_candidate, pc.is_in(keys["uri"], uri_filter))
            candidates = keys.filter(is_candidate)
            row_keys = compute_row_keys(hash_strings(candidates["uri"]), candidates["version"])
            selection = self._selections[model_id]
            nearest = np.minimum(selection.row_keys.searchsorted(row_keys), len(selection.row_keys) - 1)
            is_match = (selection.row_keys[nearest] == row_keys) & (selection.ranks[nearest] == get_ranks(candidates))
            matched_indices = nearest + self._first_indices[model_id]
            is_match &= self.is_unread[matched_indices]
            # An exact copy of a row is matched only once.
            matched_indices, first_matches = np.unique(matched_indices[is_match], return_index=True)
            indices[np.flatnonzero(to_mask(is_candidate))[is_match][first_matches]] = matched_indices
        return indices


def _load_index(row_log: CommitLog, state_log: CommitLog, model_id: str | None) -> StateIndex:
    if missing_uris := [log.get_part_uri(part) for log in (row_log, state_log) for part in log.find_missing_parts()]:
        others = f" (and {len(missing_uris) - 1:,} more)" if len(missing_uris) > 1 else ""
        raise InputError(
            f"{missing_uris[0]} is missing{others}: restore it from a backup, "
            "or run `skinray score` to score its images again"
        )
    index = StateIndex(model_id)

    def index_events(parts: list[Part]) -> None:
        for _, events in state_log.iter_columns(parts, STATE_SCHEMA.names):
            index.add_events(events)

    def index_rows(parts: list[Part]) -> None:
        for part, rows in row_log.iter_columns(parts, INDEXED_COLUMNS):
            index.add_rows(rows, part.first)

    # An event is committed after the row that it refers to, so in this order every such row is found.
    state_log.retry_on_compaction(index_events)
    row_log.retry_on_compaction(index_rows)
    return index


def _validate_columns(columns: Sequence[str] | None) -> list[str]:
    names = [columns] if isinstance(columns, str) else list(dict.fromkeys(SCHEMA.names if columns is None else columns))
    if unknown_names := set(names) - set(SCHEMA.names):
        raise InputError(f"RESULTS has no column {min(unknown_names)}: it has {', '.join(SCHEMA.names)}")
    return names or list(SCHEMA.names)


def _parse_since(since: datetime | date | str) -> datetime:
    try:
        time = datetime.fromisoformat(since.isoformat() if isinstance(since, date) else since)
    except (TypeError, ValueError):
        raise InputError(f"since must be a date or a time such as 2027-01-31T02:00Z, not {since!r}") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _resolve_model_id(model: storage.Uri) -> str:
    """Return the id of the model at the location `model`, or `model` itself if there is no such location."""
    if isinstance(model, str) and (_MODEL_ID.fullmatch(model) or not storage.exists(model)):
        return model
    return read_manifest(model).id


def _convert_to_pandas(table: pa.Table) -> "pd.DataFrame":
    if "probabilities" not in table.column_names:
        return table.to_pandas(use_threads=False)
    frame = table.drop_columns("probabilities").to_pandas(use_threads=False)
    return frame.assign(probabilities=_convert_to_dicts(table["probabilities"].combine_chunks()))


def _convert_to_dicts(maps: pa.MapArray) -> NDArray[np.object_]:
    """Return each of `maps` as a dict, or None, in under half of the memory that Arrow's own conversion takes."""

    class KeyOwner:
        """The `__dict__` of its instances are ordinary dicts that have one table of keys in common (PEP 412)."""

    keys = maps.keys.to_pylist()
    values = maps.items.to_pylist()
    offsets = maps.offsets.to_pylist()
    dicts = np.full(len(maps), None)
    for index in np.flatnonzero(maps.is_valid()).tolist():
        entries = slice(offsets[index], offsets[index + 1])
        dicts[index] = vars(KeyOwner())
        dicts[index].update(zip(keys[entries], values[entries], strict=True))
    return dicts
