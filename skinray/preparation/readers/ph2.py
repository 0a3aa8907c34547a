"""Reads PH2 (Mendonça et al. 2013), which has no official split."""

import re

from skinray import storage
from skinray.preparation.records import ReadRequest, Source, exclude_columns
from skinray.preparation.table_parser import HeaderSpec, parse_table

_LABELS = {"0": "nevus", "1": "nevus", "2": "melanoma"}
# Concepts have the names that they have in Derm7pt, where the two sets mean the same.
_CRITERIA = {
    "pigment network": {"a": None, "t": "typical pigment network", "at": "atypical pigment network"},
    "dots/globules": {"a": None, "t": "regular dots and globules", "at": "irregular dots and globules"},
    "streaks": {"a": None, "p": "streaks"},
    "regression areas": {"a": None, "p": "regression structures"},
    "blue-whitish veil": {"a": None, "p": "blue-whitish veil"},
}


def read_ph2(request: ReadRequest) -> Source:
    uri = request.require_table("ph2_dataset.txt")
    # The cells are ASCII. Latin-1 reads any byte that the legend may hold.
    lines = enumerate(storage.read_bytes(uri).decode("latin-1").splitlines(), 1)
    cells = ((number, re.split(r"\|+", line)[1:]) for number, line in lines)
    table = parse_table(uri, [cells], HeaderSpec(["name", "clinical diagnosis", *_CRITERIA]))

    concepts = [concept for choices in _CRITERIA.values() for concept in choices.values() if concept]
    source = Source(concepts, exclude_columns(table.columns, "name", *_CRITERIA))
    for row in table.rows:
        image_id = row["name"]
        if not re.fullmatch(r"IMD\d+", image_id, re.IGNORECASE):
            continue
        present = {row.parse_choice(column, choices) for column, choices in _CRITERIA.items()}
        mask_uri = request.image_files.find_image(f"{image_id}_lesion")
        source.add_row(
            row,
            image_id,
            request.image_files.find_image(image_id),
            row.parse_choice("clinical diagnosis", _LABELS),
            concepts=[concept in present for concept in concepts],
            masks={"mask": mask_uri} if mask_uri else None,
        )
    return source
