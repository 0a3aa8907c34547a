"""Turns cached views into batches. Every rank samples the same batches, and reads only its shard of each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from skinray.config import AugmentSettings, OptimizationConfig
from skinray.devices import Tensors, copy_to_device, get_inference_batch_size
from skinray.models import Activations, ModelOutput, Objective, Targets, concatenate_tensors, is_spatial
from skinray.training.data.augmentation import augment_batch, get_view_size, sample_augmentation_parameters
from skinray.training.data.feature_store import FeatureStore, InMemoryFeatureStore
from skinray.training.data.sampler import compute_sampling_weights, sample_epoch_indices
from skinray.training.distributed import DistributedContext

POOLED_FEATURES_BATCH_SIZE = 4096


class Batch(NamedTuple):
    activations: Activations  # of this rank's shard
    targets: Targets  # of the whole batch
    logit_offsets: Tensor | None = None  # [B, C], of the whole batch

    def to_dict(self) -> Tensors:
        """Return the tensors in one flat dict, as a CUDA graph needs them."""
        logit_offsets = {} if self.logit_offsets is None else {"logit_offsets": self.logit_offsets}
        return self.activations | self.targets._asdict() | logit_offsets

    @classmethod
    def from_dict(cls, tensors: Tensors) -> "Batch":
        activations = dict(tensors)
        targets = Targets(activations.pop("labels"), activations.pop("concepts"))
        logit_offsets = activations.pop("logit_offsets", None)
        return cls(activations, targets, logit_offsets)


class OnlineAugmentation(NamedTuple):
    """How to augment cached pixels for each batch, and the function that runs the frozen stages on them."""

    settings: AugmentSettings
    encode: Callable[[Tensor], Activations]


@dataclass(frozen=True)
class BatchLoader:
    """The rows of one split."""

    store: FeatureStore
    targets: Targets
    distributed: DistributedContext
    online_augmentation: OnlineAugmentation | None = None
    """Set if `store` holds pixels."""
    shortcut_offsets: Tensor | None = None
    """[rows, C]: the logit offsets of a discovered shortcut."""
    feature_noise: Tensor | None = None
    """[samples, 1, F]: each sampled row's pooled features get one of these, times a standard normal number."""

    def __len__(self) -> int:
        return len(self.targets.labels)

    @property
    def has_pooled_features(self) -> bool:
        """Whether the store holds the backbone's final, pooled features, so that no stage has to run."""
        zero = torch.zeros(1, dtype=torch.long)
        activations = self.store.read_rows(zero, zero)
        return "state" not in activations and not is_spatial(activations)

    def count_batches(self, config: OptimizationConfig) -> int:
        return math.ceil(len(self) / config.batch_size)

    def iter_batches(
        self, config: OptimizationConfig, generator: torch.Generator, progress: float = 0.0
    ) -> Iterator[Batch]:
        """Yield an epoch's batches, `len(self)` samples in all. `progress` in [0, 1] sets the size of online views."""
        epoch_indices = sample_epoch_indices(compute_sampling_weights(self.targets.labels, config.balance), generator)
        for indices in epoch_indices.tensor_split(self.count_batches(config)):
            views = torch.randint(self.store.view_count, indices.shape, generator=generator)
            activations = self._read_local_shard(views, indices, generator, progress)
            if self.feature_noise is not None:
                noise_indices = self._copy_local_shard(
                    torch.randint(len(self.feature_noise), indices.shape, generator=generator)
                )
                noise_scales = self._copy_local_shard(torch.randn(len(indices), 1, 1, generator=generator))
                activations["features"] = activations["features"] + noise_scales * self.feature_noise[noise_indices]
            device_indices = copy_to_device(indices, self.distributed.device)
            logit_offsets = None if self.shortcut_offsets is None else self.shortcut_offsets[device_indices]
            yield Batch(activations, self.targets.select_rows(device_indices), logit_offsets)

    @torch.no_grad()
    def encode_dataset(
        self, encode: Callable[[Activations], Tensors], view: int = 0, indices: Tensor | None = None
    ) -> Tensors:
        """Return, on every rank, `encode` of the rows at `indices`, or of all rows. View 0 is unaugmented."""
        batch_size = get_inference_batch_size(self.distributed.device) * self.distributed.world_size
        if self.has_pooled_features:
            batch_size = POOLED_FEATURES_BATCH_SIZE
        generator = torch.Generator().manual_seed(view) if view else None
        batch_results = []
        for batch_indices in torch.split(torch.arange(len(self)) if indices is None else indices, batch_size):
            views = torch.full_like(batch_indices, view % self.store.view_count)
            activations = self._read_local_shard(views, batch_indices, generator)
            batch_results.append(self.distributed.all_gather_with_grad(encode(activations), len(batch_indices)))
        return concatenate_tensors(batch_results)

    def compute_output(self, objective: Objective) -> ModelOutput:
        """Return, on every rank, the output of `objective` for each unaugmented row, in order."""
        return ModelOutput.from_dict(self.encode_dataset(lambda activations: objective(activations).to_dict()))

    def with_features(self, features: Tensor) -> Self:
        """Return a loader of the same rows that reads the pooled `features` [views, rows, 1, F]."""
        return replace(self, store=InMemoryFeatureStore({"features": features}), online_augmentation=None)

    def with_labels(self, labels: Tensor) -> Self:
        return replace(self, targets=self.targets._replace(labels=labels))

    def _copy_local_shard(self, batch: Tensor) -> Tensor:
        return copy_to_device(self.distributed.get_local_shard(batch), self.distributed.device)

    def _read_local_shard(
        self, views: Tensor, indices: Tensor, generator: torch.Generator | None, progress: float = 1.0
    ) -> Activations:
        """Return the activations of this rank's shard of a batch. Without a `generator`, pixels are not augmented."""
        get_local_shard = self.distributed.get_local_shard
        activations = self.store.read_rows(get_local_shard(views), get_local_shard(indices))
        if self.online_augmentation is None:
            return activations
        pixels = activations["state"]
        if generator is not None:
            settings = self.online_augmentation.settings
            parameters = get_local_shard(sample_augmentation_parameters(len(indices), generator))
            pixels = augment_batch(pixels, parameters, settings, get_view_size(settings, pixels.shape[1], progress))
        return self.online_augmentation.encode(pixels)
