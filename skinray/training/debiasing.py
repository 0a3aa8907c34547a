"""Shortcut mitigation, by two methods that need no artefact labels.

Artefact noise: known artefacts are drawn on a few images, and the change in their features is added to every batch.
Shortcut discovery: the training images are split into two clusters by their border features, and if the clusters
predict the class, the logits are adjusted for them.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from torch import Tensor

from skinray.config import Recipe
from skinray.datasets import ARTEFACTS, Dataset, get_evenly_spaced_indices
from skinray.inference import decode_images
from skinray.models import Model
from skinray.training.data.artifact_cache import ArtifactCache, CacheEntry
from skinray.training.data.loader import BatchLoader
from skinray.training.data.pooling import pool_image_features

ARTEFACT_IMAGE_COUNT = 64
RIDGE_PENALTY = 0.3
REFINEMENT_STEP_COUNT = 15
MIN_SEPARATION = 4.0
"""In standard deviations. The two halves of a unimodal distribution stay below it."""
MIN_COUNTEREXAMPLE_COUNT = 5
"""Only images that contradict a shortcut can train against it. With none, the feature may be the lesion itself."""


@dataclass(frozen=True)
class ShortcutMitigation:
    """Applies the recipe's `shortcuts` section to a training loader."""

    recipe: Recipe
    dataset: Dataset
    model: Model
    artifact_cache: ArtifactCache

    def adjust_for_shortcut(self, loader: BatchLoader) -> tuple[BatchLoader, list[str]]:
        """Return `loader` with the logit offsets of a discovered shortcut and a note on it, or unchanged with none."""
        if not self.recipe.shortcuts.discover or not len(self.model.backbone.frozen_stages):
            return loader, []
        entry = self.artifact_cache.get_or_compute("borders", partial(self._compute_border_features, loader))
        labels = loader.targets.labels.cpu()
        classes = self.model.label_space.classes
        malignant_indices = [index for index, name in enumerate(classes) if name in self.dataset.summary.malignant]
        min_agreement = self.recipe.shortcuts.agreement
        cluster_mask = find_shortcut(entry.tensors["border"].cpu(), labels, malignant_indices, min_agreement)
        cluster_mask = loader.distributed.broadcast_object(cluster_mask)
        if cluster_mask is None:
            return loader, []
        offsets = compute_shortcut_offsets(cluster_mask, labels).to(loader.distributed.device)
        return replace(loader, shortcut_offsets=offsets), [self._describe_shortcut(cluster_mask, labels)]

    def add_artefact_noise(self, loader: BatchLoader) -> BatchLoader:
        """Return `loader` with noise made of known artefacts' feature changes, if it has pooled features."""
        strength = self.recipe.shortcuts.artefacts
        if not (strength and loader.has_pooled_features):
            return loader
        entry = self.artifact_cache.get_or_compute("artefacts", partial(self._compute_artefact_differences, loader))
        return replace(loader, feature_noise=strength * entry.tensors["differences"])

    def _compute_border_features(self, loader: BatchLoader) -> CacheEntry:
        if loader.online_augmentation:
            encode_pixels = partial(self.model.backbone.forward_frozen_stages, spatial=False, border=True)
            loader = replace(loader, online_augmentation=loader.online_augmentation._replace(encode=encode_pixels))
        return CacheEntry(loader.encode_dataset(lambda activations: {"border": activations["border"]}))

    def _compute_artefact_differences(self, loader: BatchLoader) -> CacheEntry:
        indices = get_evenly_spaced_indices(self.dataset.count_rows("train"), ARTEFACT_IMAGE_COUNT)
        chunks = self.dataset.iter_images("train", indices)
        pixels = torch.cat([decode_images(chunk, self.recipe.model.image_size) for chunk in chunks])
        pool_features = partial(pool_image_features, self.model.backbone, distributed=loader.distributed, tta=False)
        clean_features = pool_features(pixels)
        differences = [pool_features(altered_pixels) - clean_features for altered_pixels in apply_artefacts(pixels)]
        return CacheEntry({"differences": torch.cat(differences)[:, None]})

    def _describe_shortcut(self, cluster_mask: Tensor, labels: Tensor) -> str:
        def format_example_ids(mask: Tensor) -> str:
            return ", ".join(self.dataset.read_ids("train", mask.nonzero()[:3, 0].tolist()))

        fractions = ", ".join(
            f"{cluster_mask[labels == index].float().mean():.0%} of {name}"
            for index, name in enumerate(self.model.label_space.classes)
        )
        return (
            f"A shortcut was found and adjusted for: {fractions} training images have one kind of border"
            f" ({format_example_ids(cluster_mask)}), and the rest another ({format_example_ids(~cluster_mask)})."
        )


def apply_artefacts(pixels: Tensor) -> Tensor:
    """Return [artefacts + 1, images, side, side, 3]: `pixels` with each known artefact, and re-encoded as JPEG."""
    rng = np.random.default_rng(0)
    transforms = [*ARTEFACTS.values(), _reencode_as_jpeg]
    return torch.from_numpy(np.array([[transform(image, rng) for image in pixels.numpy()] for transform in transforms]))


def _reencode_as_jpeg(image: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    buffer = io.BytesIO()
    blurred = Image.fromarray(image).filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.5)))
    blurred.save(buffer, "JPEG", quality=int(rng.integers(85, 97)))
    return np.array(Image.open(buffer))


def find_shortcut(
    border_features: Tensor, labels: Tensor, malignant_indices: Sequence[int], min_agreement: float
) -> Tensor | None:
    """Return a mask of the images in a cluster of `border_features` that predicts `labels`, or None if there is none.

    The cluster must contain at least `min_agreement` of some classes' images, and exclude as many of the others'.
    From an initial split by label, a ridge regression reassigns the images by their leave-one-out scores. That
    converges to the best separated split nearby, which is the artefact's and not the class's.
    """
    stds = border_features.double().std(0)
    features = (border_features.double() - border_features.mean(0)) / stds.clamp_min(0.25 * stds.mean() + 1e-6)
    penalty = RIDGE_PENALTY * len(features) * torch.eye(features.shape[1])
    projection = features @ torch.linalg.inv(features.T @ features + penalty)
    leverages = (projection * features).sum(1)

    def refine_split(mask: Tensor) -> tuple[Tensor, float]:
        """Return the converged mask, and the separation of its clusters in standard deviations."""
        for _ in range(REFINEMENT_STEP_COUNT):
            targets = mask.double() - mask.double().mean()
            scores = (features @ (projection.T @ targets) - leverages * targets) / (1 - leverages)
            mask = scores > (scores[mask].mean() + scores[~mask].mean()) / 2
        if min(int(mask.sum()), int((~mask).sum())) < 2:
            return mask, 0.0
        pooled_std = ((scores[mask].var() + scores[~mask].var()) / 2).sqrt()
        return mask, float((scores[mask].mean() - scores[~mask].mean()) / pooled_std)

    initial_masks = [torch.isin(labels, torch.tensor(malignant_indices, dtype=torch.long))]
    initial_masks += [labels == label for label in torch.unique(labels)]
    candidates: list[tuple[float, Tensor]] = []
    for mask, separation in map(refine_split, initial_masks):
        # Whether most of each image's class is in the cluster.
        majority_mask = (torch.bincount(labels, mask.double()) / torch.bincount(labels) > 0.5)[labels]
        agreement = float(torch.minimum(mask[majority_mask].double().mean(), (~mask[~majority_mask]).double().mean()))
        has_counterexamples = (mask != majority_mask).sum() >= MIN_COUNTEREXAMPLE_COUNT
        if separation >= MIN_SEPARATION and agreement >= min_agreement and has_counterexamples:
            candidates.append((agreement, mask))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def compute_shortcut_offsets(cluster_mask: Tensor, labels: Tensor) -> Tensor:
    """Return log P(image's cluster | class), [images, C]. Added to the logits, it makes the cluster uninformative."""
    counts = F.one_hot(cluster_mask.long(), 2).T.float() @ F.one_hot(labels).float() + 0.5
    return (counts / counts.sum(0)).log()[cluster_mask.long()]
