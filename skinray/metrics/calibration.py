"""Calibration error, and class-conditional conformal prediction sets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from skinray.metrics.classification import Labels, Probabilities

BIN_COUNT = 10


class ReliabilityBins(NamedTuple):
    """The non-empty bins of a reliability diagram, by ascending confidence."""

    confidence: NDArray[np.floating]
    accuracy: NDArray[np.floating]
    fraction: NDArray[np.floating]


def compute_reliability_bins(labels: Labels, probabilities: Probabilities, prior: Sequence[float]) -> ReliabilityBins:
    """Bin the images by confidence, weighted so that the classes have the proportions of `prior`."""
    weights = np.asarray(prior)[labels] / np.bincount(labels)[labels]
    confidence = probabilities.max(1)
    is_correct = probabilities.argmax(1) == labels
    _, bins = np.unique(np.minimum(confidence * BIN_COUNT, BIN_COUNT - 1).astype(int), return_inverse=True)
    bin_weights = np.bincount(bins, weights)
    return ReliabilityBins(
        confidence=np.bincount(bins, weights * confidence) / bin_weights,
        accuracy=np.bincount(bins, weights * is_correct) / bin_weights,
        fraction=bin_weights / weights.sum(),
    )


def compute_calibration_error(labels: Labels, probabilities: Probabilities, prior: Sequence[float]) -> float:
    """Return the expected absolute difference between confidence and accuracy under `prior`."""
    bins = compute_reliability_bins(labels, probabilities, prior)
    return float(np.abs(bins.confidence - bins.accuracy) @ bins.fraction)


def compute_conformal_thresholds(labels: Labels, probabilities: Probabilities, coverage: float) -> list[float]:
    """Return, for each class, the probability that a fraction `coverage` of its images reach.

    The threshold is 0 for a class with too few images to estimate it.
    """
    thresholds = []
    for class_index, column in enumerate(probabilities.T):
        scores = np.sort(column[labels == class_index])
        rank = math.floor((len(scores) + 1) * (1 - coverage) + 1e-9)
        thresholds.append(float(scores[rank - 1]) if rank else 0.0)
    return thresholds


def select_prediction_set(probabilities: Sequence[float], thresholds: Sequence[float]) -> list[int]:
    """Return one image's most probable class index, then those that reach `thresholds`, by descending probability."""
    diagnosis, *others = sorted(range(len(probabilities)), key=lambda index: -probabilities[index])
    return [diagnosis, *(index for index in others if probabilities[index] >= thresholds[index])]
