import numpy as np
import pytest

from skinray.metrics import compute_bootstrap_intervals


def test_compute_bootstrap_intervals_resamples_groups_not_images():
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=100)
    probabilities = generator.dirichlet([1, 1], 100)
    groups = np.arange(100).astype(str)
    lower, upper = compute_bootstrap_intervals(labels, probabilities, groups)["accuracy"]
    assert upper - lower == pytest.approx(2 * 1.96 * 0.05, abs=0.03)
    repeated = (np.repeat(array, 5, axis=0) for array in (labels, probabilities, groups))
    assert compute_bootstrap_intervals(*repeated)["accuracy"] == pytest.approx([lower, upper])
