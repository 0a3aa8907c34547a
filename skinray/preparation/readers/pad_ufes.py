"""Reads PAD-UFES-20 (Pacheco et al. 2020)."""

from skinray.preparation.file_index import get_stem
from skinray.preparation.records import ReadRequest, Source, exclude_columns
from skinray.preparation.table_parser import read_table


def read_pad_ufes(request: ReadRequest) -> Source:
    table = read_table(request.require_table("metadata.csv"), ["img_id", "diagnostic", "patient_id"])
    source = Source(other_columns=exclude_columns(table.columns, "img_id", "diagnostic"))
    for row in table.rows:
        image_id = get_stem(row["img_id"])
        label = row["diagnostic"].upper()
        # lesion_id repeats across patients, so it does not identify a lesion.
        source.add_row(row, image_id, request.image_files.find_image(image_id), label, patient=row.get("patient_id"))
    return source
