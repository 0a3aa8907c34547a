"""Reads the lesions that `write_synthetic_source` writes."""

from dataclasses import replace

from skinray import storage
from skinray.datasets import SYNTHETIC_TABLE_FILE, get_concept_mask_column, get_synthetic_mask_uri
from skinray.preparation.readers.spreadsheet import read_spreadsheet
from skinray.preparation.records import ReadRequest, Source


def read_synthetic(request: ReadRequest) -> Source:
    table_uri = request.require_table(SYNTHETIC_TABLE_FILE)
    source = read_spreadsheet(replace(request, table_uri=table_uri))
    directory = storage.get_parent(table_uri)
    for record in source.records:
        masks = {"mask": get_synthetic_mask_uri(directory, record.id)}
        for concept, is_present in zip(source.concepts, record.concepts, strict=True):
            if is_present:
                masks[get_concept_mask_column(concept)] = get_synthetic_mask_uri(directory, record.id, concept)
        record.masks = masks
    # Every image is a lesion of its own, so the note about unknown groups does not apply.
    return replace(source, is_synthetic=True, notes=[])
