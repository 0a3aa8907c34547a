"""A stage's state at the end of an epoch, in one safetensors file.

No random number generator is saved, since each epoch derives its seeds from its number.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import nn

from skinray import storage
from skinray.devices import Tensors
from skinray.models import copy_trainable_state, load_trainable_state
from skinray.training.history import EpochResult

# These names are stored.
_METADATA_KEY = "facts"
_CURRENT_WEIGHTS_GROUP = "now"
_BEST_WEIGHTS_GROUP = "best"


@dataclass
class TrainingState:
    """The completed epochs of a stage, and the weights after the best one."""

    history: list[EpochResult] = field(default_factory=list)
    best_weights: Tensors = field(default_factory=dict)

    @property
    def best_epoch(self) -> EpochResult:
        """The epoch with the highest score. A tie goes to the latest, which has trained longest."""
        return max(reversed(self.history), key=lambda epoch: epoch.score)


def save_checkpoint(
    uri: str, module: nn.Module, optimizers: Sequence[torch.optim.Optimizer], state: TrainingState
) -> None:
    """Write the trainable weights of `module`, the state of `optimizers` and `state` to `uri`."""
    groups = {_CURRENT_WEIGHTS_GROUP: copy_trainable_state(module), _BEST_WEIGHTS_GROUP: state.best_weights}
    for optimizer_index, optimizer in enumerate(optimizers):
        for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
            groups[f"{optimizer_index}/{parameter_index}"] = parameter_state
    write_tensor_groups(uri, groups, [epoch.to_json() for epoch in state.history])


def load_checkpoint(uri: str, module: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> TrainingState:
    """Load the checkpoint at `uri` into `module` and `optimizers`, and return its training state."""
    groups, history = read_tensor_groups(uri)
    load_trainable_state(module, groups[_CURRENT_WEIGHTS_GROUP])
    for optimizer_index, optimizer in enumerate(optimizers):
        prefix = f"{optimizer_index}/"
        state = {int(name.removeprefix(prefix)): group for name, group in groups.items() if name.startswith(prefix)}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        # Fused optimizers need each moment in the memory format of its parameter, which may be channels-last.
        for parameter, moments in optimizer.state.items():
            for name, moment in moments.items():
                if moment.dim() == 4:
                    moments[name] = torch.empty_like(parameter).copy_(moment)
    return TrainingState([EpochResult.from_json(epoch) for epoch in history], groups[_BEST_WEIGHTS_GROUP])


def write_tensor_groups(uri: str, groups: dict[str, Tensors], metadata: Any) -> None:
    """Write named `groups` of tensors, and `metadata` as JSON, to one safetensors file at `uri`."""
    tensors = {
        f"{group_name}/{name}": tensor.contiguous()
        for group_name, group in groups.items()
        for name, tensor in group.items()
    }
    tensors[_METADATA_KEY] = torch.frombuffer(bytearray(json.dumps(metadata).encode()), dtype=torch.uint8)
    storage.write_bytes(uri, safetensors.torch.save(tensors))


def read_tensor_groups(uri: str) -> tuple[dict[str, Tensors], Any]:
    """Return the groups and the metadata that `write_tensor_groups` wrote to `uri`."""
    tensors = safetensors.torch.load(storage.read_bytes(uri))
    metadata = json.loads(tensors.pop(_METADATA_KEY).numpy().tobytes())
    groups: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        group_name, _, name = key.rpartition("/")
        groups.setdefault(group_name, {})[name] = tensor
    return groups, metadata
