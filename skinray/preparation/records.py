"""The input of a reader (`ReadRequest`) and its output (`Source`, with one `Record` per labelled image)."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from skinray.datasets import Malignancy
from skinray.preparation.file_index import FileIndex
from skinray.preparation.table_parser import Row

# Reasons for dropping a row.
MISSING_FILE = "image file is missing"
NO_LABEL = "no label"
NOT_AN_IMAGE = "not an image"

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class ColumnOptions:
    """The column names that the user gave for a label table. None or empty selects the default."""

    image: str | None = None
    labels: Sequence[str] = ()
    """One column of class names, or several one-hot columns."""
    group: str | None = None
    split: str | None = None
    concepts: Sequence[str] = ()
    sheet: str | None = None


@dataclass(frozen=True)
class ReadRequest:
    table_uri: str | None
    """The source, if it is a file."""
    source_files: FileIndex
    """The source directory, or the directory that contains `table_uri`."""
    image_files: FileIndex
    """The `--images` directory, or else `source_files`."""
    columns: ColumnOptions

    def require_table(self, *patterns: str) -> str:
        """Return `table_uri`, or else the source file that matches one of `patterns`."""
        return self.table_uri or self.source_files.require_file(*patterns)


@dataclass(slots=True)
class Record:
    id: str
    uri: str
    label: str
    line: int | None = None
    group: str | None = None
    patient: str | None = None
    lesion: str | None = None
    split: str | None = None
    concepts: tuple[bool | None, ...] = ()
    """One value for each of `Source.concepts`."""
    masks: Mapping[str, str] | None = None
    """The URI of each mask, by column name."""
    other_values: tuple[str | None, ...] = ()
    """One value for each of `Source.other_columns`."""


@dataclass
class Source:
    concepts: Sequence[str] = ()
    other_columns: Sequence[str] = ()
    has_official_split: bool = False
    is_synthetic: bool = False
    records: list[Record] = field(default_factory=list)
    dropped: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The ids of dropped rows, by reason."""
    notes: list[str] = field(default_factory=list)
    stated_malignancy: dict[str, Malignancy] = field(default_factory=dict)
    """The malignancy of labels for which the table has a column that states it."""
    unpack_hint: str = ""
    """Names the archives that may hold the missing images."""

    def add_row(
        self,
        row: Row,
        image_id: str,
        uri: str | None,
        label: str | None,
        *,
        group: str | None = None,
        patient: str | None = None,
        lesion: str | None = None,
        split: str | None = None,
        concepts: Iterable[bool | None] = (),
        masks: Mapping[str, str] | None = None,
    ) -> None:
        """Append a record for `row`, or list it in `dropped` if it lacks `label` or `uri`."""
        if not label or uri is None:
            self.dropped[MISSING_FILE if label else NO_LABEL].append(image_id or f"row {row.line}")
            return
        other_values = tuple(row.cells.get(column) or None for column in self.other_columns)
        self.records.append(
            Record(image_id, uri, label, row.line, group, patient, lesion, split, tuple(concepts), masks, other_values)
        )


def exclude_columns(columns: Iterable[str], *excluded: str | None) -> list[str]:
    """Return the items of `columns` that are not in `excluded`."""
    return [column for column in columns if column not in excluded]
