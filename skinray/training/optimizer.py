"""The optimizer's parameter groups and learning rate schedule."""

import math

import torch
from torch import nn

from skinray.config import OptimizationConfig
from skinray.models import Backbone, Objective


def get_trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the non-empty parameters of `module` that require a gradient, by name."""
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and parameter.numel()
    }


def build_optimizer(objective: Objective, config: OptimizationConfig, device: torch.device) -> torch.optim.Optimizer:
    """Return a fused optimizer with a group for each pair of peak learning rate and weight decay.

    Checkpoints index the optimizer's state by position, so the order of groups and parameters must not change.
    """
    backbones = [module for module in objective.children() if isinstance(module, Backbone)]
    backbone_parameters = {parameter for backbone in backbones for parameter in backbone.parameters()}
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in get_trainable_parameters(objective).items():
        has_decay = parameter.dim() > 1 and name not in objective.no_weight_decay()
        if parameter in backbone_parameters:
            peak_lr = config.backbone_learning_rate
        else:
            peak_lr = config.learning_rate if has_decay else config.bias_learning_rate
        groups.setdefault((peak_lr, config.weight_decay if has_decay else 0.0), []).append(parameter)
    optimizer_class = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    # `lr` is a tensor, so that it can change between replays of a CUDA graph.
    return optimizer_class(
        [
            {"params": parameters, "peak_lr": peak_lr, "lr": torch.zeros((), device=device), "weight_decay": decay}
            for (peak_lr, decay), parameters in groups.items()
        ],
        fused=True,
    )


def set_learning_rates(optimizer: torch.optim.Optimizer, progress: float, warmup_fraction: float) -> None:
    """Set each group's rate for `progress` in [0, 1]: a cosine decay, times a linear warm-up over `warmup_fraction`."""
    warmup_factor = min(progress / warmup_fraction, 1) if warmup_fraction else 1
    for group in optimizer.param_groups:
        group["lr"].fill_(group["peak_lr"] * warmup_factor * (1 + math.cos(math.pi * progress)) / 2)
