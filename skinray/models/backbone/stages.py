"""Splits a timm network into four consecutive stages, each of which can be frozen and have its features extracted."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import timm
import torch
from timm import models
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from skinray.config import BACKBONE_STAGE_COUNT, EncoderSettings
from skinray.errors import InputError
from skinray.models.state_dict import register_stored_names

_FAMILIES = (models.ResNet, models.ConvNeXt, models.EfficientNet, models.SwinTransformer, models.VisionTransformer)


class Stages(NamedTuple):
    modules: list[nn.Module]
    channels: list[int]
    reductions: list[int]
    to_feature_map: Callable[[Tensor], Tensor]  # reshapes a stage's output to [images, channels, rows, columns]
    pixel_mean: tuple[float, ...]
    pixel_std: tuple[float, ...]
    supports_any_input_size: bool


class Float32Stem(nn.Module):
    """A ResNet's first stage, whose `stem` (through the first block) runs in float32 at any precision of its `blocks`.

    The first block takes small differences of large activations. Rounding there causes three quarters of bfloat16's
    total error.
    """

    def __init__(self, stem: nn.Module, blocks: nn.Module) -> None:
        super().__init__()
        self.stem = stem
        self.blocks = blocks
        register_stored_names(self, "float32_stem")

    def forward(self, pixels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, enabled=False):
            state = self.stem(pixels)
        output: Tensor = self.blocks(state.to(next(self.blocks.parameters(), state).dtype))
        return output


def load_stages(settings: EncoderSettings, pretrained: bool) -> Stages:
    """Create the timm network `settings.backbone` and return its stages."""
    network = _create_network(settings, pretrained)
    if isinstance(network, models.VisionTransformer):
        last_block_indices = [
            len(network.blocks) * (index + 1) // BACKBONE_STAGE_COUNT - 1 for index in range(BACKBONE_STAGE_COUNT)
        ]
        feature_info: list[Any] = [network.feature_info[index] for index in last_block_indices]
        modules, to_feature_map = _split_vision_transformer(network)
    else:
        feature_info = network.feature_info[-BACKBONE_STAGE_COUNT:]
        modules = list(_split_after(network, [info["module"] for info in feature_info]))
        is_channels_last = isinstance(network, models.SwinTransformer)
        to_feature_map = (lambda state: state.permute(0, 3, 1, 2)) if is_channels_last else (lambda state: state)
    if isinstance(network, models.ResNet):
        for stage in modules[: BACKBONE_STAGE_COUNT - settings.tuned_stages]:
            _fold_batch_norms(stage)
        *stem_layers, blocks = modules[0].children()
        first_block, *other_blocks = blocks.children()
        modules[0] = Float32Stem(nn.Sequential(*stem_layers, first_block), nn.Sequential(*other_blocks))
    reductions = [info["reduction"] for info in feature_info]
    if settings.image_size % reductions[0]:
        raise InputError(
            f"model.image_size is {settings.image_size}, and must be a multiple of {reductions[0]}"
            f" for {settings.backbone}"
        )
    return Stages(
        modules=modules,
        channels=[info["num_chs"] for info in feature_info],
        reductions=reductions,
        to_feature_map=to_feature_map,
        pixel_mean=network.pretrained_cfg["mean"],
        pixel_std=network.pretrained_cfg["std"],
        supports_any_input_size=not isinstance(network, models.SwinTransformer | models.VisionTransformer),
    )


def _create_network(settings: EncoderSettings, pretrained: bool) -> Any:
    name = settings.backbone
    if not timm.is_model(name):
        raise InputError(f"model.backbone: timm has no model named {name}")
    try:
        # A transformer is built for one input size, to which its position embeddings are resampled on loading.
        has_fixed_input_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
        options: dict[str, Any] = {"img_size": settings.image_size} if has_fixed_input_size else {}
        network = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except Exception as error:  # timm and the hub's client raise many unrelated types
        raise InputError(f"model.backbone: could not load {name}: {str(error).strip().splitlines()[0]}") from error
    if type(network) not in _FAMILIES:
        raise InputError(f"model.backbone: {name} is not a ResNet, ConvNeXt, EfficientNet, Swin or ViT (DINOv2)")
    return network.eval()


def _split_after(network: nn.Module, last_layer_paths: list[str]) -> Iterator[nn.Module]:
    """Yield the layers of `network` as sequences that end at each of `last_layer_paths`."""
    stage_layers: list[nn.Module] = []
    for name, child in network.named_children():
        layers_by_path = {name: child}
        if any(path.startswith(f"{name}.") for path in last_layer_paths):
            layers_by_path = {f"{name}.{layer_name}": layer for layer_name, layer in child.named_children()}
        for path, layer in layers_by_path.items():
            stage_layers.append(layer)
            if path in last_layer_paths:
                yield nn.Sequential(*stage_layers)
                stage_layers = []


def _split_vision_transformer(network: Any) -> tuple[list[nn.Module], Callable[[Tensor], Tensor]]:
    """Return the blocks of `network` as equal stages, and the function that turns their tokens into a feature map."""
    blocks = list(network.blocks)
    boundaries = [len(blocks) * index // BACKBONE_STAGE_COUNT for index in range(BACKBONE_STAGE_COUNT + 1)]
    stages = [blocks[start:stop] for start, stop in pairwise(boundaries)]
    stages[-1].append(network.norm)
    # Without these, the network only embeds patches and positions.
    network.blocks = nn.Identity()
    network.norm = nn.Identity()
    network.fc_norm = nn.Identity()
    network.global_pool = ""
    stages[0].insert(0, network)
    prefix_token_count = network.num_prefix_tokens
    grid_shape = network.patch_embed.grid_size

    def to_feature_map(tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens[:, prefix_token_count:].mT, 2, grid_shape)

    return [nn.Sequential(*layers) for layers in stages], to_feature_map


def _fold_batch_norms(stage: nn.Module) -> None:
    """Fold each batch norm of a frozen ResNet `stage` into the convolution that directly precedes it."""
    for parent in list(stage.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv.eval(), norm.eval()))
                setattr(parent, norm_name, nn.Identity())
