from pathlib import Path

import pytest

from skinray.datasets import Dataset, get_evenly_spaced_indices

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("directory", "malignant", "benign", "unknown"),
    [
        ("version-1", ["basal cell carcinoma", "melanoma"], ["nevus"], []),
        ("version-1-with-benign", ["melanoma in situ"], ["lesion x"], ["lesion y"]),
    ],
)
def test_dataset_open_reads_the_stored_malignancy(directory, malignant, benign, unknown):
    dataset = Dataset.open(STORED_DIRECTORY / directory / "dataset")
    assert dataset.summary.malignant == malignant
    assert dataset.summary.benign == benign
    assert dataset.summary.malignancy.unknown == unknown
    assert len(dataset.read_table()) == dataset.count_rows()


@pytest.mark.parametrize(("row_count", "max_count", "expected"), [(9, 3, [0, 4, 8]), (2, 5, [0, 1]), (0, 5, [])])
def test_get_evenly_spaced_indices(row_count, max_count, expected):
    assert get_evenly_spaced_indices(row_count, max_count) == expected
