"""A linear layer on pooled features, whose outputs decompose exactly over the regions."""

import torch.nn.functional as F
from torch import Tensor, nn


class PooledLinear(nn.Linear):
    def reset_parameters(self) -> None:
        """Initialize to zero. On standardized features, random weights only add noise that training must remove."""
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward_without_bias(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight)

    def compute_activation_maps(self, regions: Tensor) -> Tensor:
        """Return maps [B, outputs, R] of `regions` [B, R, F]. The mean of each is the output without its bias."""
        return self.forward_without_bias(regions).mT

    def scale_outputs(self, factor: float) -> None:
        self.weight.data *= factor
        self.bias.data *= factor


def mask_to_class(class_scores: Tensor, class_indices: Tensor) -> Tensor:
    """Return `class_scores` [B, C] with zero in every column but that of each row's class in `class_indices` [B]."""
    return class_scores * F.one_hot(class_indices, class_scores.shape[1])


def get_class_score_names(classes: list[str]) -> list[str]:
    """Return the evidence names of the scores of `classes`."""
    return [f"image features for {name}" for name in classes]
