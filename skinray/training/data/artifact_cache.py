"""Caches what runs with the same encoder have in common: its weights, pooled features and shortcut statistics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from skinray import storage
from skinray.devices import Tensors
from skinray.training.checkpoint import read_tensor_groups, write_tensor_groups
from skinray.training.distributed import DistributedContext

_TENSOR_GROUP = "kept"  # this name is stored


class CacheEntry(NamedTuple):
    tensors: Tensors
    metadata: Any = None  # stored as JSON


@dataclass(frozen=True)
class ArtifactCache:
    uri_prefix: str
    distributed: DistributedContext

    def get_or_compute(self, name: str, compute_entry: Callable[[], CacheEntry]) -> CacheEntry:
        """Return the entry `name` on the training device. If it is not stored, every rank calls `compute_entry`."""
        uri = f"{self.uri_prefix}-{name}.safetensors"
        if self.distributed.broadcast_object(storage.exists(uri)):
            groups, metadata = read_tensor_groups(uri)
            tensors = groups[_TENSOR_GROUP]
        else:
            tensors, metadata = compute_entry()
            if self.distributed.is_main_process:
                write_tensor_groups(uri, {_TENSOR_GROUP: tensors}, metadata)
        return CacheEntry({key: tensor.to(self.distributed.device) for key, tensor in tensors.items()}, metadata)
