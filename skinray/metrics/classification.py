"""Metrics of diagnosis and of concept detection, computed from arrays."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np
import scipy
from numpy.typing import NDArray

Labels = NDArray[np.integer]
"""Class indices [images]. A negative index marks an image without a label."""

Probabilities = NDArray[np.floating]
"""Class probabilities [images, classes]."""

Metrics = dict[str, float | None]
"""Scalar metrics by name. Which names are present depends on the model."""


class DiagnosisMetrics(TypedDict):
    """Means over classes cover the classes that occur in the labels. `auc` is one-versus-rest."""

    n: int
    accuracy: float
    balanced_accuracy: float | None
    macro_f1: float | None
    auc: float | None


class ClassMetrics(TypedDict):
    """The metrics of one class. `called`, a stored key, is its row of the confusion matrix."""

    n: int
    sensitivity: float | None
    specificity: float | None
    coverage: float | None
    called: dict[str, int]


class ConceptMetrics(TypedDict):
    """The metrics of one concept, over the images in which it is labelled."""

    positives: int
    auc: float | None
    accuracy: float | None
    f1: float | None


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    defined_values = [value for value in values if value is not None]
    return sum(defined_values) / len(defined_values) if defined_values else None


def compute_diagnosis_metrics(labels: Labels, probabilities: Probabilities) -> DiagnosisMetrics:
    """Return the metrics of `probabilities` over the images that have `labels`."""
    probabilities = probabilities[labels >= 0]
    labels = labels[labels >= 0]
    predicted = probabilities.argmax(1)
    classes = np.unique(labels)
    return DiagnosisMetrics(
        n=len(labels),
        accuracy=float((predicted == labels).mean()),
        balanced_accuracy=compute_mean(_compute_rate(predicted[labels == index] == index) for index in classes),
        macro_f1=compute_mean(_compute_f1(labels == index, predicted == index) for index in classes),
        auc=compute_mean(_compute_auc(labels == index, probabilities[:, index]) for index in classes),
    )


def compute_class_metrics(
    classes: Sequence[str], labels: Labels, probabilities: Probabilities, is_covered: NDArray[np.bool_]
) -> dict[str, ClassMetrics]:
    """Return the metrics of each of `classes`. `is_covered` marks the images whose label is in their prediction set."""
    predicted = probabilities.argmax(1)
    metrics = {}
    for index, name in enumerate(classes):
        is_member = labels == index
        confusion_row = np.bincount(predicted[is_member], minlength=len(classes)).tolist()
        metrics[name] = ClassMetrics(
            n=int(is_member.sum()),
            sensitivity=_compute_rate(predicted[is_member] == index),
            specificity=_compute_rate(predicted[~is_member] != index),
            coverage=_compute_rate(is_covered[is_member]),
            called=dict(zip(classes, confusion_row, strict=True)),
        )
    return metrics


def compute_concept_metrics(targets: NDArray[np.floating], logits: NDArray[np.floating]) -> list[ConceptMetrics]:
    """Return the metrics of each column of `logits` [images, concepts]. `targets` are 0, 1, or NaN if unlabelled."""
    metrics = []
    for concept_targets, concept_logits in zip(targets.T, logits.T, strict=True):
        is_labelled = ~np.isnan(concept_targets)
        is_positive = concept_targets[is_labelled] == 1
        scores = concept_logits[is_labelled]
        metrics.append(
            ConceptMetrics(
                positives=int(is_positive.sum()),
                auc=_compute_auc(is_positive, scores),
                accuracy=_compute_rate(is_positive == (scores >= 0)),
                f1=_compute_f1(is_positive, scores >= 0),
            )
        )
    return metrics


def _compute_rate(flags: NDArray[np.bool_]) -> float | None:
    return float(flags.mean()) if len(flags) else None


def _compute_auc(is_positive: NDArray[np.bool_], scores: NDArray[np.floating]) -> float | None:
    """Return the area under the ROC curve of `scores`, as the Mann–Whitney statistic.

    scikit-learn's input validation would take longer than an epoch on cached features.
    """
    positive_count = int(is_positive.sum())
    negative_count = len(is_positive) - positive_count
    if not positive_count or not negative_count:
        return None
    rank_sum = scipy.stats.rankdata(scores)[is_positive].sum(dtype=float)
    return float(rank_sum - positive_count * (positive_count + 1) / 2) / (positive_count * negative_count)


def _compute_f1(is_positive: NDArray[np.bool_], is_predicted: NDArray[np.bool_]) -> float | None:
    total = int(is_positive.sum() + is_predicted.sum())
    return 2 * int((is_positive & is_predicted).sum()) / total if total else None
