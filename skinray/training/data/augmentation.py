"""Batched augmentation on the training device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from skinray.config import AugmentSettings
from skinray.devices import copy_to_device

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_VIEW_SIZE_STEP = 32
# The number of parameters for flips, for the affine transform and for colour.
_PARAMETER_COUNTS = [3, 5, 6]


def sample_augmentation_parameters(image_count: int, generator: torch.Generator) -> Tensor:
    """Return one row of uniform random numbers in [-1, 1] for each of `image_count` images."""
    return torch.rand(image_count, sum(_PARAMETER_COUNTS), generator=generator) * 2 - 1


def get_view_size(settings: AugmentSettings, full_size: int, progress: float) -> int:
    """Return the side of a view at `progress` in [0, 1]. It grows in equal steps from `start_size` to `full_size`.

    Early epochs learn about as much from small views, in less time.
    """
    sizes = [*range(settings.start_size or full_size, full_size, _VIEW_SIZE_STEP), full_size]
    return sizes[min(int(progress * len(sizes)), len(sizes) - 1)]


def augment_batch(pixels: Tensor, parameters: Tensor, settings: AugmentSettings, size: int | None = None) -> Tensor:
    """Return views [B, `size`, `size`, 3] of the uint8 `pixels`, as uint8. `size` defaults to that of `pixels`."""
    parameters = copy_to_device(parameters, pixels.device)
    flip_parameters, affine_parameters, colour_parameters = torch.split(parameters, _PARAMETER_COUNTS, dim=1)
    size = size or pixels.shape[1]
    needs_warp = settings.rotation or settings.zoom or settings.stretch or settings.shift or size != pixels.shape[1]
    if settings.flips:
        pixels = _flip_images(pixels, flip_parameters)
    if not (needs_warp or settings.colour):
        return pixels
    images = pixels.float()
    if needs_warp:
        images = _warp_images(images, affine_parameters, settings, size)
    if settings.colour:
        images = _jitter_colours(images, settings.colour * colour_parameters[:, None, None])
    return images.round_().clamp_(0, 255).to(torch.uint8).contiguous()


def _flip_images(pixels: Tensor, parameters: Tensor) -> Tensor:
    flip_vertically, flip_horizontally, transpose = (parameters > 0).T[:, :, None, None, None]
    pixels = torch.where(flip_vertically, pixels.flip(1), pixels)
    pixels = torch.where(flip_horizontally, pixels.flip(2), pixels)
    return torch.where(transpose, pixels.transpose(1, 2), pixels)


def _warp_images(images: Tensor, parameters: Tensor, settings: AugmentSettings, size: int) -> Tensor:
    # A smaller view is made half by cropping and half by downscaling, which keeps some of both detail and context.
    scales = (1 + settings.zoom * parameters[:, 1]) * math.sqrt(size / images.shape[1])
    stretches = 1 + settings.stretch * parameters[:, 2]
    x_scales = scales * stretches
    y_scales = scales / stretches
    angles = math.radians(settings.rotation) * parameters[:, 0]
    cos = angles.cos()
    sin = angles.sin()
    x_shifts, y_shifts = 2 * settings.shift * parameters[:, 3:].T
    entries = [x_scales * cos, -y_scales * sin, x_shifts, x_scales * sin, y_scales * cos, y_shifts]
    grid = F.affine_grid(torch.stack(entries, dim=1).view(-1, 2, 3), [len(images), 3, size, size], align_corners=False)
    # Reflection fills the corners with skin. Black corners would look like a dermoscope's vignette.
    warped = F.grid_sample(images.permute(0, 3, 1, 2), grid, padding_mode="reflection", align_corners=False)
    return warped.permute(0, 2, 3, 1)


def _jitter_colours(images: Tensor, changes: Tensor) -> Tensor:
    brightness, contrast, saturation, white_balance = torch.split(changes, [1, 1, 1, 3], dim=3)
    luma = (images @ copy_to_device(torch.tensor(_LUMA_WEIGHTS), images.device))[..., None]
    images = torch.lerp(luma, images, 1 + saturation)
    images = torch.lerp(luma.mean((1, 2), keepdim=True), images, 1 + contrast)
    # Hue is diagnostic, so the white balance changes less than the rest.
    return images * (1 + brightness) * (1 + white_balance / 4)
