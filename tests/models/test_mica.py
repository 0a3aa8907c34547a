import numpy as np
import pytest
import torch

import skinray
from skinray.datasets import draw_lesion
from skinray.errors import InputError
from skinray.models.mica.explanation import format_bottleneck_explanation

IMAGES = [draw_lesion(seed, 96).image for seed in range(20)]


@pytest.fixture(scope="module")
def scorer(mica_model):
    return skinray.load(mica_model)


@pytest.mark.parametrize("overrides", [{}, {"model__bottleneck": False}])
def test_contributions_plus_bias_equal_the_logit(make_model, overrides):
    scorer = skinray.load(make_model("mica", **overrides))
    for result in scorer.predict(IMAGES):
        logits = scorer.model.compute_logits(torch.tensor([[item.value for item in result.evidence]]))[0]
        assert logits.softmax(0).max().item() == pytest.approx(result.confidence)
        total = sum(item.contribution for item in result.evidence) + scorer.biases[result.diagnosis]
        assert total == pytest.approx(logits.max().item(), abs=1e-5)


def test_intervene_changes_the_diagnosis_without_the_encoder(mica_model):
    scorer = skinray.load(mica_model)
    result = scorer.predict(IMAGES[0])[0]
    del scorer.model.backbone
    assert scorer.intervene(result, {})["probabilities"] == pytest.approx(result.probabilities)

    corrected = scorer.intervene(result, {"Blue-whitish veil": True, "pale network": False})
    values = {item.name: item.value for item in result.evidence} | {"blue-whitish veil": 1, "pale network": 0}
    odds = {
        name: np.exp(scorer.biases[name] + sum(weights[concept] * value for concept, value in values.items()))
        for name, weights in scorer.weights.items()
    }
    assert corrected["probabilities"] == pytest.approx(
        {name: value / sum(odds.values()) for name, value in odds.items()}
    )
    assert {item.name: item.value for item in corrected["evidence"]} == values


def test_intervene_rejects_an_invalid_correction(scorer, make_model, causalproto_model):
    result = scorer.predict(IMAGES[0])[0]
    with pytest.raises(InputError, match="no concept freckles"):
        scorer.intervene(result, {"freckles": True})
    with pytest.raises(InputError, match="true or false"):
        scorer.intervene(result, {"pale network": "no"})
    with pytest.raises(InputError, match="need a value"):
        scorer.intervene({"pale network": 0.5}, {})
    with pytest.raises(InputError, match="no bottleneck"):
        skinray.load(make_model("mica", model__bottleneck=False)).intervene(result, {})
    with pytest.raises(InputError, match="only MICA"):
        skinray.load(causalproto_model).intervene(result, {})


def test_edit_weight_saves_a_new_model_with_its_own_metrics(scorer, mica_model, tmp_path):
    original_weights = scorer.weights
    scorer.edit_weight("pale network", "nevus", 500, out=tmp_path / "edited")
    edited = skinray.load(tmp_path / "edited")
    assert edited.manifest.id != scorer.manifest.id
    assert edited.weights == original_weights | {"nevus": original_weights["nevus"] | {"pale network": 500}}
    assert {result.diagnosis for result in edited.predict(IMAGES)} == {"nevus"}
    assert edited.manifest.metrics["balanced_accuracy"] == pytest.approx(1 / 3)
    assert scorer.weights == skinray.load(mica_model).weights == original_weights
    with pytest.raises(InputError, match="not empty"):
        scorer.edit_weight("pale network", "nevus", 1, out=mica_model)


def test_format_bottleneck_explanation_cites_present_possible_and_absent_concepts():
    concepts = ["streaks", "veil", "a network", "dots"]
    weights = torch.tensor([1.0, 1, -1, -2])

    def format_values(*values):
        contributions = torch.tensor(values) * weights
        return format_bottleneck_explanation(
            "melanoma", concepts, weights.tolist(), list(values), contributions.tolist()
        )

    assert format_values(1, 0.5, 0.5, 0) == "Melanoma, because of streaks (50%) and veil (25%), despite a network."
    assert format_values(0.3, 0, 0, 0) == "Melanoma, because of possible streaks (100%)."
    assert format_values(0.01, 0, 0, 0) == "Melanoma, because there is little sign of dots or a network."
