"""Reads Derm7pt (Kawahara et al. 2019): the dermoscopic images of nevi and melanomas, in the official split."""

from skinray import storage
from skinray.datasets import normalize_text
from skinray.errors import InputError
from skinray.preparation.file_index import FileIndex, get_stem
from skinray.preparation.records import ReadRequest, Source, exclude_columns
from skinray.preparation.table_parser import read_table

# For each criterion of the seven-point checklist: its binary concepts, and the values that make each one present.
_CRITERIA = {
    "pigment_network": {"typical pigment network": ["typical"], "atypical pigment network": ["atypical"]},
    "streaks": {"regular streaks": ["regular"], "irregular streaks": ["irregular"]},
    "pigmentation": {
        "regular pigmentation": ["diffuse regular", "localized regular"],
        "irregular pigmentation": ["diffuse irregular", "localized irregular"],
    },
    "regression_structures": {"regression structures": ["blue areas", "white areas", "combinations"]},
    "dots_and_globules": {"regular dots and globules": ["regular"], "irregular dots and globules": ["irregular"]},
    "blue_whitish_veil": {"blue-whitish veil": ["present"]},
    "vascular_structures": {
        "regular vascular structures": ["arborizing", "comma", "hairpin", "within regression", "wreath"],
        "irregular vascular structures": ["dotted", "linear irregular"],
    },
}
_CONCEPTS_BY_VALUE: dict[str, dict[str, str | None]] = {
    column: {"absent": None, **{value: concept for concept, values in concepts.items() for value in values}}
    for column, concepts in _CRITERIA.items()
}
_INDEX_FILES = {"train": "train_indexes.csv", "val": "valid_indexes.csv", "test": "test_indexes.csv"}


def read_derm7pt(request: ReadRequest) -> Source:
    uri = request.require_table("meta.csv")
    table = read_table(uri, ["case_num", "diagnosis", "derm", *_CRITERIA])
    splits = _read_official_split(request.source_files)
    image_files = request.image_files
    if image_files is request.source_files and image_files.root == storage.get_parent(uri):
        image_files = FileIndex(storage.get_parent(image_files.root))  # images/ is beside meta/

    concepts = [concept for values_by_concept in _CRITERIA.values() for concept in values_by_concept]
    source = Source(concepts, exclude_columns(table.columns, "derm", *_CRITERIA), has_official_split=True)
    for index, row in enumerate(table.rows):
        image_id = get_stem(row["derm"])
        label = next((name for name in ("melanoma", "nevus") if name in normalize_text(row["diagnosis"])), None)
        if label is None:
            source.dropped["neither nevus nor melanoma"].append(image_id)
        elif index not in splits:
            source.dropped["in no official split"].append(image_id)
        else:
            present = {row.parse_choice(column, choices) for column, choices in _CONCEPTS_BY_VALUE.items()}
            source.add_row(
                row,
                image_id,
                image_files.find_image(row["derm"]),
                label,
                lesion=row.get("case_num"),
                split=splits[index],
                concepts=[concept in present for concept in concepts],
            )
    return source


def _read_official_split(files: FileIndex) -> dict[int, str]:
    """Return the split of each 0-based row index of meta.csv, which is not `case_num`."""
    splits: dict[int, str] = {}
    for split, name in _INDEX_FILES.items():
        for row in read_table(files.require_file(name), ["indexes"]).rows:
            if not row["indexes"].isdecimal():
                raise row.build_error(f"{row['indexes']!r} is not a row number")
            if splits.setdefault(int(row["indexes"]), split) != split:
                raise InputError(f"index {row['indexes']} is in two of the official split files, one being {name}")
    return splits
