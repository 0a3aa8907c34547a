"""CausalProto's equations and loss terms. Latents and prototypes lie on the unit sphere."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MARGIN = 1.0
ASSIGNMENT_TEMPERATURE = 0.1


def compute_distances(latents: Tensor, prototypes: Tensor) -> Tensor:
    """Return Euclidean distances [B, prototypes]. The lower bound keeps the gradient finite at distance zero."""
    return (2 - 2 * latents @ prototypes.T).clamp_min(1e-8).sqrt()


def compute_class_logits(scaled_distances: Tensor, class_mask: Tensor) -> Tensor:
    """Return the logarithm of Eq. 4's numerator. `class_mask` [C, prototypes] marks each class's prototypes."""
    return (-scaled_distances)[:, None].masked_fill(~class_mask, -math.inf).logsumexp(2)


def apply_backdoor_adjustment(logits: Tensor, contexts: Tensor) -> Tensor:
    """Return the logarithm of Eq. 7, where each dictionary entry adds its row of `contexts` [M, C] to `logits`."""
    return (logits[:, None] + contexts).log_softmax(2).logsumexp(1) - math.log(len(contexts))


def prototype_loss(distances: Tensor, same_class_mask: Tensor) -> Tensor:
    """Return L_proto: the distance to the class's nearest prototype, plus a hinge on the nearest of another class."""
    nearest_positive = distances.masked_fill(~same_class_mask, math.inf).amin(1)
    nearest_negative = distances.masked_fill(same_class_mask, math.inf).amin(1)
    return (nearest_positive + F.relu(MARGIN - nearest_negative)).mean()


def cluster_loss(distances: Tensor) -> Tensor:
    """Return L_cluster: the distance to the nearest dictionary entry, plus the KL of the entries' usage to uniform."""
    usage = (-distances / ASSIGNMENT_TEMPERATURE).softmax(1).mean(0)
    entropy: Tensor = torch.special.entr(usage).sum()
    return distances.amin(1).mean() + math.log(len(usage)) - entropy
