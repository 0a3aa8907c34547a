"""Decode a compressed DICOM frame: JPEG of any precision, lossless JPEG, JPEG-LS, JPEG 2000 and HTJ2K.

imagecodecs decodes all of them under permissive licences. Of pydicom's plugins, only a GPL one decodes 12-bit JPEG.
"""

import importlib
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from pydicom import uid

from skinray.images import jpeg
from skinray.images.colour import Samples
from skinray.images.errors import ImageError, MissingDecoderError, UnsupportedFormatError
from skinray.images.limits import check_dimensions

_JPEG_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_2000_SYNTAXES = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
_JPEG_2000_START = b"\xff\x4f\xff\x51"


class DecodedSamples(NamedTuple):
    """Samples of shape [height, width] or [height, width, 3], and whether their components are YCbCr."""

    samples: Samples
    is_ycbcr: bool


def check_transfer_syntax(syntax: uid.UID) -> None:
    """Raise `UnsupportedFormatError` unless `decode_frame` supports `syntax`."""
    if syntax not in (*_JPEG_SYNTAXES, *uid.JPEGLSTransferSyntaxes, *_JPEG_2000_SYNTAXES):
        # An unregistered UID is arbitrary text from the file.
        name = syntax.name if syntax.keyword else "unknown"
        raise UnsupportedFormatError(
            f"the DICOM file's compression ({name}) is not supported: save it uncompressed or as JPEG"
        )


def decode_frame(stream: bytes, syntax: uid.UID, is_tagged_ycbcr: bool) -> DecodedSamples:
    """Decode `stream`. Where a JPEG stream declares its colour space, that overrides `is_tagged_ycbcr`."""
    if syntax in _JPEG_2000_SYNTAXES:
        return DecodedSamples(_decode_jpeg_2000(stream), is_tagged_ycbcr)
    header = jpeg.read_frame_header(stream)
    _check_stream_shape(header.width, header.height, len(header.component_ids))
    if syntax in _JPEG_SYNTAXES:
        return _decode_jpeg(stream, header, is_tagged_ycbcr)
    # Without an end marker, CharLS takes seconds to reject a truncated stream. It ignores a second one.
    return DecodedSamples(_import_decoder("jpegls_decode")(stream + jpeg.END_OF_IMAGE), is_tagged_ycbcr)


def _decode_jpeg(stream: bytes, header: jpeg.FrameHeader, is_tagged_ycbcr: bool) -> DecodedSamples:
    is_colour = len(header.component_ids) == 3
    # Equal input and output colour spaces disable libjpeg's conversion, which it would otherwise guess.
    colour_space = "RGB" if is_colour else "GRAYSCALE"
    jpeg_decode = _import_decoder("jpeg8_decode")

    def decode_stream(data: bytes) -> Samples:
        return jpeg_decode(data, colorspace=colour_space, outcolorspace=colour_space)

    stream = jpeg.extract_complete_stream(stream, header, lambda data: zlib.crc32(decode_stream(data).data))
    is_ycbcr = is_colour and (is_tagged_ycbcr if header.is_lossless else _is_ycbcr(stream, header, is_tagged_ycbcr))
    return DecodedSamples(decode_stream(stream), is_ycbcr)


def _is_ycbcr(stream: bytes, header: jpeg.FrameHeader, is_tagged_ycbcr: bool) -> bool:
    """Return whether the lossy three-component `stream` is YCbCr. Many writers tag a YCbCr stream as RGB."""
    if (is_declared_ycbcr := jpeg.read_ycbcr_flag(stream)) is not None:
        return is_declared_ycbcr
    has_chroma_table = len(set(header.quantization_table_ids)) > 1
    if has_chroma_table and not is_tagged_ycbcr:
        raise ImageError(
            "the DICOM file's colours are ambiguous: it is tagged RGB, but its JPEG stream is quantized like YCbCr"
        )
    return is_tagged_ycbcr


def _decode_jpeg_2000(stream: bytes) -> Samples:
    # Some writers wrap the codestream in a JP2 container.
    codestream = stream[stream.index(_JPEG_2000_START) :]
    right, bottom, left, top = struct.unpack_from(">4I", codestream, 8)
    _check_stream_shape(right - left, bottom - top, int.from_bytes(codestream[40:42]))
    samples = _import_decoder("jpeg2k_decode")(codestream, planar=False)
    if samples.dtype.kind != "u":
        raise ImageError("the DICOM file has signed samples, so it is not a photograph")
    return samples


def _check_stream_shape(width: int, height: int, component_count: int) -> None:
    """Check the shape that a stream declares, which its decoder allocates regardless of the DICOM tags."""
    check_dimensions(width, height)
    if component_count not in (1, 3):
        raise ImageError(f"the DICOM file's frame has {component_count} components, not 1 or 3")


def _import_decoder(function_name: str) -> Callable[..., Samples]:
    try:
        decoder: Callable[..., Samples] = getattr(importlib.import_module("imagecodecs"), function_name)
    except ImportError:
        raise MissingDecoderError(
            "the DICOM file's compression needs the package imagecodecs: run `pip install imagecodecs`"
        ) from None
    return decoder
