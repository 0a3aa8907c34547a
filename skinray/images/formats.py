"""Detect an image's format from its first bytes.

Pillow cannot do this: it raises the same error for a damaged image as for a text file.
"""

import io
import re

from PIL import ExifTags, TiffImagePlugin

from skinray.images.errors import NotAnImageError, UnsupportedFormatError

# Apart from DICOM, the keys are Pillow's format names.
_SUPPORTED_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WEBP": rb"RIFF.{4}WEBP",
    "GIF": rb"GIF8[79]a",
    "AVIF": rb".{4}ftypavi[fs]",
    "HEIF": rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
    # Without its preamble, DICOM starts with a low element of group 0002 or 0008, followed by an explicit value
    # representation or by a short implicit length.
    "DICOM": (
        rb"([\x02\x08]\0[\0-\x20]\0|\0\x08\0[\0-\x20])(UL|OB|UI|CS|SH|DA|TM)"
        rb"|[\x02\x08]\0[\0-\x20]\0[\x02-\x40]\0\0\0"
    ),
}
_UNSUPPORTED_SIGNATURES = {
    "camera raw (Canon CR2)": rb"II\*\0.{4}CR\x02",
    "camera raw (Canon CR3)": rb".{4}ftypcrx ",
    "camera raw (Canon CRW)": rb"II.{4}HEAPCCDR",
    "camera raw (Fujifilm RAF)": rb"FUJIFILMCCD-RAW",
    "camera raw (Minolta MRW)": rb"\0MRM",
    "camera raw (Olympus ORF)": rb"IIR[OS]\x08\0|MMOR\0\0",
    "camera raw (Panasonic RW2)": rb"IIU\0",
    "camera raw (Phase One IIQ)": rb"II\*\0.{4}IIII",
    "camera raw (Sigma X3F)": rb"FOVb",
    "JPEG 2000": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL \r\n\x87\n",
    "JPEG XR": rb"II\xbc[\0\x01]",
    "Netpbm": rb"P[1-6]\s+(#.*?\n\s*)?\d+\s+\d+\s",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Photoshop": rb"8BPS\0[\x01\x02]",
}
_SIGNATURE_BYTES = 256
_DICOM_PREFIX_OFFSET = 128
# Colour filter array and linear raw.
_RAW_PHOTOMETRIC_INTERPRETATIONS = (32803, 34892)
_REDUCED_RESOLUTION_FLAG = 1


def detect_format(data: bytes) -> str:
    """Return the format name of the encoded image `data`.

    Raises `UnsupportedFormatError` for a recognised format that is not decoded, and `NotAnImageError` otherwise.
    """
    if not data:
        raise NotAnImageError("the file is empty")
    # DICOM's preamble is arbitrary and may be a TIFF header, so its prefix takes precedence.
    if data.startswith(b"DICM", _DICOM_PREFIX_OFFSET) or data.startswith(b"DICM\x02\0"):
        return "DICOM"
    header = data[:_SIGNATURE_BYTES]
    for format_name, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            raise _build_unsupported_format_error(format_name)
    for format_name, signature in _SUPPORTED_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return format_name
    raise NotAnImageError("the file is not a JPEG, PNG, BMP, TIFF, WebP, GIF, HEIC, AVIF or DICOM image")


def reject_raw_tiff(data: bytes) -> None:
    """Raise `UnsupportedFormatError` if the TIFF file `data` is camera raw, whose thumbnail Pillow would decode."""
    is_big_tiff = b"+" in data[:4]
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if is_big_tiff else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    if ExifTags.Base.DNGVersion in tags:
        raise _build_unsupported_format_error("camera raw (DNG)")
    is_thumbnail = tags.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED_RESOLUTION_FLAG
    has_only_sub_images = ExifTags.Base.SubIFDs in tags and ExifTags.Base.ImageWidth not in tags
    is_sensor_data = tags.get(ExifTags.Base.PhotometricInterpretation) in _RAW_PHOTOMETRIC_INTERPRETATIONS
    if is_thumbnail or has_only_sub_images or is_sensor_data:
        raise _build_unsupported_format_error("camera raw (NEF, ARW, PEF or another TIFF that starts with a thumbnail)")


def _build_unsupported_format_error(format_name: str) -> UnsupportedFormatError:
    """Return the error for an image in the format `format_name`, which skinray does not decode."""
    return UnsupportedFormatError(f"the file's format, {format_name}, is not supported: export it as JPEG or PNG")
