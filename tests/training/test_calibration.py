import pytest
import torch

from skinray.config import load_recipe
from skinray.metrics import compute_calibration_error
from skinray.models import LabelSpace, build_model
from skinray.training import calibrate_model

UNIFORM_PRIOR = [1 / 3] * 3


@torch.no_grad()
def test_calibrate_model_recovers_the_temperature_of_an_overconfident_model():
    settings = load_recipe("blackbox", {"model.backbone": "test_resnet"}).model
    model = build_model(settings, LabelSpace(["a", "b", "c"], ["a", "b", "c"], [50] * 3, []), pretrained=False)
    model.head.weight.fill_(1)
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(6000, 3, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]

    calibrate_model(model, 3 * logits, labels, UNIFORM_PRIOR)

    def compute_error(values):
        return compute_calibration_error(labels.numpy(), model.compute_probabilities(values).numpy(), UNIFORM_PRIOR)

    inverse_temperature = model.head.weight[0, 0].item()
    assert inverse_temperature == pytest.approx(1 / 3, abs=0.03)
    assert compute_error(3 * logits) > 0.1
    assert compute_error(3 * inverse_temperature * logits) < 0.03
