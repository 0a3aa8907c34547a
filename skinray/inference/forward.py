"""The forward pass of a trained model on one batch.

Shapes: B images, C classes, E items of evidence, F feature channels.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from skinray.models import Model, ModelOutput, OodDetector


@dataclass(frozen=True)
class EvidenceOutputs:
    """What a model derives from its evidence values alone."""

    values: Tensor  # [B, E]
    probabilities: Tensor  # [B, C]
    contributions: Tensor  # [B, E], to each image's most probable class
    is_top_evidence: Tensor  # [B, E]: the items whose heatmap a result stores


@dataclass(frozen=True)
class BatchOutputs(EvidenceOutputs):
    """What a model derives from pixels."""

    heatmaps: Tensor  # [B, E, rows, columns]
    pooled_features: Tensor  # [B, F], standardised
    ood_scores: Tensor  # [B]


@torch.no_grad()
def forward_batch(
    model: Model, ood_detector: OodDetector, pixels: Tensor, auxiliary: bool = False
) -> tuple[BatchOutputs, ModelOutput]:
    """Run `model` and `ood_detector` on uint8 `pixels` [B, height, width, 3] that are on the model's device.

    Returns what results are built from, and the model's own output, which metrics read. `auxiliary` also runs the
    branches that no prediction depends on. Nothing here synchronizes with the host, so a CUDA graph can capture it.
    """
    output, heatmaps, pooled_features = model.forward_with_heatmaps(pixels, auxiliary)
    batch_outputs = BatchOutputs(
        **vars(compute_evidence_outputs(model, output.values)),
        heatmaps=heatmaps,
        pooled_features=pooled_features,
        ood_scores=ood_detector(pixels, pooled_features),
    )
    return batch_outputs, output


def compute_evidence_outputs(model: Model, values: Tensor) -> EvidenceOutputs:
    """Return the outputs of `model` for the evidence `values` [B, E]."""
    probabilities = model.compute_probabilities(values)
    contributions = model.compute_contributions(values, probabilities.argmax(1))
    return EvidenceOutputs(values, probabilities, contributions, model.select_top_evidence(values, contributions))
