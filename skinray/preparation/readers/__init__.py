"""One reader for each source format. A reader finds files and labels, and opens no image."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import replace

from skinray import storage
from skinray.errors import InputError
from skinray.preparation.file_index import FileIndex, is_archive
from skinray.preparation.readers.derm7pt import read_derm7pt
from skinray.preparation.readers.ham10000 import read_ham10000
from skinray.preparation.readers.image_folder import read_image_folder
from skinray.preparation.readers.isic import read_isic
from skinray.preparation.readers.pad_ufes import read_pad_ufes
from skinray.preparation.readers.ph2 import read_ph2
from skinray.preparation.readers.skincon import read_skincon
from skinray.preparation.readers.spreadsheet import read_spreadsheet
from skinray.preparation.readers.synthetic import read_synthetic
from skinray.preparation.records import MISSING_FILE, ColumnOptions, ReadRequest, Source

_PUBLIC_SET_READERS: dict[str, Callable[[ReadRequest], Source]] = {
    "ham10000": read_ham10000,
    "isic": read_isic,
    "pad-ufes-20": read_pad_ufes,
    "derm7pt": read_derm7pt,
    "ph2": read_ph2,
    "skincon": read_skincon,
}
READERS = {**_PUBLIC_SET_READERS, "csv": read_spreadsheet, "folders": read_image_folder, "synthetic": read_synthetic}


def read_source(
    uri: str, format: str, columns: ColumnOptions, images_uri: str | None, excluded_directories: Sequence[str]
) -> Source:
    """Read the source at `uri` with the reader of `format`, ignoring any of `excluded_directories` inside it."""
    if format not in READERS:
        suggestion = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(format, READERS, 1))
        raise InputError(f"there is no format named {format!r}: choose from {', '.join(READERS)}.{suggestion}")
    if format != "csv" and (replace(columns, labels=()) if format == "isic" else columns) != ColumnOptions():
        raise InputError(f"column and sheet options go with --format csv, not {format}")
    for location in filter(None, (uri, images_uri)):
        check_input_location(location)

    table_uri = uri if storage.get_file_info(uri) else None
    allow_copies = format in _PUBLIC_SET_READERS
    source_files = FileIndex(storage.get_parent(uri) if table_uri else uri, excluded_directories, allow_copies)
    image_files = FileIndex(images_uri, excluded_directories, allow_copies) if images_uri else source_files
    source = READERS[format](ReadRequest(table_uri, source_files, image_files, columns))
    if source.dropped.get(MISSING_FILE) or not source.records:
        source.unpack_hint = image_files.format_unpack_hint()
        if source.unpack_hint:
            source.notes.append(f"If the missing images are in an archive, {source.unpack_hint}.")
    return source


def check_input_location(uri: str) -> None:
    """Raise InputError if `uri` does not exist or is a compressed archive."""
    if not storage.exists(uri):
        raise InputError(f"{uri} does not exist")
    if is_archive(uri) and storage.get_file_info(uri):
        raise InputError(f"{uri} is an archive: unpack it, and give the unpacked files")
