"""Reads the user's own label table: CSV, an Excel workbook or Parquet."""

from collections.abc import Sequence

from skinray.datasets import CONCEPT_PREFIX, LESION_COLUMNS, PATIENT_COLUMNS, normalize_text
from skinray.errors import InputError
from skinray.preparation.file_index import get_stem
from skinray.preparation.path_resolver import UnresolvedReferenceError, resolve_references
from skinray.preparation.readers.one_hot import detect_one_hot_columns, parse_one_hot_label
from skinray.preparation.records import (
    MISSING_FILE,
    SPLIT_ALIASES,
    ColumnOptions,
    ReadRequest,
    Source,
    exclude_columns,
)
from skinray.preparation.table_parser import MissingColumnsError, Row, Table, read_table

_COLUMN_HINT = "Name other columns with --image-column and --label-column"


def read_spreadsheet(request: ReadRequest) -> Source:
    if request.table_uri is None:
        raise InputError(
            f"{request.source_files.root} is a directory, but for --format csv the source is the table itself"
        )
    options = request.columns
    image_column = options.image or "image"
    try:
        table, label_columns = _read_label_table(request.table_uri, image_column, options)
    except MissingColumnsError as error:
        raise InputError(f"{error}. {_COLUMN_HINT}") from None

    group_column = options.group or table.find_column("group")
    split_column = options.split or table.find_column("split")
    # --group-column alone defines the groups. By default, every column that relates images contributes.
    patient_column = None if options.group else table.find_column(*PATIENT_COLUMNS)
    lesion_column = None if options.group else table.find_column(*LESION_COLUMNS)
    concept_columns = _find_concept_columns(table, options.concepts)
    consumed_columns = [image_column, *label_columns, "group", split_column, *concept_columns.values()]
    source = Source(list(concept_columns), exclude_columns(table.columns, *consumed_columns))
    if len(label_columns) > 1:
        source.notes.append(f"The classes are the one-hot columns {', '.join(label_columns)}.")
    if not (group_column or patient_column or lesion_column):
        source.notes.append(
            "The table has no group, patient_id or lesion_id column, so two photographs of one lesion or patient "
            "may be in different splits. If another column identifies them, name it with --group-column."
        )

    for row in table.rows:
        label = _parse_label(row, label_columns)
        if not label or not row[image_column]:
            source.add_row(row, get_stem(row[image_column]), None, label)
            continue
        source.add_row(
            row,
            row[image_column],
            row[image_column],  # resolved below, which takes the whole column
            label,
            group=row.get(group_column),
            patient=row.get(patient_column),
            lesion=row.get(lesion_column),
            split=_parse_split(row, split_column) if split_column else None,
            concepts=map(row.parse_boolean, concept_columns.values()),
        )
    _resolve_image_uris(source, request)
    return source


def _read_label_table(uri: str, image_column: str, options: ColumnOptions) -> tuple[Table, Sequence[str]]:
    """Return the table and its label columns: those of `--label-column`, else `label`, else one-hot columns."""
    required = [image_column, *filter(None, (options.group, options.split)), *options.concepts]
    label_columns = options.labels or ["label"]
    try:
        return read_table(uri, [image_column, *label_columns, *required[1:]], options.sheet), label_columns
    except MissingColumnsError as error:
        if options.labels:
            raise
        try:
            table = read_table(uri, required, options.sheet)
            rows = list(table.rows)
        except InputError:
            raise error from None
        known_columns = map(table.find_column, ("group", "split", *PATIENT_COLUMNS, *LESION_COLUMNS))
        concept_columns = _find_concept_columns(table, options.concepts).values()
        candidates = exclude_columns(table.columns, *required, *known_columns, *concept_columns)
        if one_hot_columns := detect_one_hot_columns(rows, candidates):
            return Table(uri, table.columns, iter(rows)), one_hot_columns
        raise


def _parse_label(row: Row, columns: Sequence[str]) -> str | None:
    if len(columns) > 1:
        return parse_one_hot_label(row, columns)
    label = normalize_text(row[columns[0]])
    # "unknown" and "unk" can be classes, although they mark a blank in other columns.
    return label if row.get(columns[0]) or label.startswith("unk") else None


def _parse_split(row: Row, column: str) -> str | None:
    return row.parse_choice(column, SPLIT_ALIASES, "train, val, test") if row[column] else None


def _resolve_image_uris(source: Source, request: ReadRequest) -> None:
    """Replace each record's image cell with the file's URI and id, and drop the records whose file is missing."""
    try:
        uris, relocated_uris = resolve_references((record.uri for record in source.records), request.image_files)
    except UnresolvedReferenceError as error:
        line = next(record.line for record in source.records if record.uri == error.reference)
        raise InputError(f"{request.table_uri}, row {line}: {error}") from None
    if relocated_uris:
        reference, uri = next(iter(relocated_uris.items()))
        source.notes.append(f"Paths matched by their end: {len(relocated_uris):,}, such as {reference} = {uri}.")
        uris |= relocated_uris
    if missing := [record.id for record in source.records if record.uri not in uris]:
        source.dropped[MISSING_FILE][:0] = missing
    source.records = [record for record in source.records if record.uri in uris]
    for record in source.records:
        record.uri = uris[record.uri]
        record.id = get_stem(record.uri)


def _find_concept_columns(table: Table, named_columns: Sequence[str]) -> dict[str, str]:
    """Return each concept's column, sorted by concept so that the order of the columns does not matter."""
    columns: dict[str, str] = {}
    for column in table.columns:
        prefix, colon, remainder = normalize_text(column).partition(":")
        has_prefix = prefix.strip() + colon == CONCEPT_PREFIX
        if has_prefix or column in named_columns:
            concept = remainder.strip() if has_prefix else normalize_text(column)
            if not concept or columns.setdefault(concept, column) != column:
                raise InputError(f"{table.uri}: the column {column!r} needs a concept name of its own")
    return dict(sorted(columns.items()))
