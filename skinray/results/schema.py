"""The schemas of RESULTS. One row type serves Python callers, HTTP responses and Parquet files."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import pyarrow as pa

_EVIDENCE = pa.struct(
    [
        ("name", pa.string()),
        ("value", pa.float32()),
        ("contribution", pa.float32()),
        ("heatmap", pa.list_(pa.list_(pa.float32()))),
    ]
)
FORMAT_VERSION = 1
_TIMESTAMP = pa.timestamp("us", tz="UTC")
SCHEMA = pa.schema(
    [
        ("uri", pa.string()),
        ("version", pa.string()),
        ("sha256", pa.string()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("model_id", pa.string()),
        ("scored_at", _TIMESTAMP),
        ("status", pa.string()),
        ("error", pa.string()),
        ("diagnosis", pa.string()),
        ("confidence", pa.float32()),
        ("probabilities", pa.map_(pa.string(), pa.float32())),
        ("prediction_set", pa.list_(pa.string())),
        ("evidence", pa.list_(_EVIDENCE)),
        ("explanation", pa.string()),
    ],
    metadata={"skinray.results.format_version": str(FORMAT_VERSION)},
)
# An event makes a stored row current or, with a null `model_id` and `version`, marks a file as removed.
STATE_SCHEMA = pa.schema(
    [
        ("model_id", pa.string()),
        ("uri", pa.string()),
        ("version", pa.string()),
        ("change_token", pa.string()),
        ("changed_at", _TIMESTAMP),
    ]
)


class FileState(NamedTuple):
    """The `version` of the row that describes the file at `uri` for as long as the file has `change_token`."""

    uri: str
    version: str
    change_token: str | None = None


class ImageSource(NamedTuple):
    """The file or upload from which a frame was decoded."""

    uri: str
    version: str
    sha256: str | None


@dataclass
class Evidence:
    """One concept or prototype. The heatmap's rows and columns cover the whole upright frame."""

    name: str
    value: float
    contribution: float
    heatmap: list[list[float]] | None = None


@dataclass(kw_only=True)
class Result:
    """The outcome for one version of one image under one model."""

    uri: str
    version: str
    sha256: str | None = None
    width: int | None = None
    height: int | None = None
    model_id: str
    scored_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    status: Literal["ok", "abstained", "error"]
    error: str | None = None
    diagnosis: str | None = None
    confidence: float | None = None
    probabilities: dict[str, float] | None = None
    prediction_set: list[str] | None = None
    evidence: list[Evidence] | None = None
    explanation: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields by column name. Unlike `dataclasses.asdict`, this does not copy the heatmaps."""
        return {**vars(self), "evidence": self.evidence and [vars(item) for item in self.evidence]}


def make_error_result(source: ImageSource, model_id: str, error: Exception) -> Result:
    """Return the `error` row for `source`, with the message of `error`."""
    return Result(**source._asdict(), model_id=model_id, status="error", error=str(error))


def to_table(results: Iterable[Result]) -> pa.Table:
    """Return `results` as a table with `SCHEMA`."""
    return pa.Table.from_pylist([result.to_dict() for result in results], schema=SCHEMA)


def from_table(table: pa.Table) -> list[Result]:
    """Return the rows of `table`, which has all columns of `SCHEMA`, as results."""
    return [
        Result(**{**row, "evidence": row["evidence"] and [Evidence(**item) for item in row["evidence"]]})
        for row in table.to_pylist(maps_as_pydicts="strict")
    ]


def conform_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return `table` with exactly `schema`. A column that `table` lacks is filled with nulls."""
    names = set(table.column_names)
    columns = [table[column.name] if column.name in names else pa.nulls(len(table), column.type) for column in schema]
    return pa.Table.from_arrays(columns, schema=schema)
