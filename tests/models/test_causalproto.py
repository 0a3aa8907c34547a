import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import skinray
from skinray.images import decode_image
from skinray.models import LabelSpace, ModelOutput, Targets, build_model
from skinray.models.causalproto import losses
from skinray.models.causalproto.vclub import Critic, compute_upper_bound
from tests.support.recipes import build_tiny_recipe

tensor = torch.tensor


def test_compute_distances_is_euclidean():
    distances = losses.compute_distances(tensor([[1.0, 0]]), tensor([[1.0, 0], [0, 1], [-1, 0], [0.6, 0.8]]))
    assert distances[0].tolist() == pytest.approx([0, math.sqrt(2), 2, math.sqrt(0.8)], abs=2e-4)


def test_compute_class_logits_follows_equation_4():
    # Terms of 1/2 and 1/4 for the first class, and 1/8 for the second.
    distances = tensor([[2.0, 4, 8]]).log()
    logits = losses.compute_class_logits(distances, tensor([[True, True, False], [False, False, True]]))
    assert logits.softmax(1)[0].tolist() == pytest.approx([6 / 7, 1 / 7])


def test_backdoor_adjustment_averages_probabilities_and_not_logits():
    contexts = tensor([[1.0, 1], [9, 1]]).log()
    assert losses.apply_backdoor_adjustment(torch.zeros(1, 2), contexts).exp()[0].tolist() == pytest.approx([0.7, 0.3])


def test_prototype_loss_adds_the_nearest_distance_and_the_hinge():
    distances = tensor([[0.5, 0.2, 0.7], [1.5, 1.8, 0.4]])
    same_class_mask = tensor([[True, True, False], [False, False, True]])
    assert losses.prototype_loss(distances, same_class_mask).item() == pytest.approx(((0.2 + 0.3) + (0.4 + 0)) / 2)


def test_cluster_loss_penalizes_an_unused_entry():
    assert losses.cluster_loss(tensor([[0.1, 2], [2, 0.3]])).item() == pytest.approx(0.2, abs=1e-5)
    assert losses.cluster_loss(tensor([[0.1, 2], [0.3, 2]])).item() == pytest.approx(0.2 + math.log(2), abs=1e-5)


def test_compute_upper_bound_follows_equation_3():
    # The squared errors are 0 and 1 for positive pairs, and (0 + 4) / 2 and (1 + 1) / 2 over all pairs.
    bound = compute_upper_bound(tensor([[0.0], [2]]), tensor([[0.0], [1]]), tensor([[1.0], [4]]).log())
    assert bound.item() == pytest.approx(((2 - 0) / 2 + (1 - 1) / 8) / 2)


@pytest.mark.parametrize("correlation", [0, 0.5, 0.8])
def test_critic_estimates_the_vclub_bound_of_gaussians(correlation):
    torch.manual_seed(0)

    def sample_pairs(count):
        spurious = torch.randn(count, 4)
        return correlation * spurious + math.sqrt(1 - correlation**2) * torch.randn(count, 4), spurious

    critic = Critic(4)
    for _ in range(400):
        critic.fit(*sample_pairs(512), step_count=1)
    estimate = critic.estimate_mutual_information(*sample_pairs(20_000)).item()
    # With the true conditional for q, the bound is r² / (1 - r²), and the information -log(1 - r²) / 2.
    assert estimate == pytest.approx(correlation**2 / (1 - correlation**2), rel=0.1, abs=0.01)
    assert estimate >= -math.log(1 - correlation**2) / 2


def build_two_class_model(**overrides):
    """Return a model with two classes, whose prototypes are the two axes of a plane."""
    sizes = {"model__latent_size": 2, "model__prototypes_per_class": 1, "model__dictionary_size": 2}
    settings = build_tiny_recipe("causalproto", **sizes, **overrides).model
    model = build_model(settings, LabelSpace(["a", "b"], ["a", "b"], [5, 5], []), pretrained=False).eval()
    model.requires_grad_(False)
    model.prototypes.copy_(torch.eye(2))
    model.context.weight.copy_(tensor([[math.log(3), 0], [0, 0]]))
    if len(model.dictionary):
        model.dictionary.copy_(tensor([[1.0, 0], [-1, 0]]))
    return model


def test_compute_losses_weights_the_four_terms_of_equation_8():
    model = build_two_class_model(model__lambda1=2, model__lambda2=3, model__beta=5)
    latents = tensor([[0.6, 0.8], [-0.6, 0.8]])
    output = ModelOutput(tensor([[1.0, 3], [1, 3]]).log(), intermediates={"causal": latents, "spurious": latents})
    model.critic.forward = lambda spurious: (spurious, torch.zeros_like(spurious))
    terms = model.compute_losses(output, Targets(tensor([0, 1]), torch.empty(2, 0)), torch.zeros(2))
    # Odds of 3 : 1 become 9 : 1 under one context and 1 : 1 under the other.
    assert terms["diagnosis"].item() == pytest.approx(-(math.log(0.7) + math.log(0.3)) / 2)
    assert terms["cluster"].item() == pytest.approx(2 * math.sqrt(0.8), abs=1e-5)
    assert terms["prototype"].item() == pytest.approx(3 * (math.sqrt(0.8) + 1 - math.sqrt(0.4) + math.sqrt(0.4)) / 2)
    # After scaling, the first coordinates are ±0.6√2. The negative pairs' squared error is 1.44, and 0 in the second.
    assert terms["information"].item() == pytest.approx(5 * 1.44 / 2 / 2)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, (0.9 + 0.5) / 2), ({"model__backdoor": False}, 0.75), ({"model__shared_prototypes": True}, (0.9 + 0.75) / 2)],
)
def test_ablations_change_the_contexts(overrides, expected):
    assert build_two_class_model(**overrides).compute_probabilities(tensor([[1.0, 3]]).log())[
        0, 0
    ].item() == pytest.approx(expected)


def test_compute_diagnostics_gives_purity_and_diversity():
    latents = tensor([[1.0, 0], [1, 0], [-1, 0], [-1, 0]])
    values = tensor([[0.0, 1], [0, 1], [0, 1], [1, 0]])
    output = ModelOutput(values, intermediates={"causal": latents, "spurious": latents})
    diagnostics = build_two_class_model().compute_diagnostics(output, Targets(tensor([0, 0, 1, 1]), torch.empty(4, 0)))
    assert diagnostics["purity"] == pytest.approx((2 / 3 + 1) / 2)
    assert diagnostics["div"] == pytest.approx(math.log(2))


def test_each_prediction_follows_from_the_distances_and_the_dictionary(causalproto_model, lesion_files):
    weights = {
        key: value.float().numpy() for key, value in load_file(causalproto_model / "weights.safetensors").items()
    }
    entries = weights["dictionary"] / np.linalg.norm(weights["dictionary"], axis=1, keepdims=True)
    contexts = np.exp(entries @ weights["context.weight"].T)
    for result in skinray.load(causalproto_model).predict(sorted(lesion_files.rglob("*.jpg"))[:40]):
        terms = np.exp([-item.value for item in result.evidence])
        prototype_classes = np.array([item.name.split(": ")[0] for item in result.evidence])
        odds = np.array([terms[prototype_classes == name].sum() for name in result.probabilities]) * contexts
        expected = (odds / odds.sum(1, keepdims=True)).mean(0) * np.exp(weights["class_shifts"])
        assert list(result.probabilities.values()) == pytest.approx(expected / expected.sum(), abs=1e-5)
        assert [item.contribution for item in result.evidence] == pytest.approx(terms / terms.sum(), abs=1e-5)
        for item in filter(lambda item: item.heatmap, result.evidence):
            cosine = 1 - (item.value / weights["sharpness"]) ** 2 / 2
            assert np.mean(item.heatmap) == pytest.approx(cosine, abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [("causalproto", {}), pytest.param("causalproto-paper", {"train__epochs": 1}, marks=pytest.mark.slow)],
)
def test_each_prototype_is_the_embedding_of_the_training_image_it_names(make_model, lesions, recipe, overrides):
    scorer = skinray.load(make_model(recipe, **overrides))
    rows = {row["id"]: row for row in lesions.read_table("train", ["id", "label", "image"]).to_pylist()}
    image_ids = scorer.manifest.prototypes
    assert len(set(image_ids)) == len(image_ids) == 9
    for index, result in enumerate(scorer.predict(rows[image_id]["image"] for image_id in image_ids)):
        item = result.evidence[index]
        assert item.name == f"{rows[image_ids[index]]['label']}: {image_ids[index]}"
        assert item.value < 0.02
        prototype_image = scorer.prototype_image(item.name)
        original = decode_image(rows[image_ids[index]]["image"], prototype_image.width).pixels
        assert np.abs(np.array(prototype_image, float) - original).mean() < 3
