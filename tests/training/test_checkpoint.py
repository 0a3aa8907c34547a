"""Runs that release 0.1.0 left interrupted, without the cache files that can be computed again."""

import shutil
from pathlib import Path

import pytest

from skinray import storage
from skinray.config import Recipe
from skinray.datasets import Dataset
from skinray.training.run_directory import open_run_directory
from tests.support.recipes import EpochRecorder, build_trainer

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize(
    ("kind", "stage", "expected_losses"),
    [
        (
            "causalproto",
            "diagnosis",
            {"diagnosis": 1.17765, "cluster": 0.12453, "prototype": 0.11474, "information": 0.087},
        ),
        ("mica", "alignment", {"image": 2.61694, "token": 2.48597, "concept": 0.65462}),
    ],
)
def test_a_version_1_checkpoint_resumes(kind, stage, expected_losses, text_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bert").symlink_to(text_encoder)
    run_uri = shutil.copytree(STORED / "version-1-interrupted" / kind, tmp_path / "run")
    stored_encoders = list(run_uri.rglob("*-encoder.safetensors"))
    recipe = Recipe.model_validate(storage.read_json(run_uri / "run.json")["settings"])
    dataset = Dataset.open(STORED / "version-1" / "dataset")
    recorder = EpochRecorder()
    with open_run_directory(run_uri, recipe, dataset.summary.id) as run:
        options = {"checkpoint_uri": run.checkpoint_uri, "callbacks": [recorder]}
        build_trainer(recipe, dataset, run.default_cache_uri, **options).fit()
    assert (recorder.epochs[0].stage, recorder.epochs[0].epoch) == (stage, 2)
    assert recorder.epochs[0].losses == pytest.approx(expected_losses, abs=3e-4)
    # The cache key is unchanged, so a stored encoder is not written again under another name.
    (encoder,) = run_uri.rglob("*-encoder.safetensors")
    assert stored_encoders == ([encoder] if stage == "diagnosis" else [])
