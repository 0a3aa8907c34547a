import numpy as np
import pytest

from skinray.metrics import compute_subgroup_metrics, find_subgroup_columns


def count_subgroups(columns):
    """Return the image count by attribute and subgroup, for `columns` of equal length."""
    (row_count,) = {len(cells) for cells in columns.values()}
    labels = np.arange(row_count) % 2
    metrics = compute_subgroup_metrics(columns, labels, np.eye(2)[labels], np.zeros(row_count, bool))
    return {attribute: {name: row["n"] for name, row in rows.items()} for attribute, rows in metrics.items()}


def test_compute_subgroup_metrics_measures_each_subgroup_separately():
    labels = np.array([0, 0, 0, 1])
    probabilities = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.3, 0.7]])
    abstained = np.array([True, False, False, False])
    metrics = compute_subgroup_metrics({"sex": ["m", "m", "f", "f"]}, labels, probabilities, abstained)["sex"]
    assert {name: row["accuracy"] for name, row in metrics.items()} == {"male": 1, "female": 0.5}
    assert {name: row["abstained"] for name, row in metrics.items()} == {"male": 0.5, "female": 0}


@pytest.mark.parametrize(
    ("band", "ages"),
    [
        ("under 40", [0, 39.5, "39,9", "<1", "< 40", "under 18", "18 months", "45 days", "006M", "20-39", "30s"]),
        ("40 to 59", [40, 59.9, "45,5", "45.0", " 45 ", "45 years", "45y", "045Y", "45 y/o", "40–49", "~50", "４５"]),
        ("60 and over", [60, "90+", ">89", "≥ 90", "90 or older", "85 and over", "over 70", "90+ years", "60 to 69"]),
        ("unknown", [None, float("nan"), "", "n/a", -1, "-5", 999, "adult", "18+", "<50", "30-49", "1970-01-02"]),
    ],
)
def test_compute_subgroup_metrics_assigns_each_age_spelling_to_its_band(band, ages):
    assert count_subgroups({"age": ages}) == {"age": {band: len(ages)}}


@pytest.mark.parametrize(
    ("attribute", "cells", "expected"),
    [
        ("sex", ["Male", "male ", "M", "FEMALE", None], {"male": 3, "female": 1, "unknown": 1}),
        ("skin type", [2, 2.0, "II", "Type II", "vi", -1, None], {"2": 4, "6": 1, "unknown": 2}),
        ("site", ["Head/neck", "head/neck ", "unknown", ""], {"head/neck": 2, "unknown": 2}),
    ],
)
def test_compute_subgroup_metrics_merges_spellings(attribute, cells, expected):
    assert count_subgroups({attribute: cells}) == {attribute: expected}


def test_compute_subgroup_metrics_pools_small_subgroups_and_drops_no_image():
    counts = count_subgroups({"site": ["back"] * 5 + [f"site {index}" for index in range(70)]})["site"]
    assert counts["back"] == 5
    assert counts["all others"] == 21
    assert sum(counts.values()) == 75


def test_compute_subgroup_metrics_skips_an_empty_column():
    counts = count_subgroups({"anatom_site_general": [None, None], "anatom_site_1": ["Trunk", "Trunk"]})
    assert counts == {"site": {"trunk": 2}}


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param({"sex": "sex", "age": "age", "site": "localization"}, id="HAM10000"),
        pytest.param({"age": "age_approx", "site": "anatom_site_general"}, id="ISIC 2019"),
        pytest.param({"site": "anatom_site_general_challenge"}, id="ISIC 2020"),
        pytest.param({"site": "anatom_site_1", "skin type": "fitzpatrick_skin_type"}, id="ISIC Archive"),
        pytest.param({"site": "site", "skin type": "skin_tone_class"}, id="MILK10k"),
        pytest.param({"sex": "gender", "site": "region", "skin type": "fitspatrick"}, id="PAD-UFES-20"),
        pytest.param({"skin type": "fitzpatrick_scale"}, id="Fitzpatrick17k"),
        pytest.param({"skin type": "skin_tone"}, id="DDI"),
        pytest.param({"site": "location"}, id="Derm7pt"),
        pytest.param({"age": "Age (years)", "site": "Body Site", "skin type": "Fitzpatrick type"}, id="spreadsheet"),
    ],
)
def test_find_subgroup_columns_knows_the_names_of_each_source(expected):
    columns = find_subgroup_columns(["stage", "image_type", *expected.values()])
    assert columns == {attribute: [name] for attribute, name in expected.items()}
