"""Decode an image, whatever its file name, to upright sRGB pixels of a given size."""

import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image

from skinray.images import colour, jpeg
from skinray.images.colour import ColourProfile
from skinray.images.colour_metadata import read_colour_profile
from skinray.images.errors import ImageError
from skinray.images.formats import detect_format, reject_raw_tiff
from skinray.images.library_settings import LIBRARY_SETTINGS
from skinray.images.limits import MAX_FILE_BYTES, PIXEL_LIMIT_MESSAGE, check_dimensions, check_file_size

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

# Frames of this size or less are all resized from the same reduced image: the one that a dataset stores by default.
MIN_DECODED_SIDE = 224
_MAX_JPEG_REDUCTION_FACTOR = 8
_JPEG_FILL_LEVEL = 128

# The EXIF orientations that need each operation, applied in this order.
_HORIZONTAL_FLIP_ORIENTATIONS = (2, 3, 7, 8)
_VERTICAL_FLIP_ORIENTATIONS = (3, 4, 6, 7)
_TRANSPOSE_ORIENTATIONS = (5, 6, 7, 8)
_UPRIGHT_ORIENTATION = 1

Size = tuple[int, int]


class Frame(NamedTuple):
    """The whole image as uint8 `pixels` of shape [size, size, 3], and the upright dimensions of the original."""

    pixels: NDArray[np.uint8]
    width: int
    height: int


@dataclass(frozen=True)
class DecodedImage:
    """An upright image, reduced by a power of two, and the upright dimensions of the original."""

    image: Image.Image
    # The region of `image` that the original covers. Reduction rounds the size up, so its edges may be fractional.
    box: tuple[float, float, float, float]
    profile: ColourProfile
    width: int
    height: int
    # True for a JPEG file that decodes to the same pixels after `jpeg.strip_metadata`.
    is_plain_jpeg: bool

    def to_srgb(self) -> Image.Image:
        return colour.convert_to_srgb(self.image, self.profile)

    def to_frame(self, size: int) -> Frame:
        """Resize to `size` × `size`. `box` is ignored, so that a lossless copy of `to_srgb()` gives the same frame."""
        resized = self.to_srgb().resize((size, size), Image.Resampling.LANCZOS)
        return Frame(np.array(resized), self.width, self.height)


class _LoadedJpeg(NamedTuple):
    image: Image.Image
    original_size: Size
    # False if the stream had to be given an end marker.
    is_terminated: bool


def decode_image(data: bytes, size: int) -> Frame:
    """Decode `data` to a `size` × `size` frame, or raise an `ImageError` that names the cause."""
    return load_image(data, max(size, MIN_DECODED_SIDE)).to_frame(size)


def convert_to_frame(image: Image.Image | NDArray[Any], size: int) -> Frame:
    """Return the frame that `decode_image` would give for the in-memory `image`, which is not modified."""
    with _translate_errors("image"):
        image = _convert_array(image) if isinstance(image, np.ndarray) else image
        check_dimensions(*image.size)
        # Until it is loaded, an image opened from a file still has the metadata that Pillow does not expose.
        data = _read_source_file(image)
        image.load()
        profile = read_colour_profile(image, data)
        return _orient_and_reduce(image, image.size, max(size, MIN_DECODED_SIDE), profile).to_frame(size)


def load_image(data: bytes, min_side: int) -> DecodedImage:
    """Decode `data`, reduced by the largest power of two that leaves at least `min_side` pixels on each side."""
    check_file_size(len(data))
    format_name = detect_format(data)
    with _translate_errors(f"{format_name} file"):
        if format_name == "DICOM":
            return _load_dicom(data, min_side)
        if format_name == "JPEG":
            image, size, is_terminated = _load_jpeg(data, min_side)
            return _orient_and_reduce(image, size, min_side, read_colour_profile(image), is_jpeg_file=is_terminated)
        if format_name == "TIFF":
            reject_raw_tiff(data)
        image = _open_image(data, format_name)
        image.load()
        return _orient_and_reduce(image, image.size, min_side, read_colour_profile(image, data))


@contextmanager
def _translate_errors(subject: str) -> Iterator[None]:
    """Apply `LIBRARY_SETTINGS`, and replace a library's exception with an `ImageError` about `subject`."""
    try:
        with LIBRARY_SETTINGS:
            yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise ImageError(PIXEL_LIMIT_MESSAGE) from None
    except Exception as error:
        # Parsers raise arbitrary exception types on invalid input, and their messages can quote the file's tags.
        if "MAX_TEXT_" in str(error):
            raise ImageError(f"the {subject}'s metadata exceeds the limit of {MAX_FILE_BYTES // 10**6} MB") from None
        raise ImageError(f"the {subject} is truncated or damaged") from None


def _open_image(data: bytes, format_name: str) -> Image.Image:
    """Parse the header of `data` and check its dimensions, without decoding pixels."""
    # AVIF uses the HEIF container, and a file may declare either as its brand.
    image = Image.open(io.BytesIO(data), formats=["AVIF", "HEIF"] if format_name == "HEIF" else [format_name])
    check_dimensions(*image.size)
    return image


def _read_source_file(image: Image.Image) -> bytes:
    """Return the bytes of the PNG or AVIF file that `image` is still reading, or no bytes."""
    file = getattr(image, "fp", None)
    if file is None or image.format not in ("PNG", "AVIF") or file.closed:
        return b""
    position = file.tell()
    file.seek(0)
    data: bytes = file.read()
    file.seek(position)
    return data


def _load_jpeg(data: bytes, min_side: int) -> _LoadedJpeg:
    """Decode the JPEG stream `data`, reduced during decoding. Raise `ImageError` if pixels are missing."""
    header = jpeg.read_frame_header(data)
    size = (header.width, header.height)
    check_dimensions(*size)
    # libjpeg cannot reduce a lossless stream.
    factor = 1 if header.is_lossless else min(_compute_reduction_factor(size, min_side), _MAX_JPEG_REDUCTION_FACTOR)

    def compute_digest(stream: bytes) -> int:
        # The last scan of a progressive stream may affect only the detail that reduction discards.
        return zlib.crc32(_decode_jpeg_stream(stream, 1 if header.is_progressive else factor).tobytes())

    if jpeg.is_terminated(data, header):
        # An end marker may also belong to the trailer of an unterminated stream, which libjpeg then fails to parse.
        with suppress(OSError):
            image = _decode_jpeg_stream(data, factor)
            # libjpeg fills the remainder with mid-grey if a stream was truncated and then given an end marker.
            last_pixel = np.asarray(image.getpixel((image.width - 1, image.height - 1)))
            if (np.abs(last_pixel - _JPEG_FILL_LEVEL) <= 1).all():
                jpeg.extract_complete_stream(data, header, compute_digest)
            return _LoadedJpeg(image, size, is_terminated=True)
    stream = jpeg.extract_complete_stream(data, header, compute_digest)
    return _LoadedJpeg(_decode_jpeg_stream(stream, factor), size, is_terminated=False)


def _decode_jpeg_stream(stream: bytes, reduction_factor: int) -> Image.Image:
    image = _open_image(stream, "JPEG")
    if reduction_factor > 1:
        image.draft(None, (image.width // reduction_factor, image.height // reduction_factor))
    image.load()
    return image


def _load_dicom(data: bytes, min_side: int) -> DecodedImage:
    from skinray.images.dicom import read_dicom  # importing pydicom is slow

    content, profile = read_dicom(data)
    if isinstance(content, Image.Image):
        return _orient_and_reduce(content, content.size, min_side, profile)
    image, size, _ = _load_jpeg(content, min_side)
    return _orient_and_reduce(image, size, min_side, profile or read_colour_profile(image))


def _compute_reduction_factor(size: Size, min_side: int) -> int:
    """Return the largest power of two by which `size` can be divided while keeping `min_side` pixels on each side.

    JPEG decoding needs a power of two. Other formats use the same factor, so that the format barely affects a frame.
    """
    factor = 1
    while math.ceil(min(size) / (2 * factor)) >= min_side > 1:
        factor *= 2
    return factor


def _orient_and_reduce(
    source: Image.Image, original_size: Size, min_side: int, profile: ColourProfile, is_jpeg_file: bool = False
) -> DecodedImage:
    """Apply the EXIF orientation of `source`, and whatever reduction from `original_size` decoding has not applied."""
    orientation = _read_orientation(source)
    image = colour.normalize_mode(source, profile)
    factor = _compute_reduction_factor(original_size, min_side)
    applied_factor = min(factor, _MAX_JPEG_REDUCTION_FACTOR) if source.size != original_size else 1
    width, height = original_size
    left, right = 0.0, width / applied_factor
    top, bottom = 0.0, height / applied_factor
    # Orienting before reducing makes the result independent of the stored orientation.
    if orientation in _HORIZONTAL_FLIP_ORIENTATIONS:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        left, right = image.width - right, image.width
    if orientation in _VERTICAL_FLIP_ORIENTATIONS:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        top, bottom = image.height - bottom, image.height
    if orientation in _TRANSPOSE_ORIENTATIONS:
        image = image.transpose(Image.Transpose.TRANSPOSE)
        left, top, right, bottom = top, left, bottom, right
        width, height = height, width
    if (remaining_factor := factor // applied_factor) > 1:
        image = image.reduce(remaining_factor)
        left, top, right, bottom = (edge / remaining_factor for edge in (left, top, right, bottom))
    is_unchanged = factor == 1 and orientation == _UPRIGHT_ORIENTATION
    is_plain_jpeg = is_jpeg_file and is_unchanged and colour.is_srgb(source.mode, profile)
    return DecodedImage(image, (left, top, right, bottom), profile, width, height, is_plain_jpeg)


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of a loaded `image`. The TIFF and HEIF plugins apply and clear it while loading."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # viewers display an image whose EXIF block is invalid
        return _UPRIGHT_ORIENTATION
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else _UPRIGHT_ORIENTATION


def _convert_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ImageError(f"an image array must be [height, width] or [height, width, 3 or 4], not {list(array.shape)}")
    if array.dtype not in (np.uint8, np.uint16):
        raise ImageError(f"an image array must hold uint8 or uint16 values, not {array.dtype}")
    check_dimensions(array.shape[1], array.shape[0])
    return Image.fromarray(colour.scale_to_uint8(array, 8 * array.itemsize))
