"""The keys under which tensors are stored, and hashing and loading of state dicts.

Keys are stored in bundles, checkpoints and caches, and are hashed into model ids, so they can never change. A module
whose attribute has another name than its key calls `register_stored_names`. Its `state_dict` and `load_state_dict`
then use the stored keys, so no caller has to translate them.
"""

import hashlib
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from skinray.devices import Tensors

# By module: attribute name to stored name.
STORED_NAMES = {
    "backbone": {
        "feature_mean": "centre",
        "feature_std": "spread",
        "frozen_stages": "frozen",
        "trainable_stages": "tuned",
    },
    "float32_stem": {"stem": "start", "blocks": "rest"},
    "causalproto": {
        "source_indices": "source_rows",
        "inverse_temperature": "sharpness",
        "class_biases": "class_shifts",
    },
    "mica": {"concept_queries": "queries"},
    "alignment": {"token_mask": "owners"},
    "ood_detector": {"feature_mean": "centre", "principal_components": "directions", "threshold": "limit"},
}
OOD_DETECTOR_PREFIX = "familiarity."
"""The prefix of the out-of-distribution detector's keys in a bundle's weights file."""

_FROZEN_STAGES_INFIX = "backbone.frozen."
_TRAINABLE_STAGES_INFIX = "backbone.tuned."


def register_stored_names(module: nn.Module, table_key: str) -> None:
    """Make the state dict of `module` use the names in `STORED_NAMES[table_key]`."""
    to_stored = STORED_NAMES[table_key]
    to_attribute = {stored_name: attribute for attribute, stored_name in to_stored.items()}
    module.register_state_dict_post_hook(partial(_rename_keys, to_stored))  # type: ignore[no-untyped-call]
    module.register_load_state_dict_pre_hook(partial(_rename_keys, to_attribute))  # type: ignore[no-untyped-call]


def _rename_keys(new_names: Mapping[str, str], module: nn.Module, state: Tensors, prefix: str, *_: object) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        name, separator, suffix = key.removeprefix(prefix).partition(".")
        if name in new_names:
            state[prefix + new_names[name] + separator + suffix] = state.pop(key)


def is_backbone_stage_key(key: str) -> bool:
    """Return whether `key` names a tensor of a backbone's frozen or trainable stages."""
    return _FROZEN_STAGES_INFIX in key or _TRAINABLE_STAGES_INFIX in key


def copy_trainable_state(module: nn.Module, prefixes: tuple[str, ...] = ("",)) -> Tensors:
    """Return CPU copies of the tensors under `prefixes`, except those of frozen backbone stages."""
    return {
        key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in module.state_dict().items()
        if _is_trainable_key(key, prefixes)
    }


def load_trainable_state(module: nn.Module, state: Tensors, prefixes: tuple[str, ...] = ("",)) -> None:
    """Load what `copy_trainable_state` returned for `prefixes`. A missing or unknown key raises `RuntimeError`."""
    unchanged = {key: tensor for key, tensor in module.state_dict().items() if not _is_trainable_key(key, prefixes)}
    module.load_state_dict(unchanged | state)


def _is_trainable_key(key: str, prefixes: tuple[str, ...]) -> bool:
    return key.startswith(prefixes) and _FROZEN_STAGES_INFIX not in key


def hash_state_dict(state: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the keys, types, shapes and contents of `state`, in hexadecimal."""
    digest = hashlib.sha256()
    for key, tensor in sorted(state.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
