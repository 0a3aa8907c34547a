"""Extract the image from a DICOM file. No other tag leaves this module, not even in an error message."""

import io
import zlib
from typing import NamedTuple

import numpy as np
import pydicom
from PIL import Image
from pydicom import encaps, filereader, uid
from pydicom.pixels.processing import convert_color_space
from pydicom.pixels.utils import pixel_array

from skinray.images import colour, colour_metadata, dicom_codecs
from skinray.images.colour import ColourProfile, Samples
from skinray.images.dicom_palette import apply_palette
from skinray.images.errors import ImageError, NotAnImageError, UnsupportedFormatError
from skinray.images.limits import MAX_FILE_BYTES, check_dimensions

_FILE_META_GROUP = 2
_INFLATE_CHUNK_BYTES = 4096
_YCBCR_INTERPRETATIONS = ("YBR_FULL", "YBR_FULL_422")
# A JPEG 2000 decoder converts YBR_ICT and YBR_RCT to RGB.
_OTHER_INTERPRETATIONS = ("RGB", "YBR_ICT", "YBR_RCT", "MONOCHROME1", "MONOCHROME2", "PALETTE COLOR")
_NAMED_COLOUR_SPACES = {
    "ADOBERGB": colour_metadata.ADOBE_RGB,
    "DISPLAYP3": colour_metadata.DISPLAY_P3,
    "ROMMRGB": colour_metadata.ROMM_RGB,
}


class DicomImage(NamedTuple):
    # An ordinary JPEG stream is returned undecoded, so that the caller can reduce it while decoding.
    content: bytes | Image.Image
    profile: ColourProfile


def read_dicom(data: bytes) -> DicomImage:
    """Return the single frame of the DICOM file `data`, which may lack its preamble and file meta information."""
    dataset = _parse_dataset(data)
    _check_image_tags(dataset)
    profile = dataset.get("ICCProfile") or _NAMED_COLOUR_SPACES.get(str(dataset.get("ColorSpace")))
    syntax = dataset.file_meta.TransferSyntaxUID
    interpretation = dataset.PhotometricInterpretation
    is_ycbcr = interpretation in _YCBCR_INTERPRETATIONS
    if syntax in uid.UncompressedTransferSyntaxes or syntax == uid.RLELossless:
        samples = pixel_array(dataset, index=0, raw=True)
    else:
        dicom_codecs.check_transfer_syntax(syntax)
        stream = encaps.get_frame(dataset.PixelData, 0, number_of_frames=1)
        is_8_bit_jpeg = syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit) and dataset.BitsStored == 8
        if is_8_bit_jpeg and (is_ycbcr or interpretation == "MONOCHROME2"):
            return DicomImage(stream, profile)
        samples, is_ycbcr = dicom_codecs.decode_frame(stream, syntax, is_ycbcr)
    return DicomImage(_convert_samples(samples, dataset, is_ycbcr), profile)


def _parse_dataset(data: bytes) -> pydicom.Dataset:
    if not data.startswith(b"DICM", 128):
        data = data.removeprefix(b"DICM")
    _check_inflated_size(data)
    dataset = pydicom.dcmread(io.BytesIO(data), force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        # pydicom has detected the encoding from the first element.
        is_implicit, is_little_endian = dataset.original_encoding
        explicit_syntax = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit_syntax
        if "PixelData" in dataset and dataset["PixelData"].is_undefined_length:
            raise ImageError("the DICOM file is compressed, but the header that names its transfer syntax is missing")
    return dataset


def _check_image_tags(dataset: pydicom.Dataset) -> None:
    """Raise `ImageError` unless `dataset` describes one frame of a photograph within the size limits."""
    if "PixelData" not in dataset:
        sop_class = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
        if sop_class and not sop_class.is_private and "Image" not in sop_class.name:
            raise NotAnImageError("the DICOM file contains no image")
        raise ImageError("the DICOM file is truncated or contains no image")
    check_dimensions(dataset.Columns, dataset.Rows)
    if int(dataset.get("NumberOfFrames") or 1) > 1:
        raise ImageError("the DICOM file contains several frames: export a single frame")
    if dataset.get("PixelRepresentation"):
        raise ImageError("the DICOM file has signed samples, so it is not a photograph")
    if dataset.PhotometricInterpretation not in _YCBCR_INTERPRETATIONS + _OTHER_INTERPRETATIONS:
        raise UnsupportedFormatError("the DICOM file's photometric interpretation is not supported: save it as RGB")


def _convert_samples(samples: Samples, dataset: pydicom.Dataset, is_ycbcr: bool) -> Image.Image:
    """Return `samples` as an 8-bit image, according to the photometric interpretation of `dataset`."""
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return Image.fromarray(apply_palette(samples, dataset))
    levels = colour.scale_to_uint8(samples, min(dataset.BitsStored, 8 * samples.itemsize))
    if is_ycbcr:
        levels = convert_color_space(levels, "YBR_FULL", "RGB")
    return Image.fromarray(np.invert(levels) if dataset.PhotometricInterpretation == "MONOCHROME1" else levels)


def _check_inflated_size(data: bytes) -> None:
    """Raise `ImageError` if a deflated file expands beyond `MAX_FILE_BYTES`. pydicom would inflate all of it."""
    file = io.BytesIO(data)
    filereader.read_preamble(file, force=True)
    file_meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != _FILE_META_GROUP)
    if file_meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    inflated_size = 0
    while not decompressor.eof and (chunk := file.read(_INFLATE_CHUNK_BYTES)):
        inflated_size += len(decompressor.decompress(chunk))
        if inflated_size > MAX_FILE_BYTES:
            raise ImageError(f"the DICOM file inflates to more than the limit of {MAX_FILE_BYTES // 10**6} MB")
