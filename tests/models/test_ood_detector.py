import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import skinray
from skinray.batch import score_archive
from skinray.datasets import draw_lesion
from skinray.evaluation import evaluate_model
from skinray.models import OodDetector
from tests.support.images import make_image


def test_ood_score_is_the_distance_from_the_training_subspace():
    generator = torch.Generator().manual_seed(0)
    training_features = torch.zeros(40, 9)
    training_features[:, 1:3] = torch.randn(40, 2, generator=generator)
    detector = OodDetector(8)
    detector.fit(training_features)
    pixels = torch.randint(256, (3, 32, 32, 3), generator=generator, dtype=torch.uint8)
    pixels[2] = 77
    features = torch.tensor([[50.0, 9, -9, 0, 0, 0, 0, 0, 0], [0, 1, 1, 3, 4, 0, 0, 0, 0], [0] * 9])
    ood_scores = detector(pixels, features)
    assert ood_scores.tolist() == pytest.approx([0, 5, np.inf], abs=1e-4)
    assert detector.get_abstention_reasons(ood_scores) == [None] * 3

    detector.fit_threshold(torch.tensor([1, 1, 1, np.inf]))
    inlier_reason, outlier_reason, blank_reason = detector.get_abstention_reasons(ood_scores)
    assert inlier_reason is None
    assert "2.78 times the threshold" in outlier_reason
    assert blank_reason == "the frame is blank"


@pytest.mark.slow
def test_ood_abstention_is_stored_and_counted_and_survives_an_edit(make_model, lesions, tmp_path):
    bundle = make_model("mica", abstain=True)
    archive = tmp_path / "archive"
    archive.mkdir()
    make_image(0).save(archive / "noise.jpg")
    Image.fromarray(draw_lesion(0, 96).image).save(archive / "skin.jpg", quality=95)
    assert score_archive(archive, bundle, tmp_path / "results").abstained == 1
    row = skinray.read_results(tmp_path / "results").set_index("status").loc["abstained"]
    assert row["uri"].endswith("noise.jpg")
    assert pd.isna(row["diagnosis"])
    assert "unlike" in row["error"]
    assert list(row["prediction_set"]) == lesions.summary.classes

    edited = skinray.load(bundle).edit_weight("pale network", "nevus", 1, out=tmp_path / "edited")
    assert edited.predict(make_image(0))[0].status == "abstained"
    assert evaluate_model(bundle, lesions.uri, tmp_path / "eval", "val")["abstained"] <= 0.05
