"""Reads a DATASET: Parquet shards, and a summary file whose presence marks them as complete."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ValidationError, model_validator

from skinray import storage
from skinray.datasets.class_names import ClassMalignancy, resolve_malignancy
from skinray.errors import InputError

FORMAT_VERSION = 1
SPLITS = ("train", "val", "test")
SUMMARY_FILE = "_dataset.json"
REPORT_FILE = "_report.json"
CONCEPT_PREFIX = "concept:"
CONCEPT_MASK_PREFIX = "mask:"

_READ_THREAD_COUNT = 8


def get_concept_column(concept: str) -> str:
    """Return the name of the column that holds the labels of `concept`."""
    return CONCEPT_PREFIX + concept


def get_concept_mask_column(concept: str) -> str:
    """Return the name of the column that holds a synthetic lesion's PNG mask of `concept`, or null if it is absent."""
    return CONCEPT_MASK_PREFIX + concept


class ShardInfo(BaseModel):
    name: str
    split: str
    rows: int


class DatasetSummary(BaseModel):
    """The content of `SUMMARY_FILE`."""

    format_version: int = FORMAT_VERSION
    id: str
    """A hash of the images, labels, concepts, splits and shard layout."""
    source: str
    seed: int
    max_side: int
    synthetic: bool
    classes: list[str]
    titles: dict[str, str]
    malignant: list[str]
    benign: list[str] = []
    """A class in neither `malignant` nor `benign` has unknown malignancy."""
    concepts: list[str]
    other_columns: list[str]
    """The source's own columns. They serve subgroup reports and never reach a model."""
    counts: dict[str, dict[str, int]]
    """Image counts by split and class."""
    drops: dict[str, int]
    """Dropped row counts by reason."""
    notes: list[str]
    shards: list[ShardInfo]

    @property
    def malignancy(self) -> ClassMalignancy:
        return resolve_malignancy(self.classes, self.malignant, self.benign)

    @model_validator(mode="after")
    def _complete_malignancy(self) -> Self:
        """Add the classes that the stored lists omit but whose names state their malignancy."""
        malignancy = self.malignancy
        self.malignant = malignancy.malignant
        self.benign = malignancy.benign
        return self


class DataQualityReport(BaseModel):
    """The content of `REPORT_FILE`: the image ids behind the summary's `drops` and `notes`."""

    dropped: dict[str, list[str]]
    duplicates: list[list[str]]
    conflicts: list[dict[str, str]]
    """For each set of duplicates with different labels, a map of id to label."""
    leaks: list[dict[str, str]]
    """For each group that an official split divides, a map of id to split."""


@dataclass(frozen=True)
class Dataset:
    """A prepared dataset. A `split` of None selects all splits, and row indices count from the start of a split."""

    uri: str
    summary: DatasetSummary

    @classmethod
    def open(cls, uri: storage.Uri) -> Self:
        """Read the summary at `uri` and check that its shards exist. Raises InputError otherwise."""
        uri = storage.normalize_uri(uri)
        try:
            fields = storage.read_json(storage.join(uri, SUMMARY_FILE))
        except FileNotFoundError:
            problem = "is not a finished dataset" if storage.exists(uri) else "does not exist"
            raise InputError(f"{uri} {problem}: make one with `skinray prepare`") from None
        storage.check_format_version(uri, fields, "dataset", FORMAT_VERSION)
        try:
            summary = DatasetSummary.model_validate(fields)
        except ValidationError:
            raise InputError(f"the summary of {uri} is damaged: run `skinray prepare` again") from None
        if missing := {shard.name for shard in summary.shards} - set(storage.list_names(uri)):
            raise InputError(
                f"{uri} lacks {len(missing)} of its shards, such as {min(missing)}: copy or prepare it again"
            )
        return cls(uri, summary)

    def get_shard_uris(self, split: str | None = None) -> list[str]:
        """Return the URIs of the shards of `split`, in row order."""
        return [storage.join(self.uri, shard.name) for shard in self._select_shards(split)]

    def get_shard_sizes(self, split: str | None = None) -> list[int]:
        """Return the row count of each shard of `split`."""
        return [shard.rows for shard in self._select_shards(split)]

    def count_rows(self, split: str | None = None) -> int:
        return sum(self.get_shard_sizes(split))

    def read_ids(self, split: str, indices: Sequence[int]) -> list[str]:
        """Return the image ids at `indices`, in the order given."""
        ids: list[str] = self.read_table(split, ["id"])["id"].take(indices).to_pylist()
        return ids

    def read_table(self, split: str | None = None, columns: Sequence[str] | None = None) -> pa.Table:
        """Return `columns` (by default all) of the rows of `split`."""
        shard_uris = self.get_shard_uris(split)
        if not shard_uris:
            return read_shard(self.get_shard_uris()[0], columns).slice(0, 0)
        with ThreadPoolExecutor(_READ_THREAD_COUNT) as pool:
            return pa.concat_tables(pool.map(lambda uri: read_shard(uri, columns), shard_uris))

    def iter_column_values(self, split: str | None, indices: Iterable[int], column: str) -> Iterator[list[Any]]:
        """Yield the values of `column` at the distinct `indices`, in row order, as one list per shard."""
        requested = np.unique(list(indices))
        start = 0
        for uri, row_count in zip(self.get_shard_uris(split), self.get_shard_sizes(split), strict=True):
            offsets = requested[(start <= requested) & (requested < start + row_count)] - start
            if len(offsets):
                yield read_shard(uri, [column])[column].take(offsets).to_pylist()
            start += row_count

    def iter_images(self, split: str | None, indices: Iterable[int]) -> Iterator[list[bytes]]:
        """Yield the encoded images at the distinct `indices`, in row order, as one list per shard."""
        return self.iter_column_values(split, indices, "image")

    def read_quality_report(self) -> DataQualityReport:
        return DataQualityReport.model_validate(storage.read_json(storage.join(self.uri, REPORT_FILE)))

    def _select_shards(self, split: str | None) -> list[ShardInfo]:
        if split is not None and split not in SPLITS:
            raise InputError(f"there is no split named {split!r}: choose from {', '.join(SPLITS)}")
        return [shard for shard in self.summary.shards if split in (None, shard.split)]


def get_evenly_spaced_indices(row_count: int, max_count: int) -> list[int]:
    """Return at most `max_count` distinct, ascending indices in [0, `row_count`)."""
    indices: list[int] = np.linspace(0, row_count - 1, max_count if row_count else 0).astype(int).tolist()
    return sorted(set(indices))


def serialize_parquet(table: pa.Table, **options: Any) -> bytes:
    """Return `table` as the bytes of a Parquet file. `options` go to `pyarrow.parquet.write_table`."""
    stream = pa.BufferOutputStream()
    pq.write_table(table, stream, **options)
    return bytes(stream.getvalue())


def read_shard_images(uri: str) -> list[bytes]:
    """Return the encoded images of the shard at `uri`."""
    images: list[bytes] = read_shard(uri, ["image"])["image"].to_pylist()
    return images


def read_shard(uri: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Return `columns` (by default all) of the shard at `uri`, verifying its page checksums."""
    filesystem, path = storage.get_arrow_filesystem(uri)
    try:
        with pq.ParquetFile(path, filesystem=filesystem, page_checksum_verification=True) as file:
            if columns is None:
                return file.read(use_threads=False)
            return file.read(list(columns), use_threads=False).select(list(columns))
    except (pa.ArrowInvalid, OSError) as error:
        # pyarrow reports a failed checksum as an OSError with no errno. On S3, a network failure looks the same.
        if isinstance(error, OSError) and (error.errno or not storage.is_local(uri)):
            raise
        raise InputError(f"the shard {uri} is damaged: copy or prepare the dataset again") from error
