"""Regression test: tiny float32 recipes reproduce the losses and probabilities in `recorded_outputs.json`.

The values were recorded from release 0.1.0. A refactoring must not change them. The tolerance covers the rounding
differences between x86 instruction sets and between thread counts, which reach 2e-5.
"""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import skinray
from tests.support.recipes import train_and_export

DATASET = Path(__file__).parents[1] / "stored" / "version-1" / "dataset"
RECORDED_OUTPUTS_FILE = Path(__file__).with_name("recorded_outputs.json")
TOLERANCE = 3e-4

COMMON_OVERRIDES = {
    "precision": "float32",
    "abstain": False,
    "model.backbone": "test_resnet",
    "model.pretrained": False,
    "model.image_size": 64,
    "train.epochs": 3,
    "train.batch_size": 16,
    "augment.views": 2,
}
PROTOTYPE_OVERRIDES = {"model.prototypes_per_class": 2, "model.dictionary_size": 6, "model.latent_size": 16}
OVERRIDES_BY_RECIPE = {
    "blackbox": {},
    "causalproto": PROTOTYPE_OVERRIDES,
    "causalproto-best": {
        **PROTOTYPE_OVERRIDES,
        "train.epochs": 2,
        "stage2.epochs": 3,
        "stage2.batch_size": 16,
        "augment.start_size": 32,
        "fine_tuning.mixup": 0.4,
    },
    "mica": {
        "model.latent_size": 16,
        "model.label_share": 0.75,
        "train.epochs": 2,
        "stage2.epochs": 3,
        "stage2.batch_size": 16,
    },
}


def compute_outputs(recipe_name, text_encoder, output_directory):
    """Train `recipe_name`, and return its losses by epoch and its class probabilities by test image."""
    overrides = COMMON_OVERRIDES | OVERRIDES_BY_RECIPE[recipe_name]
    if recipe_name == "mica":
        overrides["model.text_encoder"] = str(text_encoder)
    losses = train_and_export(recipe_name, overrides, DATASET, output_directory)
    test_rows = pq.read_table(DATASET / "test-00000-e72fe3d5.parquet", columns=["id", "image"]).to_pydict()
    results = skinray.load(output_directory / "model", "cpu").predict(test_rows["image"])
    probabilities = {image_id: result.probabilities for image_id, result in zip(test_rows["id"], results, strict=True)}
    return {"losses": losses, "probabilities": probabilities}


@pytest.mark.parametrize("recipe_name", OVERRIDES_BY_RECIPE)
def test_training_reproduces_recorded_losses_and_probabilities(recipe_name, text_encoder, tmp_path):
    expected = json.loads(RECORDED_OUTPUTS_FILE.read_text())[recipe_name]
    actual = compute_outputs(recipe_name, text_encoder, tmp_path)
    for section in ("losses", "probabilities"):
        assert list(actual[section]) == list(expected[section])
        for key, expected_values in expected[section].items():
            assert actual[section][key] == pytest.approx(expected_values, abs=TOLERANCE), f"{section} of {key}"
