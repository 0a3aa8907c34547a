import pytest

from skinray import storage


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def results_uri(request, tmp_path):
    """An absent location on each backend, whose name would be misread as a glob."""
    return storage.join(tmp_path if request.param == "disk" else request.getfixturevalue("s3"), "results [1]")
