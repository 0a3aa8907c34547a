"""The distribution shift between a run's images and the model's training and validation images."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from skinray.bundle import Manifest


class Drift(BaseModel):
    """Each measure is 0 without a shift, and None if the run has no image to measure it on."""

    features: float | None = None
    """The root mean square shift of the backbone's channels, in standard deviations of the training images."""
    class_mix: float | None = None
    """The total variation distance between the run's diagnoses and those of the validation images."""
    abstention: float | None = None
    """The run's abstention rate minus that of the validation images."""


@dataclass
class DriftAccumulator:
    """The sufficient statistics of `Drift`, which can be merged across batches and workers."""

    diagnosis_counts: Counter[str | None] = field(default_factory=Counter)
    """Abstentions are counted under None."""
    feature_sum: NDArray[np.float64] | float = 0.0
    feature_count: int = 0

    def update_diagnosis(self, status: str, diagnosis: str | None) -> None:
        """Count one row, unless its `status` is `error`."""
        if status != "error":
            self.diagnosis_counts[diagnosis] += 1

    def update_features(self, features: NDArray[np.floating[Any]]) -> None:
        """Add the finite rows of the standardised `features` [images, channels]."""
        features = features[np.isfinite(features).all(1)]
        self.feature_sum = self.feature_sum + features.sum(0, dtype=np.float64)
        self.feature_count += len(features)

    def merge(self, other: "DriftAccumulator") -> None:
        """Add the statistics of `other`."""
        self.diagnosis_counts += other.diagnosis_counts
        self.feature_sum = self.feature_sum + other.feature_sum
        self.feature_count += other.feature_count

    def compute_drift(self, manifest: Manifest) -> Drift:
        """Return the drift from the reference statistics in `manifest`."""
        drift = Drift()
        if self.feature_count:
            mean_square = np.square(self.feature_sum / self.feature_count).mean()
            # Without any shift, the mean of n standardised images has an expected square of 1/n.
            drift.features = float(np.sqrt(max(mean_square - 1 / self.feature_count, 0)))
        row_count = self.diagnosis_counts.total()
        abstained_count = self.diagnosis_counts[None]
        if diagnosed_count := row_count - abstained_count:
            differences = (
                self.diagnosis_counts[name] / diagnosed_count - reference_fraction
                for name, reference_fraction in zip(manifest.classes, manifest.diagnosed_shares, strict=True)
            )
            drift.class_mix = sum(map(abs, differences)) / 2
        if row_count:
            drift.abstention = abstained_count / row_count - manifest.abstained_share
        return drift
