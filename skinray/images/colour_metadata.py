"""Read the colour space that an image declares: by ICC profile, CICP codes (ITU-T H.273), PNG chunks or EXIF."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from skinray.images.colour import D65_WHITE, SRGB_CHROMATICITIES, Chromaticities, ColourProfile, RgbColourSpace
from skinray.images.errors import UnsupportedFormatError

_P3_PRIMARIES = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_ILLUMINANT_C = (0.310, 0.316)

ADOBE_RGB = RgbColourSpace((0.640, 0.330, 0.210, 0.710, 0.150, 0.060, *D65_WHITE), gamma=563 / 256)
DISPLAY_P3 = RgbColourSpace((*_P3_PRIMARIES, *D65_WHITE))
ROMM_RGB = RgbColourSpace((0.7347, 0.2653, 0.1596, 0.8404, 0.0366, 0.0001, 0.3457, 0.3585), gamma=1.8)

# Other codes are BT.709, unspecified or reserved, and are read as sRGB.
_CICP_CHROMATICITIES: dict[int, Chromaticities] = {
    4: (0.670, 0.330, 0.210, 0.710, 0.140, 0.080, *_ILLUMINANT_C),  # BT.470 System M
    5: (0.640, 0.330, 0.290, 0.600, 0.150, 0.060, *D65_WHITE),  # BT.601, 625 lines
    6: (0.630, 0.340, 0.310, 0.595, 0.155, 0.070, *D65_WHITE),  # BT.601, 525 lines
    7: (0.630, 0.340, 0.310, 0.595, 0.155, 0.070, *D65_WHITE),  # SMPTE ST 240
    8: (0.681, 0.319, 0.243, 0.692, 0.145, 0.049, *_ILLUMINANT_C),  # generic film
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *D65_WHITE),  # BT.2020
    10: (1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 1 / 3, 1 / 3),  # CIE XYZ
    11: (*_P3_PRIMARIES, 0.314, 0.351),  # DCI-P3
    12: DISPLAY_P3.chromaticities,
    22: (0.630, 0.340, 0.295, 0.605, 0.155, 0.077, *D65_WHITE),  # EBU Tech 3213
}
# Other codes are sRGB, unspecified or a camera curve such as BT.709's, and are read as sRGB.
_CICP_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
# No single mapping to sRGB is standard for these, and the choice would change the diagnosis.
_CICP_HDR_TRANSFERS = {9: "logarithmic", 10: "logarithmic", 16: "PQ", 18: "HLG"}

_ICC_CICP_TAG = re.compile(rb"cicp\0\0\0\0(.)(.)", re.DOTALL)
_CHROMATICITY_TOLERANCE = 0.005
_EXIF_SRGB = 1
_EXIF_ADOBE_RGB = 2
_EXIF_ADOBE_RGB_INTEROPERABILITY_INDEX = "R03"
_PNG_SIGNATURE_BYTES = 8


class Cicp(NamedTuple):
    """The codes of an `nclx` box or a `cICP` chunk that describe RGB samples."""

    primaries: int
    transfer: int


def read_colour_profile(image: Image.Image, data: bytes = b"") -> ColourProfile:
    """Return the colour profile of `image`, opened from `data` if that is known. Raise for an HDR image."""
    icc_profile = image.info.get("icc_profile")
    if not isinstance(icc_profile, bytes):
        icc_profile = None
    cicp = _read_cicp(image, data)
    if cicp is not None:
        _reject_hdr(cicp)
    # A PNG's cICP chunk overrides its ICC profile. In HEIF and AVIF, the ICC profile takes precedence.
    if icc_profile and not (cicp and image.format == "PNG"):
        if tag := _ICC_CICP_TAG.search(icc_profile):
            _reject_hdr(Cicp(tag[1][0], tag[2][0]))
        return icc_profile
    if cicp is not None:
        chromaticities = _CICP_CHROMATICITIES.get(cicp.primaries, SRGB_CHROMATICITIES)
        colour_space = RgbColourSpace(chromaticities, _CICP_GAMMAS.get(cicp.transfer))
        return None if colour_space == RgbColourSpace(SRGB_CHROMATICITIES) else colour_space
    if "srgb" in image.info:
        return None
    return _read_png_colour_space(image) or _read_exif_colour_space(image)


def _reject_hdr(cicp: Cicp) -> None:
    if transfer_name := _CICP_HDR_TRANSFERS.get(cicp.transfer):
        raise UnsupportedFormatError(f"the image is HDR ({transfer_name} transfer function): export it as SDR in sRGB")


def _read_cicp(image: Image.Image, data: bytes) -> Cicp | None:
    """Return the CICP codes of `image`. Pillow exposes none, and pillow-heif only those without an ICC profile."""
    if nclx := image.info.get("nclx_profile"):
        return Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    if data and image.format in ("AVIF", "HEIF"):
        return _read_nclx_box(memoryview(data))
    if image.format == "PNG":
        return _read_cicp_chunk(data)
    return None


def _read_cicp_chunk(data: bytes) -> Cicp | None:
    offset = _PNG_SIGNATURE_BYTES
    while (chunk_type := data[offset + 4 : offset + 8]) not in (b"IDAT", b""):
        if chunk_type == b"cICP":
            return Cicp(data[offset + 8], data[offset + 9])
        offset += 12 + int.from_bytes(data[offset : offset + 4])
    return None


def _read_nclx_box(data: memoryview) -> Cicp | None:
    """Return the `nclx` property of the primary item. Other items, such as an HDR gain map, have their own."""
    meta_box = next((body for box_type, body in _iter_boxes(data) if box_type == b"meta"), None)
    if meta_box is None:
        return None
    # These boxes begin with four bytes of version and flags.
    meta_boxes = dict(_iter_boxes(meta_box[4:]))
    primary_item_id = int.from_bytes(meta_boxes[b"pitm"][4:])
    property_boxes = dict(_iter_boxes(meta_boxes[b"iprp"]))
    properties = list(_iter_boxes(property_boxes[b"ipco"]))
    for index in _read_property_indices(property_boxes[b"ipma"], primary_item_id):
        box_type, body = properties[index]
        if box_type == b"colr" and bytes(body[:4]) == b"nclx":
            return Cicp(*struct.unpack(">HH", body[4:8]))
    return None


def _read_property_indices(ipma_box: memoryview, item_id: int) -> list[int]:
    """Return the zero-based indices of the properties that `ipma_box` associates with `item_id`."""
    id_bytes = 4 if ipma_box[0] else 2
    index_bytes = 2 if ipma_box[3] & 1 else 1
    # The top bit marks an essential property, and index zero means no property.
    index_mask = 2 ** (8 * index_bytes - 1) - 1
    offset = 8
    while offset < len(ipma_box):
        start = offset + id_bytes + 1
        end = start + index_bytes * ipma_box[start - 1]
        if int.from_bytes(ipma_box[offset : offset + id_bytes]) == item_id:
            entries = (int.from_bytes(ipma_box[i : i + index_bytes]) for i in range(start, end, index_bytes))
            return [(entry & index_mask) - 1 for entry in entries if entry & index_mask]
        offset = end
    return []


def _iter_boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and body of each box in `data`, a sequence of ISO base media file format boxes."""
    while len(data) >= 8:
        size, box_type = struct.unpack_from(">I4s", data)
        header_size = 8
        if size == 1:
            size = int.from_bytes(data[8:16])
            header_size = 16
        if size < header_size:  # zero means that the box extends to the end
            size = len(data)
        yield box_type, data[header_size:size]
        data = data[size:]


def _read_png_colour_space(image: Image.Image) -> RgbColourSpace | None:
    """Return the colour space of a PNG's `cHRM` and `gAMA` chunks, unless its primaries are sRGB's or invalid."""
    white_first = image.info.get("chromaticity", ())
    if len(white_first) != len(SRGB_CHROMATICITIES):
        return None
    chromaticities = (*white_first[2:], *white_first[:2])
    if np.allclose(chromaticities, SRGB_CHROMATICITIES, atol=_CHROMATICITY_TOLERANCE):
        return None
    red, green, blue, white = np.reshape(chromaticities, (4, 2))
    if white.min() <= 0 or np.linalg.det([green - red, blue - red]) < _CHROMATICITY_TOLERANCE:
        return None
    encoding_gamma = image.info.get("gamma")
    return RgbColourSpace(chromaticities, 1 / encoding_gamma if encoding_gamma else None)


def _read_exif_colour_space(image: Image.Image) -> RgbColourSpace | None:
    """Return Adobe RGB if the EXIF tags declare it, which is how cameras save it without an ICC profile."""
    with suppress(Exception):  # viewers display an image whose EXIF block is invalid
        exif = image.getexif()
        if ExifTags.IFD.Exif not in exif:
            return None
        colour_space = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace)
        if colour_space == _EXIF_SRGB:
            return None
        if colour_space == _EXIF_ADOBE_RGB:
            return ADOBE_RGB
        index = exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex)
        if index == _EXIF_ADOBE_RGB_INTEROPERABILITY_INDEX:
            return ADOBE_RGB
    return None
