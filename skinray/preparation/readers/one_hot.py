"""Labels stored as one 0/1 column per class."""

from collections.abc import Sequence

from skinray.datasets import Malignancy, get_column_key, infer_malignancy, normalize_text
from skinray.preparation.table_parser import Row, to_boolean

_SCORING_COLUMNS = ("score_weight", "validation_weight")


def detect_one_hot_columns(rows: Sequence[Row], candidates: Sequence[str]) -> list[str]:
    """Return the items of `candidates` that one-hot encode the class of `rows`, or [] if they label few rows.

    A boolean column is a class if it is named after a diagnosis, or is set mainly in rows where no such column is. If
    none is named after a diagnosis, all of `candidates` must be boolean, with exactly one set in each row.
    """
    set_rows: dict[str, set[int]] = {}
    for column in candidates:
        values = {index: to_boolean(cell) for index, row in enumerate(rows) if (cell := row.get(column))}
        true_rows = {index for index, value in values.items() if value}
        invalid_count = list(values.values()).count(None)
        # A class column with a few invalid cells is kept, so that parsing reports them.
        is_boolean = invalid_count < len(values) / 2 and (
            not invalid_count or true_rows or _is_specific_diagnosis(column)
        )
        if is_boolean and get_column_key(column) not in _SCORING_COLUMNS:
            set_rows[column] = true_rows

    if diagnosis_columns := list(filter(_is_specific_diagnosis, set_rows)):
        diagnosed_rows = set().union(*(set_rows[column] for column in diagnosis_columns))
        columns = [
            column
            for column, indices in set_rows.items()
            if column in diagnosis_columns or not indices or len(indices & diagnosed_rows) < len(indices) / 2
        ]
    else:
        is_partition = sorted(index for indices in set_rows.values() for index in indices) == list(range(len(rows)))
        is_binary_task = set(map(get_column_key, set_rows)) == {"benign", "malignant"}
        columns = list(set_rows) if is_partition and (is_binary_task or len(set_rows) == len(candidates)) else []
    labelled_count = len(set().union(*(set_rows[column] for column in columns)))
    is_label_encoding = len(columns) > 1 and (labelled_count >= len(rows) / 2 or _get_implied_class(columns))
    return columns if is_label_encoding else []


def parse_one_hot_label(row: Row, columns: Sequence[str]) -> str | None:
    """Return the normalized name of the one item of `columns` that is set in `row`, or None if there is none."""
    values = {normalize_text(column): row.parse_boolean(column) for column in columns}
    labels = [label for label, value in values.items() if value]
    if len(labels) > 1:
        raise row.build_error(
            f"the image is marked as both {labels[0]} and {labels[1]}. "
            "If one of these columns is not a class, name those that are by repeating --label-column"
        )
    if labels:
        return labels[0]
    return None if None in values.values() else _get_implied_class(columns)


def _get_implied_class(columns: Sequence[str]) -> str | None:
    """Return the class of a row in which none of `columns` is set. ISIC 2017 has no column for nevus."""
    return "nevus" if set(map(get_column_key, columns)) == {"melanoma", "seborrheic_keratosis"} else None


def _is_specific_diagnosis(column: str) -> bool:
    """Return False for "malignant" and "benign", which may summarise the class columns instead of being among them."""
    key = get_column_key(column).removeprefix("is_")
    return infer_malignancy(column) is not Malignancy.UNKNOWN and key not in ("malignant", "benign")
