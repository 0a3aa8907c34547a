"""Confidence intervals of the diagnosis metrics."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from skinray.metrics.classification import Labels, Probabilities, compute_diagnosis_metrics

RESAMPLE_COUNT = 500


def compute_bootstrap_intervals(
    labels: Labels, probabilities: Probabilities, groups: Sequence[str]
) -> dict[str, list[float]]:
    """Return the lower and upper bound of each defined metric's 95% bootstrap interval.

    Whole `groups` are resampled, because the images of one patient are not independent.
    """
    group_names, group_indices = np.unique(groups, return_inverse=True)
    group_count = len(group_names)
    generator = np.random.default_rng(0)
    samples = []
    for _ in range(RESAMPLE_COUNT):
        draw_counts = np.bincount(generator.integers(group_count, size=group_count), minlength=group_count)
        rows = np.repeat(np.arange(len(labels)), draw_counts[group_indices])
        samples.append(compute_diagnosis_metrics(labels[rows], probabilities[rows]))
    bounds = pd.DataFrame(samples, dtype=float).drop(columns="n").quantile([0.025, 0.975])
    return {str(name): column.tolist() for name, column in bounds.dropna(axis=1).items()}
