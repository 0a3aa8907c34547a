"""The collective operations of data-parallel training. With one process, each is the identity."""

import math
from dataclasses import dataclass
from typing import Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from skinray.devices import Tensors

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_process_group(cls, device: torch.device) -> Self:
        """Return the context of the default process group, or of this process alone if there is none."""
        return cls(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls(device)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_local_shard(self, batch: Tensor) -> Tensor:
        """Return this rank's rows of `batch`. If they do not divide evenly, the last row is repeated as padding."""
        shard_size = math.ceil(len(batch) / self.world_size)
        indices = torch.arange(self.rank * shard_size, (self.rank + 1) * shard_size)
        return batch[indices.clamp_max(len(batch) - 1)]

    def all_gather_with_grad(self, local_tensors: Tensors, row_count: int) -> Tensors:
        """Return the tensors of a whole batch of `row_count` rows, given each rank's `local_tensors` for its shard.

        Every rank then computes the same loss, and so has the full gradient for its own rows. That gradient is scaled
        by the world size here, since DDP divides by it.
        """
        if self.world_size == 1:
            return local_tensors
        local = torch.cat([tensor.flatten(1) for tensor in local_tensors.values()], dim=1)
        shards = [torch.empty_like(local) for _ in range(self.world_size)]
        dist.all_gather(shards, local.detach())
        shards[self.rank] = local.detach() + self.world_size * (local - local.detach())
        widths = [tensor[0].numel() for tensor in local_tensors.values()]
        columns = torch.split(torch.cat(shards)[:row_count], widths, dim=1)
        return {
            name: column.reshape(row_count, *tensor.shape[1:])
            for (name, tensor), column in zip(local_tensors.items(), columns, strict=True)
        }

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_object(self, value: T) -> T:
        """Return the main process's `value`."""
        return self.all_gather_object(value)[0]

    def barrier(self) -> None:
        if self.world_size > 1:
            dist.barrier()
