"""The backbone: uint8 pixels to standardized features, in two parts so that the frozen part's output can be cached.

Shapes: B images, R regions (the cells of a square grid over the frame, or 1 when pooled), F feature channels.
A `spatial` argument selects the grid, and otherwise the regions are pooled.
"""

import math
from contextlib import ExitStack
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skinray.config import BACKBONE_STAGE_COUNT, EncoderSettings
from skinray.devices import ExecutionMode
from skinray.models.backbone.onednn_fusion import fuse_stage, unfuse_stage
from skinray.models.backbone.stages import Float32Stem, load_stages
from skinray.models.state_dict import register_stored_names

Activations = dict[str, Tensor]
"""The output of the frozen stages. The feature cache stores these keys.

`state` is the next stage's input, if a stage remains. `features` [B, R, F] holds the features extracted so far, if any.
`border` holds the border features, if they were requested.
"""

_BORDER_GRID_SIZE = 7
_BORDER_STAGE_COUNT = 2
# The symmetries of a square: whether to transpose, and the axes to flip then. The first 2, 4 and 8 each form a group.
_TTA_TRANSFORMS = [(transpose, axes) for transpose in (False, True) for axes in ([], [1, 2], [1], [2])]


def is_spatial(activations: Activations) -> bool:
    """Return whether the features in `activations` have more than one region."""
    return "features" in activations and activations["features"].shape[1] > 1


class Backbone(nn.Module):
    """The region grid has the resolution of the stage at index `grid_stage`."""

    pixel_mean: Tensor
    pixel_std: Tensor
    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, settings: EncoderSettings, pretrained: bool, grid_stage: int = -1) -> None:
        super().__init__()
        stages = load_stages(settings, pretrained)
        frozen_count = BACKBONE_STAGE_COUNT - settings.tuned_stages
        self._first_feature_stage = BACKBONE_STAGE_COUNT - settings.feature_stages
        self._to_feature_map = stages.to_feature_map
        self._stage_channels = stages.channels[self._first_feature_stage :]
        self._tta_transforms = _TTA_TRANSFORMS[: settings.mirrors]
        self.supports_any_input_size = stages.supports_any_input_size
        self.feature_dim = sum(self._stage_channels)
        self.deep_feature_dim = sum(self._stage_channels[-2:])
        self.grid_size = math.ceil(settings.image_size / stages.reductions[grid_stage])
        self.execution_mode = ExecutionMode()
        # With weights rounded to bfloat16, the two precisions differ only in the rounding of activations.
        self.frozen_stages = nn.ModuleList(stages.modules[:frozen_count]).requires_grad_(False).bfloat16().float()
        self.trainable_stages = nn.ModuleList(stages.modules[frozen_count:])
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        self.register_buffer("pixel_mean", 255 * torch.tensor(stages.pixel_mean))
        self.register_buffer("pixel_std", 255 * torch.tensor(stages.pixel_std))
        self.register_buffer("feature_mean", torch.zeros(self.feature_dim))
        self.register_buffer("feature_std", torch.ones(self.feature_dim))
        register_stored_names(self, "backbone")

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, so that no result depends on the batch size or the number of workers."""
        return super().train(False)

    @property
    def device(self) -> torch.device:
        return self.feature_mean.device

    @property
    def precision(self) -> torch.dtype:
        return self.execution_mode.precision

    def set_execution_mode(self, mode: ExecutionMode) -> None:
        """Convert the stages that need no gradient to `mode`. The others keep float32 weights and use autocast."""
        self.execution_mode = mode
        for stage in [*self.frozen_stages, *self.trainable_stages]:
            unfuse_stage(stage)
            if not _requires_grad(stage):
                stage.to(mode.precision)
                if isinstance(stage, Float32Stem):
                    stage.stem.float()
                if mode.fused:
                    fuse_stage(stage)

    def freeze(self) -> None:
        """End the training of the trainable stages, and round their weights to bfloat16 as a bundle stores them."""
        self.trainable_stages.requires_grad_(False).bfloat16()
        self.set_execution_mode(self.execution_mode)

    def forward(self, activations: Activations, spatial: bool) -> Tensor:
        """Return the standardized features [B, R, F] for the `activations` of the frozen stages."""
        return (self.forward_trainable_stages(activations, spatial) - self.feature_mean) / self.feature_std

    @torch.no_grad()
    def forward_frozen_stages(self, pixels: Tensor, spatial: bool, border: bool = False) -> Activations:
        """Run the frozen stages on uint8 `pixels` [B, height, width, 3].

        `border` adds the first two stages' features of the frame's border. Their receptive fields are too small to
        reach the lesion in the centre.
        """
        border_features: list[Tensor] = []

        def collect_border_features(stage: nn.Module, inputs: object, state: Tensor) -> None:
            border_features.append(self._pool_border_features(state))

        with ExitStack() as hooks:
            for stage in list(self.frozen_stages)[: _BORDER_STAGE_COUNT if border else 0]:
                hooks.enter_context(stage.register_forward_hook(collect_border_features))
            activations = self._run_stages({"state": pixels}, self.frozen_stages, 0, spatial)
        return activations | ({"border": torch.cat(border_features, dim=1)} if border_features else {})

    def forward_trainable_stages(self, activations: Activations, spatial: bool) -> Tensor:
        """Run the trainable stages on `activations`, and return the features [B, R, F] before standardization."""
        use_autocast = self.precision != torch.float32 and _requires_grad(self.trainable_stages)
        with torch.autocast(self.device.type, self.precision, enabled=use_autocast):
            activations = self._run_stages(activations, self.trainable_stages, len(self.frozen_stages), spatial)
            return activations["features"].float()

    @torch.no_grad()
    def forward_with_tta(self, pixels: Tensor, spatial: bool) -> Activations:
        """Return the activations for inference on `pixels`, with flip test-time augmentation if `model.mirrors` > 1.

        Each region's features are then the mean over the flipped images, and the trainable stages have already run.
        """
        if len(self._tta_transforms) == 1:
            return self.forward_frozen_stages(pixels, spatial)
        feature_maps = []
        for transpose, axes in self._tta_transforms:
            flipped_pixels = (pixels.transpose(1, 2) if transpose else pixels).flip(axes).contiguous()
            activations = self.forward_frozen_stages(flipped_pixels, spatial=True)
            features = self.forward_trainable_stages(activations, spatial=True)
            feature_map = torch.unflatten(features, 1, (self.grid_size, self.grid_size)).flip(axes)
            feature_maps.append(feature_map.transpose(1, 2) if transpose else feature_map)
        regions = torch.stack(feature_maps).mean(0).flatten(1, 2)
        return {"features": regions if spatial else regions.mean(1, keepdim=True)}

    def fit_standardization(self, pooled_features: Tensor) -> None:
        """Set each channel's mean and standard deviation from the training `pooled_features` [images, F]."""
        self.feature_mean.copy_(pooled_features.mean(0))
        stds_by_stage = torch.split(pooled_features.std(0, correction=0), self._stage_channels)
        # The lower bound keeps a nearly constant channel from amplifying rounding noise.
        self.feature_std.copy_(torch.cat([stds.clamp_min(0.25 * stds.mean() + 1e-6) for stds in stds_by_stage]))

    def _run_stages(self, inputs: Activations, stages: nn.ModuleList, first_index: int, spatial: bool) -> Activations:
        if len(stages) == 0 or "state" not in inputs:
            return inputs
        state = inputs["state"]
        features = [inputs["features"].float()] if "features" in inputs else []
        for index, stage in enumerate(stages, first_index):
            if index == 0:
                state = ((state - self.pixel_mean) / self.pixel_std).permute(0, 3, 1, 2)
            elif index > self._first_feature_stage:
                # A stage's features are extracted on entering the next, so that the cache does not store them twice.
                features.append(self._pool_regions(state, spatial))
            state = stage(state if isinstance(stage, Float32Stem) else state.to(self.precision))
        if first_index + len(stages) == BACKBONE_STAGE_COUNT:
            return {"features": torch.cat([*features, self._pool_regions(state, spatial)], dim=2)}
        return {"state": state} | ({"features": torch.cat(features, dim=2)} if features else {})

    def _pool_border_features(self, state: Tensor) -> Tensor:
        cells = F.adaptive_avg_pool2d(self._to_feature_map(state).float(), _BORDER_GRID_SIZE)
        return (cells.sum((2, 3)) - cells[:, :, 1:-1, 1:-1].sum((2, 3))) / (4 * _BORDER_GRID_SIZE - 4)

    def _pool_regions(self, state: Tensor, spatial: bool) -> Tensor:
        """Return a stage's features [B, R, channels]. Pooling averages the regions, which makes heatmaps exact."""
        regions = F.adaptive_avg_pool2d(self._to_feature_map(state).float(), self.grid_size).flatten(2).mT
        return regions if spatial else regions.mean(1, keepdim=True)


def _requires_grad(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
