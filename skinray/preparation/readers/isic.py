"""Reads the ISIC challenges of 2016 to 2024, MILK10k, and what `isic image download` writes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from skinray import storage
from skinray.datasets import Malignancy, get_column_key, normalize_text, parse_public_id
from skinray.errors import InputError
from skinray.preparation.file_index import FileIndex, get_stem
from skinray.preparation.readers.one_hot import detect_one_hot_columns, parse_one_hot_label
from skinray.preparation.records import SPLIT_ALIASES, ReadRequest, Source, exclude_columns
from skinray.preparation.table_parser import (
    HeaderSpec,
    MissingColumnsError,
    Row,
    Table,
    build_missing_columns_error,
    read_table,
)

# In order of preference. The second and third are Kaggle's names for the tables of 2024 and 2020.
_LABEL_TABLE_PATTERNS = ("*groundtruth*.csv", "train-metadata.csv", "train.csv", "metadata.csv", "*metadata*.csv")
_METADATA_PATTERNS = (
    "isic*_metadata*.csv",
    "isic*lesiongroupings*.csv",
    "milk10k*_metadata*.csv",
    "*_supplement.csv",
    "metadata.csv",
)
_IMAGE_COLUMNS = ("image", "isic_id", "image_id", "image_name")
_LESION_COLUMN = "lesion_id"
# A row's label is the first of these that it has. Levels 4 and 5 are subtypes, which most rows lack.
_DIAGNOSIS_COLUMNS = ("diagnosis_3", "diagnosis", "diagnosis_2", "diagnosis_1", "benign_malignant")
_MALIGNANCY_COLUMNS = ("diagnosis_1", "benign_malignant")
_ISIC_2017_CLASSES = {"melanoma": "melanoma", "seborrheic_keratosis": "seborrheic keratosis", "nevus": "nevus"}


@dataclass(frozen=True)
class _Metadata:
    """The cells of the tables that accompany the labels, merged by image id."""

    columns: list[str]
    cells: dict[str, dict[str, str]]


@dataclass(frozen=True)
class _LabelScheme:
    name: str
    """Equal for tables whose labels can be combined."""
    consumed_columns: list[str]
    """The columns that are not copied into the dataset."""
    parse_label: Callable[[Row], str | None]


@dataclass(frozen=True)
class _LabelTable:
    columns: list[str]
    rows: list[Row]
    image_column: str | None
    """None if each row is a lesion, as in MILK10k."""
    scheme: _LabelScheme
    split: str


def read_isic(request: ReadRequest) -> Source:
    """Join each label table of the source with the metadata tables. The tables' file names give the split."""
    uris = [request.table_uri] if request.table_uri else _find_label_tables(request.source_files)
    tables = [_read_label_table(uri, request) for uri in uris]
    if len({table.scheme.name for table in tables}) > 1:
        names = ", ".join(map(storage.get_name, uris))
        raise InputError(f"these tables have different classes, so give one year's directory as the source: {names}")
    metadata = _read_metadata(request.source_files, uris)
    columns = list(dict.fromkeys([*metadata.columns, *(column for table in tables for column in table.columns)]))
    source = Source(other_columns=columns, has_official_split=any(table.split != "train" for table in tables))

    stated_malignancies = defaultdict(set)
    for table in tables:
        for image_id, row in _join_metadata(table, metadata):
            label = table.scheme.parse_label(row)
            stated_malignancies[label].add(_get_first_value(row, _MALIGNANCY_COLUMNS))
            source.add_row(
                row,
                image_id,
                _find_image(request.image_files, image_id),
                label,
                patient=row.get("patient_id"),
                lesion=row.get(_LESION_COLUMN),
                split=table.split if source.has_official_split else None,
            )
    for label, values in stated_malignancies.items():
        if label and values in ({"benign"}, {"malignant"}):
            source.stated_malignancy[label] = Malignancy(str(values.pop()))
    if any(table.split == "train" for table in tables) and not {"patient_id", _LESION_COLUMN} & set(columns):
        source.notes.append(
            "No table gives patient or lesion ids, so two photographs of one lesion may be in different splits. If "
            "the challenge has a *_Metadata.csv or *_LesionGroupings.csv, download it into the same directory."
        )
    return source


def _find_label_tables(files: FileIndex) -> list[str]:
    for pattern in _LABEL_TABLE_PATTERNS:
        if uris := files.find_files(pattern):
            # ISIC 2020 publishes its table twice, and only NAME_v2.csv has lesion ids.
            names = {storage.get_name(uri).lower() for uri in uris}
            return [uri for uri in uris if storage.get_name(uri).lower().replace(".csv", "_v2.csv") not in names]
    raise files.build_not_found_error("*GroundTruth.csv or metadata.csv")


def _read_label_table(uri: str, request: ReadRequest) -> _LabelTable:
    try:
        table = read_table(uri, HeaderSpec(request.columns.labels, any_of=[*_IMAGE_COLUMNS, _LESION_COLUMN]))
        rows = list(table.rows)
    except MissingColumnsError as error:
        # The tables of 2016 have no header.
        try:
            table = read_table(uri, HeaderSpec(["image", "label"], is_implicit=True))
            rows = list(table.rows)
        except InputError:
            raise error from None
        if request.columns.labels or not parse_public_id(get_stem(rows[0]["image"])):
            raise
    image_column = table.find_column(*_IMAGE_COLUMNS)
    scheme = _detect_label_scheme(table, rows, list(request.columns.labels))
    words = re.findall("[a-z]+", storage.get_name(uri).lower())
    split = next((SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES), "train")
    columns = exclude_columns(table.columns, image_column, *scheme.consumed_columns)
    return _LabelTable(list(map(get_column_key, columns)), rows, image_column, scheme, split)


def _detect_label_scheme(table: Table, rows: list[Row], label_columns: list[str]) -> _LabelScheme:
    """Return how `table` encodes its labels. `label_columns` holds the values of `--label-column`."""
    if len(label_columns) == 1:
        return _LabelScheme("names", label_columns, lambda row: _get_first_value(row, tuple(label_columns)))
    if label_columns:
        return _build_one_hot_scheme(label_columns)
    if not {"mel", "nv"} <= set(table.columns):
        # 2020 also has a diagnosis column, but it is "unknown" for most images.
        if column := table.find_column("target"):
            return _build_binary_scheme(column)
        if table.find_column(*_DIAGNOSIS_COLUMNS):
            return _LabelScheme("names", [], lambda row: _get_first_value(row, _DIAGNOSIS_COLUMNS))
    candidates = exclude_columns(table.columns, *map(table.find_column, (*_IMAGE_COLUMNS, _LESION_COLUMN)))
    if columns := detect_one_hot_columns(rows, candidates):
        return _build_one_hot_scheme(columns)
    if column := table.find_column("malignant", "label"):
        return _build_binary_scheme(column)
    error = build_missing_columns_error(table.uri, ["MEL", "diagnosis_1", "malignant", "target"], table.columns)
    raise InputError(f"{error}. Name the column that holds the labels with --label-column")


def _build_binary_scheme(column: str) -> _LabelScheme:
    def parse_label(row: Row) -> str | None:
        label = _get_first_value(row, (column,))
        if label in (None, "benign", "malignant"):
            return label
        return "malignant" if row.parse_boolean(column) else "benign"

    return _LabelScheme("binary", [column], parse_label)


def _build_one_hot_scheme(columns: list[str]) -> _LabelScheme:
    def parse_label(row: Row) -> str | None:
        label = parse_one_hot_label(row, columns)
        return label and _ISIC_2017_CLASSES.get(get_column_key(label), label.upper())

    return _LabelScheme(",".join(sorted(columns)), columns, parse_label)


def _get_first_value(row: Row, columns: tuple[str, ...]) -> str | None:
    return next((normalize_text(value) for column in columns if (value := row.get(column))), None)


def _read_metadata(files: FileIndex, label_uris: list[str]) -> _Metadata:
    metadata = _Metadata([], {})
    for uri in dict.fromkeys(uri for pattern in _METADATA_PATTERNS for uri in files.find_files(pattern)):
        if uri in label_uris:
            continue
        try:
            table = read_table(uri, HeaderSpec(any_of=_IMAGE_COLUMNS))
        except MissingColumnsError:
            if storage.get_name(uri).lower().startswith(("isic", "milk10k")):
                raise
            continue  # a file of the user's that has a generic name
        image_column = table.find_column(*_IMAGE_COLUMNS) or ""
        keys = {column: get_column_key(column) for column in exclude_columns(table.columns, image_column)}
        metadata.columns.extend(keys.values())
        for row in table.rows:
            cells = metadata.cells.setdefault(get_stem(row[image_column]).upper(), {})
            cells.update((key, row[column]) for column, key in keys.items() if row[column])
    return metadata


def _join_metadata(table: _LabelTable, metadata: _Metadata) -> Iterator[tuple[str, Row]]:
    """Yield each image's id and its row of `table`, extended with its metadata and with normalized column names."""
    images_by_lesion = defaultdict(list)
    if table.image_column is None:
        for image_id, cells in metadata.cells.items():
            images_by_lesion[cells.get(_LESION_COLUMN)].append(image_id)
    for row in table.rows:
        own_cells = {get_column_key(column): cell for column, cell in row.cells.items() if cell}
        if table.image_column:
            image_ids = [row[table.image_column]]
        elif not (image_ids := images_by_lesion.get(own_cells.get(_LESION_COLUMN, ""), [])):
            raise row.build_error(
                f"no table lists the images of the lesion {own_cells.get(_LESION_COLUMN)}: "
                "download MILK10k_Training_Metadata.csv into the same directory"
            )
        for image_id in image_ids:
            cells = row.cells | metadata.cells.get(get_stem(image_id).upper(), {}) | own_cells
            yield image_id, Row(row.table_uri, row.line, cells)


def _find_image(files: FileIndex, image_id: str) -> str | None:
    return files.find_image(image_id) or files.find_image(image_id.removesuffix("_downsampled"))
