import pytest


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path):
    """An absent directory on each backend."""
    return str(tmp_path / "root") if request.param == "disk" else request.getfixturevalue("s3") + "/root"
