"""Reads SkinCon (Daneshjou et al. 2022): concept labels for images of Fitzpatrick17k (Groh et al. 2021)."""

from skinray.datasets import normalize_text
from skinray.preparation.file_index import get_stem
from skinray.preparation.records import ReadRequest, Source, exclude_columns
from skinray.preparation.table_parser import Row, read_table

# The 22 of its 48 concepts that have 50 or more positives. A fixed list keeps models and subsets comparable.
_CONCEPTS = {
    **{name: name for name in ("papule", "plaque", "pustule", "bulla", "patch", "nodule", "ulcer", "crust")},
    **{name: name for name in ("erosion", "atrophy", "exudate", "telangiectasia", "scale", "scar")},
    "friable": "friable surface",
    "dome-shaped": "dome shape",
    "brown(hyperpigmentation)": "brown hyperpigmentation",
    "white(hypopigmentation)": "white hypopigmentation",
    "purple": "purple colour",
    "yellow": "yellow colour",
    "black": "black colour",
    "erythema": "erythema",
}
_EXCLUSION_COLUMN = "do not consider this image"
_SKIN_TYPE_COLUMNS = ("fitzpatrick", "fitzpatrick_scale", "fitzpatrick_centaur")


def read_skincon(request: ReadRequest) -> Source:
    labels = read_table(request.source_files.require_file("fitzpatrick17k*.csv"), ["md5hash", "three_partition_label"])
    cells_by_id = {row["md5hash"]: row.cells for row in labels.rows}
    uri = request.source_files.require_file("annotations_fitzpatrick17k*.csv")
    source = Source(list(_CONCEPTS.values()), exclude_columns(labels.columns, "md5hash", "three_partition_label"))
    for row in read_table(uri, ["ImageID", _EXCLUSION_COLUMN, *_CONCEPTS]).rows:
        image_id = get_stem(row["ImageID"])
        if row.parse_boolean(_EXCLUSION_COLUMN):
            source.dropped['marked "Do not consider this image"'].append(image_id)
            continue
        cells = cells_by_id.get(image_id, {})
        cells |= {column: "" for column in _SKIN_TYPE_COLUMNS if cells.get(column) == "-1"}
        source.add_row(
            Row(row.table_uri, row.line, cells),
            image_id,
            request.image_files.find_image(image_id),
            normalize_text(cells.get("three_partition_label", "")),
            concepts=map(row.parse_boolean, _CONCEPTS),
        )
    return source
