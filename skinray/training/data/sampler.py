"""Class-balanced sampling, and the logit adjustment that corrects for it."""

import torch
from torch import Tensor

from skinray.models import UNLABELLED


def compute_sampling_weights(labels: Tensor, balance: float) -> Tensor:
    """Return each row's sampling probability, which is proportional to its class's size to the power -`balance`."""
    _, class_indices, class_counts = torch.unique(labels.cpu(), return_inverse=True, return_counts=True)
    weights: Tensor = class_counts.double()[class_indices] ** -balance
    return weights / weights.sum()


def sample_epoch_indices(weights: Tensor, generator: torch.Generator) -> Tensor:
    """Return `len(weights)` row indices in random order. Each row appears its expected number of times, rounded.

    This is systematic sampling. Independent draws would miss a third of the rows in each epoch.
    """
    row_count = len(weights)
    permutation = torch.randperm(row_count, generator=generator)
    quantiles = (torch.arange(row_count) + torch.rand(1, generator=generator, dtype=torch.double)) / row_count
    positions = torch.searchsorted(weights[permutation].cumsum(0), quantiles).clamp_max(row_count - 1)
    return permutation[positions][torch.randperm(row_count, generator=generator)]


def compute_prior_offsets(labels: Tensor, balance: float, prior: list[float]) -> Tensor:
    """Return the logit adjustment [C] with which a model learns probabilities under `prior`, at any `balance`."""
    labels = labels.cpu()
    is_labelled = labels != UNLABELLED
    weights = compute_sampling_weights(labels, balance)
    class_weights = torch.bincount(labels[is_labelled], weights[is_labelled], len(prior))
    return (class_weights / class_weights.sum()).float().log() - torch.tensor(prior).log()


def subsample_labels(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """Return `labels` with a random `fraction` of each class kept, at least one, and the others `UNLABELLED`."""
    labels = labels.clone()
    generator = torch.Generator().manual_seed(seed)
    for label in torch.unique(labels):
        indices = (labels == label).nonzero()[:, 0]
        kept_count = max(1, round(fraction * len(indices)))
        labels[indices[torch.randperm(len(indices), generator=generator)[kept_count:]]] = UNLABELLED
    return labels
