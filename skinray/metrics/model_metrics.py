"""The scalar metrics of a model's outputs, as training, export and evaluation record them."""

from typing import cast

import torch

from skinray.metrics.classification import Metrics, compute_concept_metrics, compute_diagnosis_metrics, compute_mean
from skinray.models import ModelOutput, Objective, Targets


@torch.no_grad()
def compute_metrics(objective: Objective, output: ModelOutput, targets: Targets) -> Metrics:
    """Return the diagnosis metrics, mean concept metrics and diagnostics that `output` of `objective` allows."""
    metrics: Metrics = {}
    probabilities = objective.get_class_probabilities(output)
    if probabilities is not None:
        metrics |= cast(Metrics, compute_diagnosis_metrics(targets.labels.cpu().numpy(), probabilities.cpu().numpy()))
    if output.concept_logits is not None:
        concepts = compute_concept_metrics(targets.concepts.cpu().numpy(), output.concept_logits.cpu().numpy())
        metrics["concept_auc"] = compute_mean(concept["auc"] for concept in concepts)
        metrics["concept_accuracy"] = compute_mean(concept["accuracy"] for concept in concepts)
        metrics["concept_f1"] = compute_mean(concept["f1"] for concept in concepts)
    return metrics | objective.compute_diagnostics(output, targets)
