import shutil
from pathlib import Path

import pytest

from skinray import storage
from skinray.config import Recipe
from skinray.errors import InputError
from skinray.training import DivergenceError
from skinray.training.run_directory import open_run_directory
from tests.support.recipes import build_tiny_recipe

STORED_RUN = Path(__file__).parents[1] / "stored" / "version-1" / "run"
RECIPE = build_tiny_recipe("blackbox")
OTHER_RECIPE = build_tiny_recipe("blackbox", train__learning_rate=1e-5)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def fail_run(directory, error, recipe=RECIPE, with_checkpoint=False):
    """Open a run that writes a cache file, and optionally a checkpoint, and then raises `error`."""
    with pytest.raises(type(error)), open_run_directory(directory, recipe, "dataset") as run:
        storage.write_bytes(storage.join(run.default_cache_uri, "features"), b"features")
        if with_checkpoint:
            storage.write_bytes(storage.join(run.checkpoint_uri, "training.safetensors"), b"weights")
        raise error


@pytest.mark.parametrize("second_recipe", [RECIPE, OTHER_RECIPE], ids=["same recipe", "other recipe"])
def test_open_run_directory_refuses_a_live_run_and_deletes_nothing(second_recipe, tmp_path):
    with open_run_directory(tmp_path, RECIPE, "dataset") as run:
        storage.write_bytes(storage.join(run.default_cache_uri, "features"), b"features")
        expected_files = read_files(tmp_path)
        with (
            pytest.raises(InputError, match="another skinray command"),
            open_run_directory(tmp_path, second_recipe, "dataset"),
        ):
            pass
        assert read_files(tmp_path) == expected_files


def test_open_run_directory_replaces_a_diverged_run_once_and_keeps_its_cache(tmp_path):
    fail_run(tmp_path, DivergenceError(), with_checkpoint=True)
    with open_run_directory(tmp_path, OTHER_RECIPE, "dataset") as run:
        assert storage.list_names(run.checkpoint_uri) == []
        assert storage.list_names(run.default_cache_uri) == ["features"]
    with pytest.raises(InputError, match="other settings"), open_run_directory(tmp_path, RECIPE, "dataset"):
        pass


@pytest.mark.parametrize("error", [InputError(), InterruptedError()], ids=["bad input", "interrupt"])
def test_open_run_directory_keeps_a_checkpoint_for_its_own_recipe(error, tmp_path):
    fail_run(tmp_path, error, with_checkpoint=True)
    with pytest.raises(InputError, match="other settings"), open_run_directory(tmp_path, OTHER_RECIPE, "dataset"):
        pass
    with open_run_directory(tmp_path, RECIPE, "dataset") as run:
        assert storage.list_names(run.checkpoint_uri) == ["training.safetensors"]


def test_open_run_directory_keeps_an_earlier_cache_after_bad_input(tmp_path):
    fail_run(tmp_path, InterruptedError())
    with pytest.raises(InputError), open_run_directory(tmp_path, RECIPE, "dataset"):
        raise InputError("the cluster is too small")
    with open_run_directory(tmp_path, OTHER_RECIPE, "dataset") as run:
        assert storage.list_names(run.default_cache_uri) == ["features"]


def test_open_run_directory_compares_a_stored_recipe_with_its_defaults(tmp_path):
    run_uri = shutil.copytree(STORED_RUN, tmp_path / "run")
    stored = storage.read_json(run_uri / "run.json")
    assert "fine_tuning" not in stored["settings"]
    with open_run_directory(run_uri, Recipe.model_validate(stored["settings"]), stored["dataset_id"]):
        pass
    changed_recipe = Recipe.model_validate(stored["settings"] | {"seed": 7})
    with (
        pytest.raises(InputError, match=r"\(seed was 0 and is now 7\)"),
        open_run_directory(run_uri, changed_recipe, stored["dataset_id"]),
    ):
        pass
