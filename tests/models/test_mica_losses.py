import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skinray.models import UNLABELLED, LabelSpace, ModelOutput, Targets, build_model
from skinray.models.mica import losses
from tests.support.recipes import build_alignment, build_tiny_recipe

tensor = torch.tensor
NAN = math.nan
LABEL_SPACE = LabelSpace(["a", "b"], ["a", "b"], [5, 5], ["x", "y"])


def build_mica(**overrides):
    torch.manual_seed(0)
    return build_model(build_tiny_recipe("mica", "unused", **overrides).model, LABEL_SPACE, pretrained=False).eval()


def test_contrastive_loss_averages_rows_and_columns():
    scores = 0.5 * tensor([[3.0, 1], [2, 2]]).log()
    by_rows = math.log(3 / 4) + math.log(2 / 4)
    by_columns = math.log(3 / 5) + math.log(2 / 3)
    loss = losses.contrastive_loss(scores, torch.eye(2, dtype=bool), 0.5)
    assert loss.item() == pytest.approx(-(by_rows + by_columns) / 4)


def test_contrastive_loss_averages_over_several_positives():
    loss = losses.contrastive_loss(tensor([[3.0, 1], [1, 3]]).log(), torch.ones(2, 2, dtype=bool), 1)
    assert loss.item() == pytest.approx(-(math.log(3 / 4) + math.log(1 / 4)) / 2)


def test_contrastive_loss_excludes_an_image_with_no_text():
    scores = torch.randn(3, 3, requires_grad=True)
    loss = losses.contrastive_loss(scores, tensor([True, True, False]).diag(), 0.2)
    assert loss.item() == pytest.approx(losses.contrastive_loss(scores[:2, :2], torch.eye(2, dtype=bool), 0.2).item())
    assert torch.autograd.grad(loss, scores)[0].isfinite().all()
    assert losses.contrastive_loss(scores, torch.zeros(3, 3, dtype=bool), 0.2).item() == 0


def test_concept_loss_skips_unknown_labels():
    loss = losses.concept_loss(tensor([[3.0, 4], [9, 1]]).log(), tensor([[1, 0], [NAN, 1]]))
    assert loss.item() == pytest.approx(-(math.log(3 / 4) + math.log(1 / 5) + math.log(1 / 2)) / 3)


def test_compute_losses_ignores_unlabelled_images_in_equation_9():
    model = build_mica(model__beta=2, model__true_concept_share=0).requires_grad_(False)
    model.diagnosis.weight.copy_(tensor([[2 * math.log(3), 0], [0, 0]]))
    output = ModelOutput(torch.full((2, 2), 0.5), concept_logits=torch.zeros(2, 2))
    terms = model.compute_losses(output, Targets(tensor([1, UNLABELLED]), torch.ones(2, 2)), torch.zeros(2))
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(
        {"concepts": math.log(2), "diagnosis": 2 * math.log(4)}
    )


def compute_reference_token_loss(regions, texts, tau2, tau3):
    def compute_matching_score(image, text):
        total = 0
        for token in text:
            weights = [math.exp(torch.cosine_similarity(region, token, dim=0) / tau2) for region in image]
            attended = sum(weight / sum(weights) * region for weight, region in zip(weights, image, strict=True))
            total += math.exp(torch.cosine_similarity(attended, token, dim=0) / tau3)
        return math.log(total**tau3)

    scores = [[math.exp(compute_matching_score(image, text) / tau2) for text in texts] for image in regions]
    by_image = sum(-math.log(row[i] / sum(row)) for i, row in enumerate(scores))
    by_text = sum(-math.log(row[i] / sum(other[i] for other in scores)) for i, row in enumerate(scores))
    return (by_image + by_text) / 2 / len(texts)


MODEL = build_mica(model__equal_texts_match=False, model__lambda2=3)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=4), st.integers(0, 99))
@torch.no_grad()
def test_the_batched_token_loss_equals_a_loop_over_the_equations(concepts, seed):
    torch.manual_seed(seed)
    alignment = build_alignment(MODEL, [torch.randn(count, 8) for count in (2, 3, 1)])
    features = torch.randn(len(concepts), 4, MODEL.backbone.feature_dim)
    targets = Targets(torch.zeros(len(concepts)), tensor(concepts).float())
    batched = alignment.compute_losses(alignment({"features": features}), targets, torch.zeros(()))["token"]

    x_tokens, y_tokens, no_concept_tokens = map(list, alignment.token_projection(alignment.tokens).split([2, 3, 1]))
    texts = [(x_tokens * has_x + y_tokens * has_y) or no_concept_tokens for has_x, has_y in concepts]
    expected = compute_reference_token_loss(alignment.region_projection(features), texts, tau2=0.2, tau3=0.1)
    assert batched.item() == pytest.approx(3 * expected, rel=1e-4)


def test_fit_cavs_gives_the_signed_distance_to_its_boundary():
    alignment = build_alignment(build_mica(model__latent_size=2), [torch.randn(2, 8) for _ in range(3)])
    # The first concept is present right of x = 0, and the second below y = 0. The unlabelled image must not count.
    points = tensor([[3.0, 3], [3, -3], [-3, 3], [-3, -3], [50, 70]])
    concepts = tensor([[1, 0], [1, 1], [0, 0], [0, 1], [NAN, NAN]])
    alignment.fit_cavs(points[:, None].expand(5, 2, 2), concepts)
    assert alignment.cavs.numpy() == pytest.approx(tensor([[1.0, 0], [0, -1]]).numpy(), abs=1e-3)
    assert alignment.cav_biases.tolist() == pytest.approx([0, 0], abs=1e-3)
