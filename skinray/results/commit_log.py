"""A log of Parquet files that any number of writers extend without a lock.

Commit n is the file `part-n-n`, created only if that name is free, so only one writer can make it. Compaction merges
an aligned range of commits into `part-first-last`. Aligned ranges are nested or disjoint, so the names alone determine
the live parts: those that no other part covers.
"""

import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, Self, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from skinray import storage
from skinray.errors import InputError
from skinray.results.checksums import ChecksumError, VerifiedFile, add_checksums
from skinray.results.schema import SCHEMA, STATE_SCHEMA, conform_table

T = TypeVar("T")

# Aligned ranges have a length that is a power of this.
FAN_IN = 8

_PART_NAME = re.compile(r"part-(\d{12})-(\d{12})\.parquet")
_ROW_GROUP_BYTES = 32_000_000
_INDEX_BATCH_ROWS = 65_536
_S3_READER_THREADS = 8


class Part(NamedTuple):
    """A file that holds the commits from `first` to `last`, inclusive."""

    first: int
    last: int

    @property
    def name(self) -> str:
        return f"part-{self.first:012d}-{self.last:012d}.parquet"


class CommitLog:
    """The log in the directory `uri`. Its head file records a lower bound on its length, to detect lost last parts."""

    def __init__(self, uri: str, schema: pa.Schema = SCHEMA, head_uri: str | None = None) -> None:
        self.uri = uri
        self.schema = schema
        self._head_uri = head_uri or storage.join(uri, "_head.json")

    @classmethod
    def open_state_log(cls, results_uri: str) -> Self:
        """Return the log of state events of the RESULTS at `results_uri`."""
        return cls(storage.join(results_uri, "_state"), STATE_SCHEMA, storage.join(results_uri, "_state_head.json"))

    def get_part_uri(self, part: Part) -> str:
        return storage.join(self.uri, part.name)

    def list_live_parts(self, min_length: int = 0) -> list[Part]:
        """Return the parts that hold each commit once, oldest first. `min_length` commits are known to exist."""
        previous_missing_count = 0
        while True:
            live_parts = drop_compacted_parts(parse_part_names(storage.list_names(self.uri)))
            missing_count = max(get_log_length(live_parts), min_length) - count_commits(live_parts)
            # A listing that races with compaction can miss both the old parts and the new one. A lost part stays lost.
            if missing_count in (0, previous_missing_count):
                return live_parts
            previous_missing_count = missing_count

    def read_head(self) -> int:
        """Return the recorded number of commits, or 0 if none is recorded."""
        try:
            head = storage.read_json(self._head_uri)
        except FileNotFoundError:
            return 0
        commit_count = head.get("commit_count") if isinstance(head, dict) else None
        if not isinstance(commit_count, int):
            raise InputError(f"{self._head_uri} is damaged: delete it, and the next run writes it again")
        return commit_count

    def write_head(self, commit_count: int) -> None:
        """Record that the log has at least `commit_count` commits."""
        if commit_count > self.read_head():
            storage.write_json(self._head_uri, {"commit_count": commit_count})

    def find_missing_parts(self) -> list[Part]:
        """Return the fewest aligned parts that cover the commits which were made but are in no file."""
        commit_count = self.read_head()
        missing_parts = []
        start = 0
        for part in [*self.list_live_parts(commit_count), Part(commit_count, commit_count)]:
            while start < part.first:
                length = 1
                while start % (length * FAN_IN) == 0 and start + length * FAN_IN <= part.first:
                    length *= FAN_IN
                missing_parts.append(Part(start, start + length - 1))
                start += length
            start = part.last + 1
        return missing_parts

    def create_part(self, part: Part, tables: Iterable[pa.Table], schema: pa.Schema | None = None) -> bool:
        """Durably write `tables` as `part`, unless it exists. Return whether this call created it."""
        return storage.create_file(self.get_part_uri(part), _encode_parquet(tables, schema or self.schema))

    @contextmanager
    def open_part(self, part: Part) -> Iterator[pq.ParquetFile]:
        """Open `part` with checksum verification. Damage found in the block raises InputError."""
        uri = self.get_part_uri(part)
        with storage.open_file(uri) as stream:
            verified_file = None
            try:
                verified_file = VerifiedFile(stream)
                metadata = pq.read_metadata(pa.BufferReader(verified_file.footer))
                # Pre-buffering would fetch the heatmaps, which are most of a file, along with the keys.
                yield pq.ParquetFile(
                    verified_file, metadata=metadata, pre_buffer=False, page_checksum_verification=True
                )
            except (ChecksumError, UnicodeDecodeError, pa.ArrowException, OSError) as error:
                is_io_error = verified_file.has_io_error if verified_file else not isinstance(error, ChecksumError)
                if is_io_error or isinstance(error, MemoryError):
                    raise
                raise InputError(
                    f"{uri} is damaged: restore it from a backup, "
                    "or delete it and run `skinray score` to score its images again"
                ) from error

    def iter_columns(self, parts: Sequence[Part], columns: Sequence[str]) -> Iterator[tuple[Part, pa.Table]]:
        """Yield the small `columns` of `parts` in log order, in batches, each with its part."""

        def read_part(part: Part) -> pa.Table:
            with self.open_part(part) as file:
                return self.select_columns(file.read(columns, use_threads=False), columns)

        group_size = 1 if storage.is_local(self.uri) else _S3_READER_THREADS
        with ThreadPoolExecutor(group_size) as pool:
            for start in range(0, len(parts), group_size):
                group = parts[start : start + group_size]
                tables = pool.map(read_part, group) if len(group) > 1 else map(read_part, group)
                for part, table in zip(group, tables, strict=True):
                    for offset in range(0, len(table), _INDEX_BATCH_ROWS):
                        yield part, table.slice(offset, _INDEX_BATCH_ROWS)

    def select_columns(self, table: pa.Table, columns: Sequence[str]) -> pa.Table:
        """Return `columns` of `table`, with the types of this log's schema."""
        return conform_table(table, pa.schema([self.schema.field(name) for name in columns]))

    def retry_on_compaction(self, read_parts: Callable[[list[Part]], T]) -> T:
        """Return `read_parts(live_parts)`, calling it again if compaction deletes one of the parts meanwhile."""
        live_parts = self.list_live_parts()
        while True:
            try:
                return read_parts(live_parts)
            except FileNotFoundError:
                previous_parts = live_parts
                live_parts = self.list_live_parts()
                if live_parts == previous_parts:
                    raise


def parse_part_names(names: Iterable[str]) -> list[Part]:
    """Return the parts among the file names `names`."""
    return [part for part in map(_parse_part_name, names) if part]


def drop_compacted_parts(parts: Iterable[Part]) -> list[Part]:
    """Return those of `parts` that no other covers, oldest first."""
    live_parts: list[Part] = []
    for part in sorted(parts):
        if live_parts and part.first == live_parts[-1].first:
            live_parts[-1] = part
        elif not live_parts or part.last > live_parts[-1].last:
            live_parts.append(part)
    return live_parts


def count_commits(parts: Iterable[Part]) -> int:
    """Return the number of commits in the disjoint `parts`."""
    return sum(last - first + 1 for first, last in parts)


def get_log_length(live_parts: Sequence[Part]) -> int:
    """Return the number that follows the last commit in `live_parts`."""
    return live_parts[-1].last + 1 if live_parts else 0


@functools.lru_cache(maxsize=16_384)
def _parse_part_name(name: str) -> Part | None:
    match = _PART_NAME.fullmatch(name)
    return Part(int(match[1]), int(match[2])) if match else None


def _encode_parquet(tables: Iterable[pa.Table], schema: pa.Schema) -> bytes:
    """Return `tables` as one Parquet file, in row groups of about `_ROW_GROUP_BYTES` however small the tables are."""
    buffer = io.BytesIO()
    with pq.ParquetWriter(buffer, schema, compression="zstd", write_page_checksum=True) as writer:
        row_group: list[pa.Table] = []
        row_group_bytes = 0
        for table in tables:
            if row_group_bytes >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(row_group))
                row_group = []
                row_group_bytes = 0
            row_group.append(conform_table(table, schema))
            row_group_bytes += table.nbytes
        writer.write_table(pa.concat_tables(row_group) if row_group else schema.empty_table())
    return add_checksums(buffer.getvalue())
