"""MICA's equations and loss terms. T is the number of tokens of all concepts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def contrastive_loss(scores: Tensor, positive_mask: Tensor, temperature: float) -> Tensor:
    """Return the mean of Eq. 1 and 2, or Eq. 5. `scores` [B, B] has images in its rows and texts in its columns.

    `positive_mask` [B, B] is symmetric. An image with no positive, not even its own text, is excluded.
    """
    is_included = positive_mask.any(1)
    pair_mask = is_included[:, None] & is_included
    logits = (scores / temperature).masked_fill(~pair_mask, torch.finfo(scores.dtype).min / 4)
    log_likelihoods = (logits.log_softmax(1) + logits.log_softmax(0)).where(positive_mask, 0) / 2
    return -(log_likelihoods.sum(1) / positive_mask.sum(1).clamp_min(1)).sum() / is_included.sum().clamp_min(1)


def compute_attention(regions: Tensor, tokens: Tensor, tau2: float) -> Tensor:
    """Return Eq. 3: the attention [B, T, R] of `tokens`, normalized over `regions`."""
    return (F.normalize(tokens, dim=1) @ F.normalize(regions, dim=2).mT / tau2).softmax(2)


def compute_token_matching(similarities: Tensor, token_mask: Tensor, tau3: float) -> Tensor:
    """Return Eq. 4 for every pair of image and text, [B, B].

    `similarities` [B, T] has the cosine between each token and the regions that it attends to. `token_mask` [B, T]
    marks the tokens of each text.
    """
    return tau3 * (similarities / tau3)[:, None].masked_fill(~token_mask, -math.inf).logsumexp(2)


def concept_loss(logits: Tensor, concept_labels: Tensor) -> Tensor:
    """Return Eq. 7, which is also Eq. 9's first term: the mean cross-entropy of the `concept_labels` that are known."""
    is_known = ~concept_labels.isnan()
    losses = F.binary_cross_entropy_with_logits(logits, concept_labels.nan_to_num(), reduction="none")
    return (losses * is_known).sum() / is_known.sum().clamp_min(1)
