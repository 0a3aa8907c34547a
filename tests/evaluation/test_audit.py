import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from skinray.datasets import ARTEFACTS
from skinray.evaluation import audit_model, occlude_top_regions


@pytest.mark.parametrize("recipe_name", ["causalproto", "mica", "blackbox"])
def test_audit_model_reports_on_every_kind_of_model(make_model, recipe_name, lesions, tmp_path):
    report = audit_model(make_model(recipe_name), lesions.uri, tmp_path, max_image_count=10)
    assert json.loads((tmp_path / "audit.json").read_text()) == report
    assert report["n"] == report["lesion"]["n"] == 10
    assert list(report["artefacts"]) == list(ARTEFACTS)
    for artefact_test in report["artefacts"].values():
        assert 0 <= artefact_test["flip_rate"] <= 1
        assert artefact_test["probability_change"] > 0
    assert 0 < report["lesion"]["area"] < 1
    assert bool(report["dictionary"]) == (recipe_name == "causalproto")
    for entry in report["dictionary"]:
        assert set(entry["nearest"]) <= set(lesions.read_table("train", ["id"])["id"].to_pylist())
        assert Image.open(tmp_path / entry["picture"]).size == (6 * 96, 96)


@given(st.integers(0, 100), st.sampled_from([0.1, 0.2, 0.4]))
def test_occlude_top_regions_occludes_the_most_salient_fraction(seed, fraction):
    saliency = torch.rand(2, 10, 10, generator=torch.Generator().manual_seed(seed))
    pixels = torch.tensor([0, 200], dtype=torch.uint8).repeat(100).view(2, 10, 10, 1).expand(-1, -1, -1, 3)
    occlusion_masks = occlude_top_regions(pixels, saliency, fraction)[..., 0] == 100
    for image_saliency, is_occluded in zip(saliency, occlusion_masks, strict=True):
        assert is_occluded.sum() == round(100 * fraction)
        assert image_saliency[is_occluded].min() > image_saliency[~is_occluded].max()
