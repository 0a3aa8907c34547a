"""The inputs and outputs of models.

Shapes: B images, C classes, E evidence items, G cells along a side of the heatmap grid, F feature channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from skinray.devices import Tensors

UNLABELLED = -100
"""The class index of an image with no label. It is the default `ignore_index` of torch's losses."""


@dataclass(frozen=True)
class LabelSpace:
    """A model's classes, with their display titles and numbers of training images, and its concepts."""

    classes: list[str]
    titles: list[str]
    class_counts: list[int]
    concepts: list[str]


class Targets(NamedTuple):
    labels: Tensor  # [B] class indices
    concepts: Tensor  # [B, concepts]: 0, 1, or NaN where unknown

    def select_rows(self, indices: Tensor) -> "Targets":
        return Targets(self.labels[indices], self.concepts[indices])

    def to(self, device: torch.device) -> "Targets":
        return Targets(self.labels.to(device), self.concepts.to(device))


@dataclass(frozen=True)
class ModelOutput:
    """The result of a forward pass. Every tensor has one row per image."""

    values: Tensor
    """[B, E]: the value of each evidence item."""
    concept_logits: Tensor | None = None
    """[B, concepts], if the model detects concepts."""
    intermediates: Tensors = field(default_factory=dict)
    """Tensors that only the model itself reads, for its losses and diagnostics."""

    def to_dict(self) -> Tensors:
        """Return the tensors in one flat dict, as collectives and CUDA graphs need them."""
        concept_logits = {} if self.concept_logits is None else {"concept_logits": self.concept_logits}
        return {"values": self.values, **concept_logits, **self.intermediates}

    @classmethod
    def from_dict(cls, tensors: Tensors) -> Self:
        """Return the output whose `to_dict` is `tensors`."""
        intermediates = dict(tensors)
        return cls(intermediates.pop("values"), intermediates.pop("concept_logits", None), intermediates)

    @classmethod
    def concatenate(cls, outputs: Sequence[Self]) -> Self:
        return cls.from_dict(concatenate_tensors([output.to_dict() for output in outputs]))

    def select_rows(self, indices: Tensor) -> Self:
        return self.from_dict({name: tensor[indices] for name, tensor in self.to_dict().items()})


class HeatmapOutput(NamedTuple):
    """The result of `Model.forward_with_heatmaps`."""

    output: ModelOutput
    heatmaps: Tensor  # [B, E, G, G]
    pooled_features: Tensor  # [B, F], standardized


def concatenate_tensors(batches: Sequence[Tensors]) -> Tensors:
    """Concatenate the tensors of each name in `batches` along their first dimension."""
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
