"""The contract of every model, tested through its bundle and the scorer."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import skinray
from skinray.errors import InputError
from skinray.evaluation import evaluate_model

MODELS = {
    "causalproto": ("causalproto", {}),
    "causalproto-paper": ("causalproto-paper", {"train__epochs": 1}),
    "causalproto-best": ("causalproto-best", {}),
    "causalproto-fast": ("causalproto-fast", {}),
    "blackbox": ("blackbox", {}),
    "mica": ("mica", {}),
    "mica-direct": ("mica", {"model__bottleneck": False}),
    "mica-paper": ("mica-paper", {"train__epochs": 1, "stage2__epochs": 2}),
}
# The other recipes fine-tune two or more stages.
QUICK_MODELS = {"causalproto", "blackbox", "mica", "mica-direct"}
MODEL_PARAMETERS = [pytest.param(name, marks=[] if name in QUICK_MODELS else pytest.mark.slow) for name in MODELS]


@pytest.fixture(params=MODEL_PARAMETERS, scope="module")
def bundle(request, make_model):
    recipe_name, overrides = MODELS[request.param]
    return make_model(recipe_name, **overrides)


@pytest.fixture(scope="module")
def scorer(bundle):
    return skinray.load(bundle)


@pytest.fixture(scope="module")
def files(lesion_files):
    return sorted(lesion_files.rglob("*.jpg"))[:11]


def get_probabilities(results):
    return np.array([list(result.probabilities.values()) for result in results])


def test_the_evidence_reproduces_the_probabilities(scorer, files):
    results = scorer.predict(files)
    values = torch.tensor([[item.value for item in result.evidence] for result in results])
    assert scorer.model.compute_probabilities(values).numpy() == pytest.approx(get_probabilities(results), abs=1e-6)
    assert get_probabilities(results).sum(1) == pytest.approx(1, abs=1e-5)
    for result in results:
        assert result.diagnosis == max(result.probabilities, key=result.probabilities.get) == result.prediction_set[0]
        assert result.explanation.lower().startswith(result.diagnosis)
        assert "synthetic" in result.explanation
        heatmaps = [np.array(item.heatmap) for item in result.evidence if item.heatmap]
        assert {heatmap.shape for heatmap in heatmaps} == {(scorer.model.backbone.grid_size,) * 2}


@torch.no_grad()
def test_forward_gives_the_output_of_forward_with_heatmaps(scorer):
    model = scorer.model
    pixels = torch.randint(256, (3, 64, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = model.forward_with_heatmaps(pixels, auxiliary=True).output
    actual = model(model.backbone.forward_with_tta(pixels, spatial=False))
    torch.testing.assert_close(actual.to_dict(), expected.to_dict(), atol=1e-3, rtol=1e-3)


def test_predict_depends_only_on_the_pixels(scorer, files):
    expected = get_probabilities(scorer.predict(files))
    inputs = [files[3], str(files[3]), files[3].read_bytes(), Image.open(files[3]), np.array(Image.open(files[3]))]
    for image in inputs:
        assert get_probabilities(scorer.predict(image))[0] == pytest.approx(expected[3], abs=2e-3)
    assert get_probabilities(scorer.predict(files[::-1]))[::-1] == pytest.approx(expected, abs=2e-3)


def test_predict_on_the_originals_agrees_with_evaluate_on_the_dataset(bundle, scorer, lesions, lesion_files, tmp_path):
    metrics = evaluate_model(bundle, lesions.uri, tmp_path, "val")
    assert {name: metrics[name] for name in scorer.manifest.metrics} == pytest.approx(scorer.manifest.metrics, abs=1e-4)
    predictions = pd.read_parquet(tmp_path / "predictions.parquet")
    originals = {path.stem: path for path in lesion_files.rglob("*.jpg")}
    results = scorer.predict(originals[name] for name in predictions["id"])
    stored = np.array([[probability for _, probability in pairs] for pairs in predictions["probabilities"]])
    assert get_probabilities(results) == pytest.approx(stored, abs=5e-3)
    assert len(predictions) == metrics["n"] == lesions.count_rows("val")


def test_predict_returns_an_error_result_at_the_index_of_an_unreadable_image(scorer, files):
    results = scorer.predict([files[0], b"not an image", files[1].read_bytes()[:900], files[2]])
    assert [result.status for result in results] == ["ok", "error", "error", "ok"]
    assert results[1].diagnosis is None
    assert results[1].error


def test_load_rejects_damaged_weights(bundle, tmp_path):
    weights = shutil.copytree(bundle, tmp_path / "copy") / "weights.safetensors"
    data = bytearray(weights.read_bytes())
    data[len(data) // 4 :] = bytes(len(data) - len(data) // 4)
    weights.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        skinray.load(weights.parent)


@pytest.mark.slow
def test_predict_needs_no_ray_no_network_and_no_text_encoder(mica_model, causalproto_model, files):
    script = """
import sys
def forbid_network(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(forbid_network)
import skinray
from skinray.evaluation import evaluate_model
from skinray.training import Trainer
for model in sys.argv[2:]:
    assert skinray.load(model).predict([sys.argv[1]])[0].status == "ok"
assert not {"ray", "transformers"} & set(sys.modules)
"""
    command = [sys.executable, "-c", script, files[0], mica_model, causalproto_model]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
