import numpy as np
import pytest

from skinray.metrics import compute_calibration_error, compute_conformal_thresholds, select_prediction_set


def test_compute_calibration_error_weights_images_to_the_prior():
    labels = np.array([0, 0, 0, 1])
    probabilities = np.array([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [0.35, 0.65]])
    assert compute_calibration_error(labels, probabilities, [0.75, 0.25]) == pytest.approx((0.05 + 0.15) / 2)
    # The last image now weighs as much as the other three, so its bin has weight 2/3 and accuracy 0.75.
    assert compute_calibration_error(labels, probabilities, [0.5, 0.5]) == pytest.approx(0.05 / 3 + 0.1 * 2 / 3)


def test_compute_conformal_thresholds_cover_each_class_and_always_include_a_rare_one():
    generator = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [2000, 2000, 8])
    thresholds = compute_conformal_thresholds(labels, generator.dirichlet([1, 3, 1], len(labels)), 0.9)
    assert (generator.dirichlet([1, 3, 1], 20_000) >= thresholds).mean(0) == pytest.approx([0.9, 0.9, 1], abs=0.02)


def test_select_prediction_set_starts_with_the_diagnosis_even_below_its_threshold():
    assert select_prediction_set([0.1, 0.5, 0.15, 0.25], [0.1, 0.9, 0.2, 0.2]) == [1, 3, 0]
