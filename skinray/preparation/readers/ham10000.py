"""Reads HAM10000 (Tschandl, Rosendahl and Kittler 2018)."""

from skinray.datasets import normalize_text
from skinray.preparation.records import ReadRequest, Source, exclude_columns
from skinray.preparation.table_parser import read_table


def read_ham10000(request: ReadRequest) -> Source:
    # Harvard Dataverse serves the table as .csv, as .tab or with no extension.
    uri = request.require_table("ham10000_metadata.csv", "ham10000_metadata.tab", "ham10000_metadata*")
    table = read_table(uri, ["image_id", "dx", "lesion_id"])
    source = Source(other_columns=exclude_columns(table.columns, "image_id", "dx"))
    for row in table.rows:
        image_id = row["image_id"]
        label = normalize_text(row.get("dx") or "")
        source.add_row(row, image_id, request.image_files.find_image(image_id), label, lesion=row.get("lesion_id"))
    return source
