import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from skinray.datasets import draw_lesion
from skinray.training.debiasing import compute_shortcut_offsets, find_shortcut
from tests.support.recipes import build_tiny_recipe, build_trainer
from tests.support.sources import prepare_in_process


def make_border_features(seed, agreement, distance=12.0):
    """Return features, labels and the artefact mask. `agreement` of classes 0 and 1 has the artefact, and of 2 not."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(600) % 3
    has_artefact = (labels < 2) == (torch.rand(600, generator=generator) < agreement)
    features = torch.randn(600, 40, generator=generator)
    features[:, :9] += distance / 3 * has_artefact[:, None]
    features[:, 9] += labels
    return features, labels, has_artefact


def draw_green_patch(pixels, rng):
    """Return `pixels` with a patch at the border. No artefact that training draws looks like it."""
    image = Image.fromarray(pixels)
    angle = rng.uniform(0, 2 * np.pi)
    centre = image.width * (0.5 + 0.55 * np.array([np.cos(angle), np.sin(angle)]))
    ImageDraw.Draw(image).circle(tuple(centre), image.width * rng.uniform(0.12, 0.18), fill=(40, 160, 110))
    return np.array(image)


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_find_shortcut_needs_a_separated_cluster_that_predicts_the_class(seed):
    features, labels, has_artefact = make_border_features(seed, 0.95)
    matched_fraction = (find_shortcut(features, labels, [], 0.85) == has_artefact).float().mean()
    assert max(matched_fraction, 1 - matched_fraction) > 0.99
    for agreement, distance in [(0.5, 12), (0.7, 12), (1.0, 12), (0.95, 2)]:
        features, labels, _ = make_border_features(seed, agreement, distance)
        assert find_shortcut(features, labels, [0, 1], 0.85) is None


def test_compute_shortcut_offsets_gives_the_log_likelihood_of_the_cluster():
    cluster_mask = torch.tensor([True, True, True, False, False])
    offsets = compute_shortcut_offsets(cluster_mask, labels=torch.tensor([0, 0, 0, 0, 1]))
    assert offsets[[0, 3]].exp().flatten().tolist() == pytest.approx([0.7, 0.25, 0.3, 0.75])


@pytest.mark.slow
def test_shortcut_discovery_reduces_the_effect_of_an_unknown_artefact(tmp_path):
    rng = np.random.default_rng(0)
    rows = []
    for index in range(300):
        lesion = draw_lesion(index, 64)
        has_artefact = (lesion.label == "nevus") == (index % 12 == 0)
        pixels = draw_green_patch(lesion.image, rng) if has_artefact else lesion.image
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        rows.append({"image": f"{index}.png", "label": lesion.label})
    pd.DataFrame(rows).to_csv(tmp_path / "labels.csv", index=False)
    dataset = prepare_in_process(tmp_path / "labels.csv", "csv", tmp_path / "dataset")
    clean_images = np.stack([draw_lesion((1, index), 64).image for index in range(40)])
    patched_images = np.stack([draw_green_patch(pixels, rng) for pixels in clean_images])

    def measure_artefact_effect(discover):
        """Return the mean drop in the probability of nevus that the patch causes, and the training notes."""
        recipe = build_tiny_recipe(
            "causalproto",
            shortcuts__discover=discover,
            train__epochs=12,
            model__backbone="resnet18.a1_in1k",
            model__pretrained=True,
        )
        result = build_trainer(recipe, dataset, tmp_path / "cache").fit()
        model = result.model
        with torch.no_grad():
            clean, patched = (
                model.get_class_probabilities(model.forward_with_heatmaps(torch.from_numpy(images)).output)
                for images in (clean_images, patched_images)
            )
        return (clean - patched)[:, model.label_space.classes.index("nevus")].mean(), result.notes

    baseline_effect, baseline_notes = measure_artefact_effect(discover=False)
    mitigated_effect, notes = measure_artefact_effect(discover=True)
    assert not baseline_notes
    assert "A shortcut was found" in notes[0]
    assert baseline_effect > 0.1
    assert abs(mitigated_effect) < 0.85 * baseline_effect
