"""Parses label tables: CSV with any common delimiter, Excel workbooks and Parquet."""

import csv
import functools
import io
import itertools
import math
import re
import sys
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from skinray import storage
from skinray.datasets import get_column_key, is_blank, normalize_text
from skinray.errors import InputError

MAX_TABLE_BYTES = 500_000_000

_MAX_HEADER_ROW = 50
_DELIMITERS = ",;\t|"
_TRUE = re.compile(r"1([.,]0+)?(e\+?0+)?|yes|y|true|present")
_FALSE = re.compile(r"0([.,]0+)?(e\+?0+)?|no|n|false|absent")

# Each line's number and cells.
Lines = Iterable[tuple[int, Sequence[Any]]]
Value = TypeVar("Value")


class MissingColumnsError(InputError):
    """No row of the file is a header with the required columns."""


class _CsvSyntaxError(InputError):
    pass


@functools.lru_cache(maxsize=4096)
def to_boolean(cell: str) -> bool | None:
    """Return the truth value that `cell` spells, such as "1.0" or "No", or None if it spells none."""
    text = normalize_text(cell)
    if _TRUE.fullmatch(text):
        return True
    return False if _FALSE.fullmatch(text) else None


@dataclass(frozen=True)
class Row:
    table_uri: str
    line: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    def get(self, column: str | None) -> str | None:
        """Return the cell in `column`, or None if it is blank or there is no such column."""
        cell = self.cells.get(column or "", "")
        return None if is_blank(cell) else cell

    def build_error(self, problem: str) -> InputError:
        return InputError(f"{self.table_uri}, row {self.line}: {problem}")

    def parse_choice(self, column: str, choices: Mapping[str, Value], description: str = "") -> Value:
        """Return the value that `choices` gives the cell in `column`. An error lists the keys, or `description`."""
        key = normalize_text(self[column])
        if key not in choices:
            raise self._build_choice_error(column, description or ", ".join(choices))
        return choices[key]

    def parse_boolean(self, column: str) -> bool | None:
        """Return the truth value of the cell in `column`, or None if it is blank."""
        if is_blank(self[column]):
            return None
        value = to_boolean(self[column])
        if value is None:
            raise self._build_choice_error(column, "0, 1, yes, no, true, false or blank")
        return value

    def _build_choice_error(self, column: str, expected: str) -> InputError:
        return self.build_error(f"the column {column!r} holds {self[column]!r}, but must be one of: {expected}")


@dataclass(frozen=True)
class Table:
    """`rows` can be iterated once. Required columns have the names requested, and the others normalized names."""

    uri: str
    columns: list[str]
    rows: Iterator[Row]

    def find_column(self, *names: str) -> str | None:
        """Return the table's spelling of the first of `names` that it has."""
        columns_by_key = {get_column_key(column): column for column in self.columns}
        return next(filter(None, (columns_by_key.get(get_column_key(name)) for name in names)), None)


@dataclass(frozen=True)
class HeaderSpec:
    """How to recognise the header row, above which there may be titles."""

    required: Sequence[str] = ()
    any_of: Sequence[str] = ()
    """If not empty, the header must also have one of these columns."""
    is_implicit: bool = False
    """Whether the file has no header, so that `required` names its columns."""

    def find_missing(self, cells: Sequence[str]) -> list[str]:
        """Return the columns that `cells` lack."""
        keys = set(map(get_column_key, cells))
        missing = [name for name in self.required if get_column_key(name) not in keys]
        return missing + (list(self.any_of) if keys.isdisjoint(map(get_column_key, self.any_of)) else [])


def read_table(uri: str, header: HeaderSpec | Sequence[str], sheet: str | None = None) -> Table:
    """Read the table at `uri`, in the format that its content indicates. `header` may be just the required columns."""
    spec = header if isinstance(header, HeaderSpec) else HeaderSpec(header)
    info = storage.get_file_info(uri)
    if info is None:
        raise InputError(f"there is no table at {uri}")
    if info.size > MAX_TABLE_BYTES:
        raise InputError(f"{uri} is larger than the limit for a table, {MAX_TABLE_BYTES // 10**6} MB")
    data = storage.read_bytes(uri)
    if data.startswith(b"PAR1"):
        return parse_table(uri, [_iter_parquet_lines(uri, data)], spec)
    if data.startswith(b"PK\x03\x04"):
        return _parse_workbook(uri, data, spec, sheet)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{uri} is an old (.xls) or password-protected workbook: save it as plain .xlsx or CSV")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{uri} is not in the UTF-8 encoding (see line {line}): save it as 'CSV UTF-8'") from None
    if "\0" in text:
        raise InputError(f"{uri} holds NUL bytes, so its encoding is not UTF-8: save it as 'CSV UTF-8'")
    return parse_table(uri, [_iter_csv_lines(uri, text, delimiter) for delimiter in _DELIMITERS], spec)


def parse_table(uri: str, candidates: Iterable[Lines], spec: HeaderSpec) -> Table:
    """Return the table in the first of `candidates`, alternative parses of one file, that has a header."""
    required_by_key = {get_column_key(name): name for name in spec.required}
    closest_header: list[str] = []
    syntax_error: InputError | None = None

    def score_header(cells: list[str]) -> tuple[bool, int, int]:
        return bool(cells), -len(spec.find_missing(cells)), len(list(filter(None, cells)))

    for candidate in candidates:
        lines = ((number, [_format_cell(cell) for cell in cells]) for number, cells in candidate)
        lines = (line for line in lines if any(line[1]))
        try:
            for number, cells in itertools.islice(lines, _MAX_HEADER_ROW):
                if spec.is_implicit and len(list(filter(None, cells))) == len(spec.required):
                    names = iter(spec.required)
                    header = [next(names) if cell else "" for cell in cells]
                    return _build_table(uri, header, itertools.chain([(number, cells)], lines))
                if not spec.find_missing(cells):
                    header = [required_by_key.get(get_column_key(cell), normalize_text(cell)) for cell in cells]
                    return _build_table(uri, header, lines)
                closest_header = max(closest_header, cells, key=score_header)
        except _CsvSyntaxError as error:  # quoted fields are a syntax error under any delimiter but the right one
            syntax_error = syntax_error or error
    if not closest_header:
        raise syntax_error or InputError(f"{uri} is empty")
    raise build_missing_columns_error(uri, spec.find_missing(closest_header), closest_header)


def build_missing_columns_error(uri: str, missing: Sequence[str], header: Sequence[str]) -> MissingColumnsError:
    names = " or ".join(map(repr, missing))
    excerpt = ", ".join(cell[:40] for cell in header[:30] if cell)
    return MissingColumnsError(f"{uri} has no column named {names} (its header reads: {excerpt})")


def _build_table(uri: str, header: list[str], lines: Iterator[tuple[int, list[str]]]) -> Table:
    columns = list(filter(None, header))
    for key, count in Counter(map(get_column_key, columns)).items():
        if count > 1:
            raise InputError(f"{uri} has {count} columns named {key!r}: rename or remove all but one")
    column_count = max(position for position, column in enumerate(header, 1) if column)

    def iter_rows() -> Iterator[Row]:
        for number, cells in lines:
            # Concatenated tables repeat their header.
            pairs = itertools.zip_longest(cells, header, fillvalue="")
            if all(get_column_key(cell) == get_column_key(column) for cell, column in pairs):
                continue
            padded = zip(header, itertools.chain(cells, itertools.repeat("")), strict=False)
            row = Row(uri, number, {column: sys.intern(cell) for column, cell in padded if column})
            if any(cells[len(header) :]):
                raise row.build_error(
                    f"there are more cells than the {column_count} columns: quote cells that hold the delimiter"
                )
            yield row

    return Table(uri, columns, iter_rows())


def _format_cell(cell: Any) -> str:
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    return "" if cell is None else str(cell).replace("\u200b", "").replace("\ufeff", "").strip()


def _iter_csv_lines(uri: str, text: str, delimiter: str) -> Lines:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise _CsvSyntaxError(f"{uri}, row {number}: a quotation mark is misplaced or never closed ({error})") from None


def _iter_parquet_lines(uri: str, data: bytes) -> Lines:
    try:
        table = pq.read_table(pa.BufferReader(data))
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{uri} is not a readable Parquet file: {error}") from None
    table = table.select([index for index, field in enumerate(table.schema) if _is_scalar_column(field)])
    yield 0, table.column_names
    batches = (zip(*(column.to_pylist() for column in batch.columns), strict=True) for batch in table.to_batches(4096))
    yield from enumerate(itertools.chain.from_iterable(batches), 1)


def _is_scalar_column(field: pa.Field) -> bool:
    """Return False for pandas's index, and for binary or nested values such as embedded images."""
    is_opaque = pa.types.is_nested(field.type) or field.type in (pa.binary(), pa.large_binary())
    return not is_opaque and not field.name.startswith("__index_level_")


def _parse_workbook(uri: str, data: bytes, spec: HeaderSpec, sheet_name: str | None) -> Table:
    """Return the table on the sheet `sheet_name`, or on the only sheet that has a header."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that openpyxl drops
            sheets = openpyxl.load_workbook(io.BytesIO(data), data_only=True).worksheets
    except Exception as error:  # openpyxl propagates the errors of the zip and XML parsers
        if _is_plain_zip(data):
            raise InputError(f"{uri} is a zip archive: unpack it, and give the unpacked files") from None
        raise InputError(f"{uri} is not a readable .xlsx workbook ({error}): save it again as .xlsx or CSV") from None
    selected = [
        sheet for sheet in sheets if not sheet_name or normalize_text(sheet.title) == normalize_text(sheet_name)
    ]
    if not selected:
        raise InputError(f"{uri} has no sheet named {sheet_name!r}, only {', '.join(sheet.title for sheet in sheets)}")
    tables = {}
    errors = []
    for sheet in selected:
        try:
            tables[sheet.title] = parse_table(uri, [_iter_sheet_lines(sheet)], spec)
        except InputError as error:
            errors.append(error)
    if len(tables) > 1:
        raise InputError(f"{uri} has labels on several sheets ({', '.join(tables)}): select one with --sheet")
    if not tables:
        raise max(errors, key=lambda error: isinstance(error, MissingColumnsError))
    return tables.popitem()[1]


def _is_plain_zip(data: bytes) -> bool:
    """Return whether `data` is an intact zip archive that is neither an Office nor an OpenDocument file."""
    try:
        return {"[Content_Types].xml", "mimetype"}.isdisjoint(zipfile.ZipFile(io.BytesIO(data)).namelist())
    except zipfile.BadZipFile:
        return False


def _iter_sheet_lines(sheet: Any) -> Lines:
    # A vertically merged cell, such as one patient beside several images, stores its value in the top row only.
    merged_values = {
        (row, cell_range.min_col): sheet.cell(cell_range.min_row, cell_range.min_col).value
        for cell_range in sheet.merged_cells.ranges
        for row in range(cell_range.min_row, cell_range.max_row + 1)
    }
    for row, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield row, [merged_values.get((row, column), value) for column, value in enumerate(values, 1)]
