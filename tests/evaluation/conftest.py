import pandas as pd
import pytest

from tests.support.sources import prepare_in_process


@pytest.fixture(scope="session")
def prepare_table(lesion_files, tmp_path_factory):
    """Return a function that prepares a dataset from the synthetic lesions at `indices`, with further `columns`."""
    lesions = pd.read_csv(next(lesion_files.glob("*.csv")), usecols=["image", "label"])
    lesions["image"] = [str(lesion_files / path) for path in lesions["image"]]

    def prepare(indices, columns, **options):
        directory = tmp_path_factory.mktemp("table")
        lesions.iloc[list(indices)].assign(**columns).to_csv(directory / "labels.csv", index=False)
        return prepare_in_process(directory / "labels.csv", "csv", directory / "dataset", **options)

    return prepare
