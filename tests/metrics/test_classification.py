import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

from skinray.metrics import compute_class_metrics, compute_concept_metrics, compute_diagnosis_metrics
from skinray.models import UNLABELLED


@given(st.integers(0, 999), st.integers(3, 6))
def test_compute_diagnosis_metrics_agrees_with_scikit_learn(seed, class_count):
    generator = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(class_count), generator.integers(class_count, size=30)])
    counts = generator.integers(1, 4, (len(labels), class_count))  # few distinct values, so many ties
    probabilities = counts / counts.sum(1, keepdims=True)
    predicted = probabilities.argmax(1)
    assert compute_diagnosis_metrics(labels, probabilities) == pytest.approx(
        {
            "n": len(labels),
            "accuracy": sklearn.metrics.accuracy_score(labels, predicted),
            "balanced_accuracy": sklearn.metrics.balanced_accuracy_score(labels, predicted),
            "macro_f1": sklearn.metrics.f1_score(labels, predicted, average="macro"),
            "auc": sklearn.metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
        }
    )


def test_compute_diagnosis_metrics_skips_unlabelled_images_and_has_no_auc_for_one_class():
    probabilities = np.array([[0.9, 0.1], [0.2, 0.8], [0.2, 0.8]])
    metrics = compute_diagnosis_metrics(np.array([0, 0, UNLABELLED]), probabilities)
    assert metrics["n"] == 2
    assert metrics["auc"] is None


def test_compute_concept_metrics_skips_unlabelled_concepts():
    targets = np.array([[1, np.nan], [0, np.nan], [np.nan, np.nan]])
    logits = np.array([[2.0, 0], [1, 0], [9, 0]])
    assert compute_concept_metrics(targets, logits) == [
        {"positives": 1, "auc": 1, "accuracy": 0.5, "f1": pytest.approx(2 / 3)},
        {"positives": 0, "auc": None, "accuracy": None, "f1": None},
    ]


def test_compute_class_metrics_gives_each_row_of_the_confusion_matrix():
    probabilities = np.array([[0.95, 0.05], [0.95, 0.05], [0.35, 0.65], [0.35, 0.65]])
    is_covered = np.array([True, True, True, False])
    metrics = compute_class_metrics(["a", "b"], np.array([0, 0, 0, 1]), probabilities, is_covered)
    assert metrics["a"] == {"n": 3, "sensitivity": 2 / 3, "specificity": 1, "coverage": 1, "called": {"a": 2, "b": 1}}
    assert metrics["b"] == {"n": 1, "sensitivity": 1, "specificity": 2 / 3, "coverage": 0, "called": {"a": 0, "b": 1}}
