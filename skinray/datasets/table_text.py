"""Normalizes the column names and cells of a source's label table, which a dataset keeps as `other_columns`."""

import functools
import re
import unicodedata

PATIENT_COLUMNS = ("patient_id", "patientid", "patient", "subject_id")
LESION_COLUMNS = ("lesion_id", "lesionid")

_BLANK_VALUES = frozenset({"", "na", "n/a", "n.a.", "#n/a", "nan", "null", "-", "–", "—", "?", "unk", "unknown"})
_INTEGER = re.compile(r"0*([0-9]+)(\.0+)?")


@functools.lru_cache(maxsize=4096)
def normalize_text(text: str) -> str:
    """Return `text` in lower case and NFKC form, with single spaces between words."""
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty or a conventional missing-value marker, such as "n/a"."""
    return normalize_text(cell) in _BLANK_VALUES


@functools.lru_cache(maxsize=4096)
def get_column_key(name: str) -> str:
    """Return the key by which column names are compared: "Patient ID" and "patient-id" give "patient_id"."""
    return normalize_text(name).replace(" ", "_").replace("-", "_")


def normalize_identifier(value: str) -> str:
    """Return the key by which patient, lesion and group ids are compared.

    Spreadsheets write one id as 007, 7 and 7.0. Merging two groups by mistake is harmless, but dividing one leaks.
    """
    integer = _INTEGER.fullmatch(value)
    return integer[1] if integer else normalize_text(value).replace(" ", "")
