"""The table of a model's training and validation images, by which evaluation recognises them and their groups."""

import hashlib

import pyarrow as pa
import pyarrow.compute as pc

from skinray.datasets import (
    FINGERPRINT_COLUMNS,
    LESION_COLUMNS,
    PATIENT_COLUMNS,
    Dataset,
    get_column_key,
    is_blank,
    normalize_identifier,
)


def build_training_image_table(dataset: Dataset) -> pa.Table:
    """Return `split`, FINGERPRINT_COLUMNS and the hashed identifiers of the train and val rows of `dataset`."""
    table = dataset.read_table(None, ["split", *FINGERPRINT_COLUMNS])
    for name, identifiers in read_identifiers(dataset).items():
        hashes = [identifier and hash_identifier(identifier) for identifier in identifiers]
        table = table.append_column(name, pa.array(hashes, pa.string()))
    return table.filter(pc.field("split") != "test")


def hash_identifier(identifier: str) -> str:
    """Return the stored form of a normalized `identifier`, so that a bundle holds no patient id as plain text."""
    return hashlib.sha256(identifier.encode()).hexdigest()[:16]


def read_identifiers(dataset: Dataset) -> dict[str, list[str | None]]:
    """Return the normalized `group`, `patient` and `lesion` identifier of each row of `dataset`, or None.

    A value that occurs in several groups is not an identifier, and neither is the name of a group that was named after
    one of its images because the source has no id for it.
    """
    columns_by_key = {get_column_key(name): name for name in dataset.summary.other_columns}
    source_columns = {
        kind: next((columns_by_key[key] for key in keys if key in columns_by_key), None)
        for kind, keys in (("patient", PATIENT_COLUMNS), ("lesion", LESION_COLUMNS))
    }
    table = dataset.read_table(None, ["id", "group", *filter(None, source_columns.values())])
    groups = table["group"].to_pylist()
    # `prepare` appends apostrophes to make group names unique.
    unnamed_groups = {
        group for image_id, group in zip(table["id"].to_pylist(), groups, strict=True) if group.rstrip("'") == image_id
    }
    identifiers = {"group": [None if group in unnamed_groups else normalize_identifier(group) for group in groups]}
    for kind, column in source_columns.items():
        cells = table[column].cast(pa.string()).fill_null("").to_pylist() if column else [""] * len(groups)
        values = [None if is_blank(cell) else normalize_identifier(cell) for cell in cells]
        first_group: dict[str | None, str] = {}
        ambiguous = {
            value for value, group in zip(values, groups, strict=True) if first_group.setdefault(value, group) != group
        }
        identifiers[kind] = [None if value in ambiguous else value for value in values]
    return identifiers
