"""Convert any pixel mode, ICC profile or RGB colour space to 8-bit sRGB."""

import functools
import io
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from skinray.images.errors import ImageError

Samples = NDArray[np.unsignedinteger]
# The CIE xy coordinates of red, green, blue and white, in that order.
Chromaticities = tuple[float, ...]

D65_WHITE = (0.3127, 0.3290)
SRGB_CHROMATICITIES = (0.640, 0.330, 0.300, 0.600, 0.150, 0.060, *D65_WHITE)

_SRGB_PROFILE = ImageCms.createProfile("sRGB")
_MAX_CACHED_PROFILE_BYTES = 4_000_000
# From XYZ to the cone responses in which one white point is scaled to another.
_BRADFORD_MATRIX = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])


@dataclass(frozen=True)
class RgbColourSpace:
    """A colour space that a file states without an ICC profile. A `gamma` of None means sRGB's transfer function."""

    chromaticities: Chromaticities
    gamma: float | None = None


# An ICC profile, a stated colour space, or None for sRGB.
ColourProfile = bytes | RgbColourSpace | None


def normalize_mode(image: Image.Image, profile: ColourProfile) -> Image.Image:
    """Return `image` as opaque 8-bit L, RGB or CMYK: the modes that both resampling and ICC transforms support."""
    if image.mode.startswith("I;16"):
        return Image.fromarray(scale_to_uint8(np.asarray(image), 16))
    if image.mode in ("I", "F"):
        raise ImageError("the image has signed, 32-bit or floating-point samples: save it with 8 or 16 bits")
    if image.has_transparency_data:
        # The colour of a transparent pixel is invisible, so it must not affect a diagnosis.
        foreground = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        background = Image.new(foreground.mode[:-1], foreground.size, "white")
        background.paste(foreground, mask=foreground)
        return background
    if image.mode in ("L", "RGB") or (image.mode == "CMYK" and isinstance(profile, bytes)):
        return image
    return image.convert("RGB")


def scale_to_uint8(samples: Samples, bit_depth: int) -> NDArray[np.uint8]:
    """Rescale `samples` from `bit_depth` bits to 8."""
    scaled = samples >> (bit_depth - 8) if bit_depth >= 8 else samples * (255 / (2**bit_depth - 1))
    return scaled.astype(np.uint8)


def convert_to_srgb(image: Image.Image, profile: ColourProfile) -> Image.Image:
    """Return `image`, whose colours `profile` describes, as an RGB image in sRGB."""
    if isinstance(profile, RgbColourSpace):
        return _convert_colour_space(image.convert("RGB"), profile)
    transform = _get_icc_transform(profile, image.mode) if profile else None
    if transform is not None:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def is_srgb(mode: str, profile: ColourProfile) -> bool:
    """Return whether pixels in `mode` have the same colours with and without `profile`."""
    if mode not in ("L", "RGB") or isinstance(profile, RgbColourSpace):
        return False
    return not profile or _get_icc_transform(profile, mode) is None


def _convert_colour_space(image: Image.Image, source: RgbColourSpace) -> Image.Image:
    """Convert from `source` to sRGB with the relative colorimetric intent, clipping out-of-gamut colours."""
    levels = np.arange(256) / 255
    if source.gamma is None:
        linear_levels = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    else:
        linear_levels = levels**source.gamma
    matrix = np.linalg.solve(_compute_cone_matrix(SRGB_CHROMATICITIES), _compute_cone_matrix(source.chromaticities))
    linear = (linear_levels.astype(np.float32)[np.asarray(image)] @ matrix.T.astype(np.float32)).clip(0, 1)
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return Image.fromarray(np.rint(255 * encoded).astype(np.uint8))


def _compute_cone_matrix(chromaticities: Chromaticities) -> NDArray[np.float64]:
    """Return the 3 × 3 matrix from linear RGB to Bradford cone responses, scaled so that white maps to (1, 1, 1)."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    responses = _BRADFORD_MATRIX @ np.stack([x, y, 1 - x - y])
    primaries = responses[:, :3] / responses[:, 3:]
    return np.asarray(primaries * np.linalg.solve(primaries, np.ones(3)), np.float64)


def _get_icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    build = _build_icc_transform if len(profile) <= _MAX_CACHED_PROFILE_BYTES else _build_icc_transform.__wrapped__
    return build(profile, mode)


@functools.lru_cache(maxsize=16)
def _build_icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `profile` to sRGB, or None if it is the identity or `profile` is invalid.

    Viewers ignore an invalid profile too.
    """
    try:
        # Without NOCACHE a transform stores its last pixel, so it is not thread-safe.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), _SRGB_PROFILE, mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    test_image = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(32 * 32 * len(mode)))
    difference = np.asarray(transform.apply(test_image), np.int16) - np.asarray(test_image.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None
