"""Merging the small parts of a log. It is safe beside other writers and compactors."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from skinray import storage
from skinray.results.commit_log import (
    FAN_IN,
    CommitLog,
    Part,
    count_commits,
    drop_compacted_parts,
    parse_part_names,
)

MAX_MERGED_BYTES = 96_000_000

_TEMPORARY_FILE_TTL_SECONDS = 3600


def compact_log(log: CommitLog) -> None:
    """Merge the small parts of `log`, and delete the files that interrupted writers and compactors left."""
    live_parts = log.list_live_parts()
    sizes_by_uri = {file.uri: file.size for file in storage.walk(log.uri, prune=lambda _: True)}
    sizes = {part: sizes_by_uri.get(log.get_part_uri(part), MAX_MERGED_BYTES) for part in live_parts}
    # A part that no longer exists was merged by another compactor.
    with suppress(FileNotFoundError):
        for merged_part, members in plan_merges(sizes).items():
            log.create_part(merged_part, _iter_row_groups(log, members), _merge_schemas(log, members))
    _remove_obsolete_files(log)


def plan_merges(sizes: Mapping[Part, int]) -> dict[Part, list[Part]]:
    """Return the longest complete, aligned ranges that fit in `MAX_MERGED_BYTES`, each with the parts that it replaces.

    `sizes` maps each live part to its size in bytes. A range with a missing part is not merged, which would hide it.
    """
    log_length = max((part.last + 1 for part in sizes), default=0)
    members_by_range: dict[Part, list[Part]] = defaultdict(list)
    length = FAN_IN
    while length <= log_length:
        for part in sorted(sizes):
            first = part.first - part.first % length
            if part.last < first + length:
                members_by_range[Part(first, first + length - 1)].append(part)
        length *= FAN_IN
    candidates = [
        merged_part
        for merged_part, members in members_by_range.items()
        if count_commits(members) == count_commits([merged_part])
        and sum(sizes[member] for member in members) <= MAX_MERGED_BYTES
    ]
    return {part: members_by_range[part] for part in drop_compacted_parts(candidates) if part not in sizes}


def _merge_schemas(log: CommitLog, parts: Sequence[Part]) -> pa.Schema:
    """Return the union of the columns of `parts`.

    No column is dropped, so a later release can add some. None is added, since DuckDB expects every column of the
    first file in the later ones.
    """
    columns: dict[str, pa.Field] = {}
    for part in parts:
        with log.open_part(part) as file:
            columns |= {column.name: column for column in file.schema_arrow}
    columns |= {column.name: column for column in log.schema if column.name in columns}
    return pa.schema(columns.values(), log.schema.metadata)


def _iter_row_groups(log: CommitLog, parts: Sequence[Part]) -> Iterator[pa.Table]:
    for part in parts:
        with log.open_part(part) as file:
            for index in range(file.num_row_groups):
                yield file.read_row_group(index, use_threads=False)


def _remove_obsolete_files(log: CommitLog) -> None:
    names = storage.list_names(log.uri)
    parts = parse_part_names(names)
    for part in set(parts) - set(drop_compacted_parts(parts)):
        storage.remove(log.get_part_uri(part))
    if storage.is_local(log.uri):
        for name in filter(storage.is_temporary_name, names):
            path = storage.join(log.uri, name)
            with suppress(FileNotFoundError):
                if time.time() - os.path.getmtime(path) > _TEMPORARY_FILE_TTL_SECONDS:
                    storage.remove(path)
