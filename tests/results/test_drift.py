from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skinray.results import Drift, DriftAccumulator

MANIFEST = SimpleNamespace(classes=["a", "b"], diagnosed_shares=[0.75, 0.25], abstained_share=0.02)


@given(st.integers(0, 1000), st.sampled_from([5, 50, 500]), st.sampled_from([0, 0.5, 2]))
def test_feature_drift_is_the_shift_for_any_image_count(seed, image_count, shift):
    total = DriftAccumulator()
    for features in np.array_split(np.random.default_rng(seed).normal(shift, 1, (image_count, 1000)), 3):
        accumulator = DriftAccumulator()
        accumulator.update_features(features)
        total.merge(accumulator)
    assert total.compute_drift(MANIFEST).features == pytest.approx(shift, abs=0.45 / image_count**0.5)


def test_class_mix_and_abstention_drift_exclude_error_rows():
    accumulator = DriftAccumulator()
    assert accumulator.compute_drift(MANIFEST) == Drift()
    for status, diagnosis in [("ok", "a"), *[("ok", "b")] * 3, ("abstained", None), ("error", None)]:
        accumulator.update_diagnosis(status, diagnosis)
    expected = {"features": None, "class_mix": 0.5, "abstention": pytest.approx(0.18)}
    assert dict(accumulator.compute_drift(MANIFEST)) == expected
