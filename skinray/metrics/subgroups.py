"""Metrics by sex, age band, anatomical site and skin type."""

import bisect
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from skinray.datasets import is_blank, normalize_text
from skinray.metrics.classification import DiagnosisMetrics, Labels, Probabilities, compute_diagnosis_metrics

MAX_SUBGROUPS = 50
UNKNOWN = "unknown"
POOLED = "all others"

# Each attribute's column names, as `_normalize_column_name` spells them, from the most to the least preferred.
_COLUMN_NAMES = {
    "sex": ("sex", "gender", "patient_sex", "patient_gender"),
    "age": ("age", "age_approx", "age_years", "age_in_years", "patient_age", "age_at_diagnosis", "age_group"),
    "site": (
        "anatom_site_general",
        "anatom_site_general_challenge",
        "anatom_site_1",
        "anatom_site",
        "anatomical_site",
        "anatomic_site",
        "body_site",
        "body_part",
        "lesion_site",
        "lesion_location",
        "site",
        "localization",
        "localisation",
        "location",
        "region",
    ),
    "skin type": (
        "skin_type",
        "fitzpatrick_skin_type",
        "fitzpatrick",
        "fitzpatrick_scale",
        "fitzpatrick_type",
        "fitspatrick",
        "fitzpatrick_centaur",
        "fst",
        "phototype",
        "skin_phototype",
        "skin_tone",
        "skin_tone_class",
    ),
}
_MISSING_VALUES = {"-1", "none", "not known", "not recorded", "not reported", "not specified", "unspecified"}
_SEXES = {"m": "male", "man": "male", "f": "female", "woman": "female"}
_ROMAN_NUMERALS = {"i": "1", "ii": "2", "iii": "3", "iv": "4", "v": "5", "vi": "6"}
_SKIN_TYPE_PREFIX = re.compile(r"^(?:(?:fitzpatrick|fst|skin|phototype|type)[ _-]*)+")

_AGE_BANDS = ("under 40", "40 to 59", "60 and over")
_AGE_BAND_EDGES = (40, 60)
_MAX_AGE = 130  # larger numbers, such as 999, are codes for a missing value
_UNITS_PER_YEAR = {"y": 1, "m": 12, "w": 52, "d": 365}
_AGE_PATTERN = re.compile(
    r"""
    (?: (?P<below> < | under | less\ than ) | (?P<at_most> <= | ≤ ) | (?P<at_least> >=? | ≥ | over ) | ~ | about )? \s*
    (?P<age> \d+ (?:[.,]\d+)? )
    (?: \s* (?:-|–|to) \s* (?P<range_end> \d+ ) )? \s*
    (?P<plus> \+ )? \s*
    (?P<unit> y | yo | y/o | y\.o | yrs? | years? (?:\ old)? | m | mos? | months? | w | weeks? | d | days? | s )?
    \.? \s* (?P<or_older> \+ | (?:and|or)\ (?:over|older|above) )?
    """,
    re.VERBOSE,
)


class SubgroupMetrics(DiagnosisMetrics):
    abstained: float


def find_subgroup_columns(column_names: Sequence[str]) -> dict[str, list[str]]:
    """Return, for each attribute that `column_names` record, its columns from the most to the least preferred."""
    columns_by_key = {_normalize_column_name(name): name for name in column_names}
    columns = {
        attribute: [columns_by_key[key] for key in keys if key in columns_by_key]
        for attribute, keys in _COLUMN_NAMES.items()
    }
    return {attribute: names for attribute, names in columns.items() if names}


def compute_subgroup_metrics(
    columns: Mapping[str, Sequence[object]], labels: Labels, probabilities: Probabilities, abstained: NDArray[np.bool_]
) -> dict[str, dict[str, SubgroupMetrics]]:
    """Return the metrics by attribute and subgroup. Each image is in exactly one subgroup of each attribute.

    `columns` maps the source's column names to one cell per image. An attribute is read from its most preferred
    column that has a value.
    """
    metrics: dict[str, dict[str, SubgroupMetrics]] = {}
    for attribute, column_names in find_subgroup_columns(list(columns)).items():
        candidates = [_assign_subgroups(attribute, columns[name]) for name in column_names]
        subgroups = np.array(next((names for names in candidates if set(names) != {UNKNOWN}), candidates[0]))
        metrics[attribute] = {}
        for name in np.unique(subgroups).tolist():
            rows = subgroups == name
            diagnosis_metrics = compute_diagnosis_metrics(labels[rows], probabilities[rows])
            metrics[attribute][name] = {**diagnosis_metrics, "abstained": float(abstained[rows].mean())}
    return metrics


def _normalize_column_name(name: str) -> str:
    return "_".join(re.findall("[a-z0-9]+", name.lower()))


def _assign_subgroups(attribute: str, cells: Sequence[object]) -> list[str]:
    """Return the subgroup of each of `cells`. All but the `MAX_SUBGROUPS` largest subgroups are pooled."""
    parse = _PARSERS.get(attribute, str)
    subgroup_by_cell = {cell: parse(text) if (text := _normalize_cell(cell)) else UNKNOWN for cell in set(cells)}
    subgroups = [subgroup_by_cell[cell] for cell in cells]
    largest = {name for name, _ in Counter(subgroups).most_common(MAX_SUBGROUPS)} | {UNKNOWN}
    return [name if name in largest else POOLED for name in subgroups]


def _normalize_cell(cell: object) -> str | None:
    """Return `cell` as lower-case text, with no decimals on a whole number, or None if it holds no value."""
    text = re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalize_text(str(cell)))
    return None if is_blank(text) or text in _MISSING_VALUES else text


def _parse_age_band(text: str) -> str:
    """Return the band of an age or age range such as `45,5`, `90+` or `40-49`, or UNKNOWN if no one band holds it."""
    match = _AGE_PATTERN.fullmatch(text)
    if match is None:
        return UNKNOWN
    units_per_year = _UNITS_PER_YEAR.get((match["unit"] or "y")[0], 1)
    min_age = float(match["age"].replace(",", ".")) / units_per_year
    max_age = float(match["range_end"]) / units_per_year if match["range_end"] else min_age
    if min_age > _MAX_AGE:
        return UNKNOWN
    if match["below"]:
        max_age = math.nextafter(max_age, 0)
    if match["below"] or match["at_most"]:
        min_age = 0
    if match["at_least"] or match["plus"] or match["or_older"]:
        max_age = _MAX_AGE
    band = bisect.bisect_right(_AGE_BAND_EDGES, min_age)
    return _AGE_BANDS[band] if band == bisect.bisect_right(_AGE_BAND_EDGES, max_age) else UNKNOWN


def _parse_sex(text: str) -> str:
    return _SEXES.get(text, text)


def _parse_skin_type(text: str) -> str:
    """Return a skin type such as `type iii` as its number, and any other `text` unchanged."""
    skin_type = _SKIN_TYPE_PREFIX.sub("", text) or text
    return _ROMAN_NUMERALS.get(skin_type, skin_type)


_PARSERS: dict[str, Callable[[str], str]] = {"age": _parse_age_band, "sex": _parse_sex, "skin type": _parse_skin_type}
