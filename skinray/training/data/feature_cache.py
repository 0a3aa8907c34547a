"""Caches the frozen stages' output for a few seeded views of each image, in one file per shard.

With `augment.fresh`, or when no stage is frozen, the files hold decoded pixels, and each batch is augmented online.
"""

import tempfile
import zlib
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import safetensors.torch
import torch

from skinray import storage
from skinray.config import Recipe
from skinray.datasets import Dataset, read_shard_images
from skinray.devices import get_inference_batch_size
from skinray.inference import decode_images
from skinray.models import Activations, Backbone, concatenate_tensors
from skinray.training.callbacks import TrainerCallback
from skinray.training.data.augmentation import augment_batch, sample_augmentation_parameters
from skinray.training.data.cache_keys import caches_pixels, compute_cache_directory_key
from skinray.training.data.feature_store import DiskFeatureStore, FeatureStore, InMemoryFeatureStore
from skinray.training.distributed import DistributedContext

ShardStream = Iterable[tuple[str, list[bytes]]]
"""The URI and the encoded images of each shard that one worker processes."""

CACHED_SPLITS = ("train", "val")
"""The splits that training reads."""

# A larger split is read from disk.
MAX_RESIDENT_BYTES = 2**29
MAX_RESIDENT_GPU_MEMORY_FRACTION = 1 / 16


class FeatureCache:
    """The cache directory under `root_uri` for one dataset and backbone. With `spatial`, it stores every region."""

    def __init__(self, root_uri: str, recipe: Recipe, dataset: Dataset, backbone: Backbone, spatial: bool) -> None:
        self._recipe = recipe
        self._dataset = dataset
        self._backbone = backbone
        self._spatial = spatial
        self._download_directory: tempfile.TemporaryDirectory[str] | None = None
        self.stores_pixels = caches_pixels(recipe, backbone)
        self.uri = storage.join(root_uri, compute_cache_directory_key(recipe, dataset.summary.id, backbone, spatial))

    def fill(
        self,
        splits: Sequence[str],
        distributed: DistributedContext,
        callback: TrainerCallback,
        shard_stream: ShardStream | None = None,
    ) -> None:
        """Compute the missing files of `splits`. Without a `shard_stream`, each rank reads its own shards."""
        shard_uris = [uri for split in splits for uri in self._dataset.get_shard_uris(split)]
        missing_uris = distributed.broadcast_object(self._find_missing_shards(shard_uris))
        if not missing_uris:
            return
        if shard_stream is None:
            local_uris = missing_uris[distributed.rank :: distributed.world_size]
            shard_stream = ((uri, read_shard_images(uri)) for uri in local_uris)
        pending_uris = set(missing_uris)
        completed_count = len(shard_uris) - len(missing_uris)
        for shard_uri, encoded_images in shard_stream:
            if shard_uri in pending_uris:
                activations = self._encode_shard(shard_uri, encoded_images, distributed.device)
                storage.write_bytes(self._get_file_uri(shard_uri), safetensors.torch.save(activations))
                completed_count += distributed.world_size  # an estimate: all ranks work at about the same rate
                callback.on_progress("features", min(completed_count / len(shard_uris), 1))
        distributed.barrier()

    def open_split(self, split: str, device: torch.device) -> FeatureStore:
        """Return the cached activations of `split`: in the memory of `device` if they are small, or else on disk."""
        paths = [self._download_if_remote(self._get_file_uri(uri)) for uri in self._dataset.get_shard_uris(split)]
        row_counts = self._dataset.get_shard_sizes(split)
        if sum(Path(path).stat().st_size for path in paths) > _get_max_resident_bytes(device):
            return DiskFeatureStore(paths, row_counts, device)
        # One shard at a time, since concatenating them would take twice the memory.
        tensors: Activations = {}
        for path, (start, stop) in zip(paths, pairwise(accumulate(row_counts, initial=0)), strict=True):
            for name, shard in safetensors.torch.load_file(path).items():
                if name not in tensors:
                    tensors[name] = shard.new_empty(len(shard), sum(row_counts), *shard.shape[2:], device=device)
                tensors[name][:, start:stop] = shard
        return InMemoryFeatureStore(tensors)

    def _get_file_uri(self, shard_uri: str) -> str:
        return storage.join(self.uri, f"{storage.get_name(shard_uri)}.safetensors")

    def _find_missing_shards(self, shard_uris: list[str]) -> list[str]:
        file_names = set(storage.list_names(self.uri))
        return [uri for uri in shard_uris if storage.get_name(self._get_file_uri(uri)) not in file_names]

    def _encode_shard(self, shard_uri: str, encoded_images: list[bytes], device: torch.device) -> Activations:
        """Return the tensors [views, rows, ...] of one shard's file, on the CPU."""
        pixels = decode_images(encoded_images, self._recipe.model.image_size)
        if self.stores_pixels:
            return {"state": pixels[None]}
        settings = self._recipe.augment
        batch_size = get_inference_batch_size(device)
        pixel_batches = torch.split(pixels.to(device), batch_size)
        # Not the recipe's seed, so that runs that differ only in their seed share the cache.
        generator = torch.Generator().manual_seed(zlib.crc32(storage.get_name(shard_uri).encode()))
        view_count = settings.views if shard_uri in self._dataset.get_shard_uris("train") else 1
        views = []
        for view in range(view_count):
            parameter_batches = torch.split(sample_augmentation_parameters(len(pixels), generator), batch_size)
            batch_activations = []
            for batch, parameters in zip(pixel_batches, parameter_batches, strict=True):
                view_pixels = augment_batch(batch, parameters, settings) if view else batch
                batch_activations.append(self._backbone.forward_frozen_stages(view_pixels, self._spatial, border=True))
            activations = concatenate_tensors(batch_activations)
            if self._spatial and "features" in activations:
                activations["features"] = activations["features"].to(self._backbone.precision)
            views.append({name: tensor[None].contiguous().cpu() for name, tensor in activations.items()})
        return concatenate_tensors(views)

    def _download_if_remote(self, uri: str) -> str:
        """Return a local path with the content of `uri`. A downloaded copy lasts as long as this object."""
        if storage.is_local(uri):
            return uri
        self._download_directory = self._download_directory or tempfile.TemporaryDirectory(prefix="skinray-cache-")
        path = Path(self._download_directory.name, storage.get_name(uri))
        path.write_bytes(storage.read_bytes(uri))
        return str(path)


def _get_max_resident_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return MAX_RESIDENT_GPU_MEMORY_FRACTION * float(torch.cuda.get_device_properties(device).total_memory)
    return MAX_RESIDENT_BYTES
