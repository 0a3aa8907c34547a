"""Random access to a split's cached activations. Each tensor has the shape [views, rows, ...]."""

from typing import Protocol

import numpy as np
import safetensors
import torch
from torch import Tensor

from skinray.devices import copy_to_device
from skinray.models import Activations, concatenate_tensors


class FeatureStore(Protocol):
    view_count: int

    def read_rows(self, views: Tensor, indices: Tensor) -> Activations:
        """Return, on the training device, view `views[i]` of row `indices[i]` for each i."""


class InMemoryFeatureStore:
    """Holds `tensors` on the training device."""

    def __init__(self, tensors: Activations) -> None:
        self._tensors = tensors
        first_tensor = next(iter(tensors.values()))
        self._device = first_tensor.device
        self.view_count = len(first_tensor)

    def read_rows(self, views: Tensor, indices: Tensor) -> Activations:
        views, indices = copy_to_device(torch.stack([views, indices]), self._device)
        return {name: tensor[views, indices] for name, tensor in self._tensors.items()}


class DiskFeatureStore:
    """Reads rows on demand from the files at `paths`, so that memory does not grow with the dataset."""

    def __init__(self, paths: list[str], row_counts: list[int], device: torch.device) -> None:
        self._paths = paths
        self._device = device
        self._first_indices = np.cumsum([0, *row_counts])
        with safetensors.safe_open(paths[0], "pt") as file:
            self.view_count: int = file.get_slice(file.keys()[0]).get_shape()[0]

    def read_rows(self, views: Tensor, indices: Tensor) -> Activations:
        rows = []
        for view, index in zip(views.tolist(), indices.tolist(), strict=True):
            file_index = int(self._first_indices.searchsorted(index, side="right")) - 1
            offset = index - int(self._first_indices[file_index])
            with safetensors.safe_open(self._paths[file_index], "pt") as file:
                names = file.keys()
                rows.append({name: file.get_slice(name)[view : view + 1, offset] for name in names})
        return {name: copy_to_device(tensor, self._device) for name, tensor in concatenate_tensors(rows).items()}
