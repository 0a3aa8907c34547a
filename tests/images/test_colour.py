import io
import struct

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from skinray.images import UnsupportedFormatError, convert_to_frame, decode_image, transcode_image
from tests.support.images import (
    LOSSLESS_HEIF_OPTIONS,
    REFERENCE_IMAGE,
    REFERENCE_SAMPLES,
    SRGB_PROFILE,
    compute_mean_difference,
    encode_dicom,
    encode_image,
)

SIZE = 32
EXPECTED_PIXELS = convert_to_frame(REFERENCE_IMAGE, SIZE).pixels
# The published matrices from linear sRGB, which are independent of skinray's derivation from chromaticities.
TO_DISPLAY_P3 = [[0.8225, 0.1775, 0.0], [0.0332, 0.9668, 0.0], [0.0171, 0.0724, 0.9105]]
TO_BT_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
TO_ADOBE_RGB = [[0.7152, 0.2848, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0412, 0.9588]]
TO_ROMM_RGB = [[0.5293, 0.3301, 0.1406], [0.0984, 0.8735, 0.0281], [0.0169, 0.1177, 0.8655]]
# Exchanging the red and blue primaries in a profile reverses exchanging those channels.
BGR_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
BGR_IMAGE = Image.fromarray(np.ascontiguousarray(REFERENCE_SAMPLES[:, :, ::-1]))


def convert_reference(matrix, gamma: float | None = None) -> Image.Image:
    """Return `REFERENCE_IMAGE` in the colour space of `matrix`, encoded with `gamma` or else sRGB's function."""
    levels = REFERENCE_SAMPLES / 255
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4) @ np.transpose(matrix)
    encoded = linear ** (1 / gamma) if gamma else 1.055 * linear ** (1 / 2.4) - 0.055
    return Image.fromarray(np.rint(255 * encoded.clip(0, 1)).astype(np.uint8))


def encode_png_with_chunks(image: Image.Image, **chunks: bytes) -> bytes:
    info = PngImagePlugin.PngInfo()
    for chunk_type, body in chunks.items():
        info.add(chunk_type.encode(), body)
    return encode_image(image, "PNG", pnginfo=info)


def encode_with_cicp(image: Image.Image, format_name: str, primaries: int, transfer: int) -> bytes:
    if format_name == "PNG":
        return encode_png_with_chunks(image, cICP=bytes([primaries, transfer, 0, 1]))
    if format_name == "AVIF":
        return bytes(imagecodecs.avif_encode(np.asarray(image), 100, speed=10, primaries=primaries, transfer=transfer))
    options = {"color_primaries": primaries, "transfer_characteristics": transfer, **LOSSLESS_HEIF_OPTIONS}
    return encode_image(image, "HEIF", **options)


def assert_decodes_to_reference(data: bytes) -> None:
    """Assert that `data` and its stored copy both have the colours of `REFERENCE_IMAGE`."""
    pixels = decode_image(data, SIZE).pixels
    assert compute_mean_difference(pixels, EXPECTED_PIXELS) < 1
    np.testing.assert_array_equal(decode_image(transcode_image(data)[0], SIZE).pixels, pixels)


def test_icc_profile_is_applied():
    assert_decodes_to_reference(encode_image(BGR_IMAGE, "PNG", icc_profile=BGR_PROFILE))
    assert_decodes_to_reference(encode_image(BGR_IMAGE, "PNG", icc_profile=BGR_PROFILE + bytes(5_000_000)))
    assert_decodes_to_reference(encode_image(BGR_IMAGE, quality=100, subsampling=0, icc_profile=BGR_PROFILE))
    assert_decodes_to_reference(encode_image(BGR_IMAGE, "HEIF", icc_profile=BGR_PROFILE, **LOSSLESS_HEIF_OPTIONS))
    assert_decodes_to_reference(encode_dicom(np.asarray(BGR_IMAGE), ICCProfile=BGR_PROFILE))


@pytest.mark.parametrize("format_name", ["HEIF", "AVIF", "PNG"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "matrix", "gamma"),
    [(12, 13, TO_DISPLAY_P3, None), (9, 13, TO_BT_2020, None), (9, 4, TO_BT_2020, 2.2), (1, 5, np.eye(3), 2.8)],
    ids=["Display P3", "BT.2020", "BT.2020 gamma 2.2", "BT.709 gamma 2.8"],
)
def test_cicp_colour_space_is_applied(format_name, primaries, transfer, matrix, gamma):
    data = encode_with_cicp(convert_reference(matrix, gamma), format_name, primaries, transfer)
    assert_decodes_to_reference(data)
    frame = convert_to_frame(Image.open(io.BytesIO(data)), SIZE)
    np.testing.assert_array_equal(frame.pixels, decode_image(data, SIZE).pixels)


@pytest.mark.parametrize("format_name", ["HEIF", "AVIF", "PNG"])
@pytest.mark.parametrize(("transfer", "transfer_name"), [(16, "PQ"), (18, "HLG")])
def test_hdr_transfer_function_is_rejected(format_name, transfer, transfer_name):
    with pytest.raises(UnsupportedFormatError, match=f"HDR.*{transfer_name}"):
        decode_image(encode_with_cicp(REFERENCE_IMAGE, format_name, 9, transfer), SIZE)


def test_hdr_icc_profile_is_rejected():
    profile = SRGB_PROFILE + b"cicp\0\0\0\0\x09\x10\0\x01"
    with pytest.raises(UnsupportedFormatError, match="HDR"):
        decode_image(encode_image(REFERENCE_IMAGE, icc_profile=profile), SIZE)


@pytest.mark.parametrize(
    ("colour_space", "interoperability_index", "is_adobe_rgb"),
    [(0xFFFF, "R03", True), (2, "R98", True), (0xFFFF, "R98", False), (1, "R03", False)],
)
def test_exif_adobe_rgb_is_applied(colour_space, interoperability_index, is_adobe_rgb):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.ColorSpace: colour_space,
        ExifTags.IFD.Interop: {ExifTags.Interop.InteropIndex: interoperability_index},
    }
    image = convert_reference(TO_ADOBE_RGB, 2.2) if is_adobe_rgb else REFERENCE_IMAGE
    assert_decodes_to_reference(encode_image(image, quality=100, subsampling=0, exif=exif))


def test_png_chromaticities_are_applied():
    gamma = struct.pack(">I", 45455)
    adobe_rgb = struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000)
    srgb = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
    assert_decodes_to_reference(
        encode_png_with_chunks(convert_reference(TO_ADOBE_RGB, 2.2), cHRM=adobe_rgb, gAMA=gamma)
    )
    for chromaticities in (srgb, bytes(32)):
        data = encode_png_with_chunks(REFERENCE_IMAGE, cHRM=chromaticities, gAMA=gamma)
        np.testing.assert_array_equal(decode_image(data, SIZE).pixels, EXPECTED_PIXELS)


@pytest.mark.parametrize(
    ("name", "matrix", "gamma"),
    [("ADOBERGB", TO_ADOBE_RGB, 2.2), ("DISPLAYP3", TO_DISPLAY_P3, None), ("ROMMRGB", TO_ROMM_RGB, 1.8)],
)
def test_dicom_colour_space_tag_is_applied(name, matrix, gamma):
    assert_decodes_to_reference(encode_dicom(np.asarray(convert_reference(matrix, gamma)), ColorSpace=name))
