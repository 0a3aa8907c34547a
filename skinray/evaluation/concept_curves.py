"""How the diagnosis of a concept bottleneck responds to interventions on its concepts."""

from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from skinray.metrics import compute_diagnosis_metrics
from skinray.models import Model, Targets


class _CurveMetrics(TypedDict):
    accuracy: float
    balanced_accuracy: float | None
    auc: float | None


class ZeroingPoint(_CurveMetrics):
    threshold: float


class CorrectionPoint(_CurveMetrics):
    corrected: int


def compute_zeroing_curve(model: Model, values: Tensor, targets: Targets) -> list[ZeroingPoint]:
    """Return the metrics with the concept `values` above each threshold set to 0 (the MICA paper's Figure 3b)."""
    return [
        {"threshold": threshold, **_compute_curve_metrics(model, values.masked_fill(values > threshold, 0), targets)}
        for threshold in np.linspace(1, 0, 11).round(1).tolist()
    ]


def compute_correction_curve(model: Model, values: Tensor, targets: Targets) -> list[CorrectionPoint]:
    """Return the metrics as more of each image's concept `values` are set to their `targets`, least certain first."""
    is_unlabelled = targets.concepts.isnan()
    certainty = (values - 0.5).abs().masked_fill(is_unlabelled, torch.inf)
    ranks = certainty.argsort(dim=1, stable=True).argsort(1)
    curve: list[CorrectionPoint] = []
    for count in range(values.shape[1] + 1):
        corrected_values = values.where(is_unlabelled | (ranks >= count), targets.concepts)
        curve.append({"corrected": count, **_compute_curve_metrics(model, corrected_values, targets)})
    return curve


def _compute_curve_metrics(model: Model, values: Tensor, targets: Targets) -> _CurveMetrics:
    metrics = compute_diagnosis_metrics(targets.labels.cpu().numpy(), model.compute_probabilities(values).cpu().numpy())
    return _CurveMetrics(
        accuracy=metrics["accuracy"], balanced_accuracy=metrics["balanced_accuracy"], auc=metrics["auc"]
    )
