"""Pooled backbone features, for standardization and for training a head on a frozen encoder."""

import torch
from torch import Tensor

from skinray.datasets import get_evenly_spaced_indices
from skinray.devices import Tensors, get_inference_batch_size
from skinray.models import Activations, Backbone, is_spatial
from skinray.training.data.loader import BatchLoader
from skinray.training.distributed import DistributedContext

MAX_STANDARDIZATION_ROWS = 1024


def pool_cached_features(
    backbone: Backbone, loader: BatchLoader, view_count: int, indices: Tensor | None = None
) -> Tensor:
    """Return the unstandardized features [`view_count`, rows, 1, F] of `loader`'s rows at `indices`, or of all."""

    def pool_features(activations: Activations) -> Tensors:
        features = backbone.forward_trainable_stages(activations, is_spatial(activations))
        return {"features": features.mean(1, keepdim=True)}

    return torch.stack([loader.encode_dataset(pool_features, view, indices)["features"] for view in range(view_count)])


@torch.no_grad()
def pool_image_features(backbone: Backbone, pixels: Tensor, distributed: DistributedContext, tta: bool) -> Tensor:
    """Return the unstandardized features [images, F] of `pixels`. With `tta`, they are those that inference uses."""
    encode_pixels = backbone.forward_with_tta if tta else backbone.forward_frozen_stages
    batch_features = []
    for batch in torch.split(pixels, get_inference_batch_size(distributed.device) * distributed.world_size):
        activations = encode_pixels(distributed.get_local_shard(batch).to(distributed.device), False)
        features = backbone.forward_trainable_stages(activations, spatial=False)[:, 0]
        batch_features.append(distributed.all_gather_with_grad({"features": features}, len(batch))["features"])
    return torch.cat(batch_features)


def fit_standardization(backbone: Backbone, train_loader: BatchLoader) -> None:
    """Fit the standardization of `backbone` to the unaugmented training images, or to a sample if a stage must run."""
    indices = None
    if not train_loader.has_pooled_features:
        indices = torch.tensor(get_evenly_spaced_indices(len(train_loader), MAX_STANDARDIZATION_ROWS))
    backbone.fit_standardization(pool_cached_features(backbone, train_loader, 1, indices)[0, :, 0])
