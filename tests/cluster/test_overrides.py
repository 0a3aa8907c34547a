import os

import pytest

from skinray.cluster import override_environment


def test_override_environment_restores_the_environment_after_an_error(monkeypatch):
    monkeypatch.setenv("CHANGED", "old")
    monkeypatch.setenv("UNSET", "old")
    original = dict(os.environ)
    with pytest.raises(ZeroDivisionError), override_environment({"CHANGED": "new", "ADDED": "new", "UNSET": None}):
        assert [os.environ.get(name) for name in ("CHANGED", "ADDED", "UNSET")] == ["new", "new", None]
        os.environ["SET_IN_BLOCK"] = "new"
        raise ZeroDivisionError
    assert dict(os.environ) == original
