"""Encode the copies of an image and of its masks that a dataset stores. They contain pixels and no metadata."""

import io

import numpy as np
from PIL import Image

from skinray.images import jpeg
from skinray.images.decoder import MIN_DECODED_SIDE, load_image
from skinray.images.errors import ImageError

DEFAULT_MAX_SIDE = 2 * MIN_DECODED_SIDE
_ASPECT_RATIO_TOLERANCE = 0.03


def transcode_image(data: bytes, max_side: int = DEFAULT_MAX_SIDE) -> tuple[bytes, int, int]:
    """Return an upright sRGB copy of `data`, halved until its short side is under `max_side`, and its width and height.

    The copy has exactly the pixels that scoring resizes to a frame. Other resampling or lossy compression would change
    pixels by half a level, which is enough to change a probability by 0.2.
    """
    decoded = load_image(data, max_side // 2)
    copy = jpeg.strip_metadata(data) if decoded.is_plain_jpeg else _encode_png(decoded.to_srgb(), compress_level=1)
    return copy, *decoded.image.size


def transcode_mask(data: bytes, width: int, height: int) -> bytes:
    """Return the mask `data`, whose values are 0 and 255 or 0 and 1, as a one-bit `width` × `height` PNG."""
    decoded = load_image(data, min(width, height))
    if abs(decoded.width * height / (decoded.height * width) - 1) > _ASPECT_RATIO_TOLERANCE:
        raise ImageError(
            f"the mask's aspect ratio, {decoded.width}:{decoded.height}, differs from its image's, {width}:{height}"
        )
    resized = decoded.to_srgb().resize((width, height), Image.Resampling.LANCZOS, decoded.box)
    levels = np.maximum.reduce([np.asarray(band) for band in resized.split()])
    return _encode_png(Image.fromarray(levels > levels.max() // 2))


def _encode_png(image: Image.Image, **options: int) -> bytes:
    # Pillow would write the comment, ICC profile or EXIF that `image` inherited from its file.
    image = image.copy()
    image.info = {}
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()
