import io
import logging
import struct
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, PngImagePlugin
from pydicom import uid

from skinray import images
from skinray.images import ImageError, NotAnImageError, convert_to_frame, decode_image
from tests.support.images import (
    LOSSLESS_HEIF_OPTIONS,
    REFERENCE_IMAGE,
    REFERENCE_PALETTE_IMAGE,
    REFERENCE_SAMPLES,
    REFERENCE_SAMPLES_16_BIT,
    STORED_TRANSPOSITIONS,
    compute_mean_difference,
    encode_dicom,
    encode_exif,
    encode_image,
    encode_raw_png,
    get_lossless_files,
    get_lossy_files,
)

SIZE = 32
LOSSLESS_FILES = get_lossless_files()
LOSSY_FILES = get_lossy_files()
ALL_FILES = LOSSLESS_FILES | LOSSY_FILES
EXPECTED_PIXELS = np.asarray(REFERENCE_IMAGE.resize((SIZE, SIZE), Image.Resampling.LANCZOS))


@pytest.mark.parametrize("name", LOSSLESS_FILES)
def test_decode_image_gives_identical_pixels_for_lossless_formats(name):
    frame = decode_image(LOSSLESS_FILES[name], SIZE)
    assert (frame.width, frame.height) == REFERENCE_IMAGE.size
    np.testing.assert_array_equal(frame.pixels, EXPECTED_PIXELS)


@pytest.mark.parametrize("name", LOSSY_FILES)
def test_decode_image_gives_close_pixels_for_lossy_formats(name):
    assert compute_mean_difference(decode_image(LOSSY_FILES[name], SIZE).pixels, EXPECTED_PIXELS) < 1.5


def test_decode_image_gives_the_same_pixels_for_greyscale_formats():
    grey = np.asarray(REFERENCE_IMAGE.convert("L"))
    grey_16_bit = grey.astype(np.uint16) * 257
    expected = convert_to_frame(np.dstack([grey] * 3), SIZE).pixels
    for data in (
        encode_image(Image.fromarray(grey), "PNG"),
        encode_image(Image.fromarray(grey).convert("LA"), "PNG"),
        encode_image(Image.fromarray(grey_16_bit), "PNG"),
        encode_image(Image.fromarray(grey_16_bit), "TIFF"),
        encode_dicom(grey, "MONOCHROME2"),
        encode_dicom(255 - grey, "MONOCHROME1"),
        encode_dicom(grey_16_bit >> 4, "MONOCHROME2", BitsStored=12, HighBit=11),
    ):
        np.testing.assert_array_equal(decode_image(data, SIZE).pixels, expected)
    jpeg = encode_image(Image.fromarray(grey), quality=98)
    assert compute_mean_difference(decode_image(jpeg, SIZE).pixels, expected) < 1


ENCODER_OPTIONS = {
    "PNG": {},
    "TIFF": {},
    "WEBP": {"lossless": True},
    "HEIF": LOSSLESS_HEIF_OPTIONS,
    "JPEG": {"quality": 100, "subsampling": 0},
}


@pytest.mark.parametrize("orientation", STORED_TRANSPOSITIONS)
@pytest.mark.parametrize("format_name", ENCODER_OPTIONS)
def test_exif_orientation_is_applied_once(format_name, orientation):
    stored = REFERENCE_IMAGE.transpose(STORED_TRANSPOSITIONS[orientation])
    data = encode_image(stored, format_name, exif=encode_exif(Orientation=orientation), **ENCODER_OPTIONS[format_name])
    for frame in (decode_image(data, SIZE), convert_to_frame(Image.open(io.BytesIO(data)), SIZE)):
        assert (frame.width, frame.height) == REFERENCE_IMAGE.size
        if format_name == "JPEG":
            assert compute_mean_difference(frame.pixels, EXPECTED_PIXELS) < 1
        else:
            np.testing.assert_array_equal(frame.pixels, EXPECTED_PIXELS)
    assert images.transcode_image(data)[1:] == REFERENCE_IMAGE.size


def test_decode_image_ignores_invalid_metadata():
    data = encode_image(REFERENCE_IMAGE, quality=98, subsampling=0, icc_profile=b"invalid", exif=b"Exif\0\0garbage")
    np.testing.assert_array_equal(decode_image(data, SIZE).pixels, decode_image(LOSSY_FILES["jpeg"], SIZE).pixels)


@pytest.mark.parametrize("chunk_type", ["iCCP", "zTXt", "iTXt"])
def test_decode_image_reads_a_png_with_large_metadata(chunk_type):
    text = "x" * 3_000_000
    chunks = PngImagePlugin.PngInfo()
    if chunk_type == "zTXt":
        chunks.add_text("Comment", text, zip=True)
    elif chunk_type == "iTXt":
        chunks.add_itxt("XML:com.adobe.xmp", text, zip=True)
    icc_profile = text.encode() if chunk_type == "iCCP" else None
    data = encode_image(REFERENCE_IMAGE, "PNG", pnginfo=chunks, icc_profile=icc_profile)
    np.testing.assert_array_equal(decode_image(data, SIZE).pixels, EXPECTED_PIXELS)


def test_decode_image_ignores_the_colour_of_transparent_pixels():
    transparent = np.dstack([REFERENCE_SAMPLES, np.zeros(REFERENCE_SAMPLES.shape[:2], np.uint8)])
    assert (decode_image(encode_image(Image.fromarray(transparent), "PNG"), SIZE).pixels == 255).all()


def test_convert_to_frame_matches_decode_image():
    arrays = (REFERENCE_SAMPLES, REFERENCE_SAMPLES_16_BIT, np.asfortranarray(REFERENCE_SAMPLES))
    for image in (REFERENCE_IMAGE, REFERENCE_PALETTE_IMAGE, *arrays):
        np.testing.assert_array_equal(convert_to_frame(image, SIZE).pixels, EXPECTED_PIXELS)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (REFERENCE_SAMPLES / 255, "uint8"),
        (REFERENCE_SAMPLES.transpose(2, 0, 1), "height, width"),
        (REFERENCE_SAMPLES[:0], "no pixels"),
    ],
)
def test_convert_to_frame_rejects_ambiguous_arrays(array, message):
    with pytest.raises(ImageError, match=message):
        convert_to_frame(array, SIZE)


@pytest.mark.parametrize("name", ALL_FILES)
@pytest.mark.parametrize("load_truncated_images", [False, True])
def test_decode_image_rejects_a_truncated_file(name, load_truncated_images, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", load_truncated_images)
    data = ALL_FILES[name]
    for fraction in (0.5, 0.9):
        with pytest.raises(ImageError, match="truncated") as raised:
            decode_image(data[: int(len(data) * fraction)], SIZE)
        assert not isinstance(raised.value, NotAnImageError)
    assert ImageFile.LOAD_TRUNCATED_IMAGES is load_truncated_images


def test_decode_image_leaves_the_host_settings_unchanged():
    script = """
import warnings, numpy, PIL.Image, PIL.PngImagePlugin as png, pydicom, logging, sys
def get_settings():
    return list(warnings.filters), png.MAX_TEXT_CHUNK, png.MAX_TEXT_MEMORY, logging.getLogger("pydicom").propagate
expected = get_settings()
from skinray.images import decode_image
decode_image(sys.stdin.buffer.read(), 32)
assert get_settings() == expected
"""
    subprocess.run([sys.executable, "-c", script], input=LOSSLESS_FILES["dicom"], check=True)


def test_decode_image_emits_no_warning_or_log_record_for_invalid_tags(caplog):
    with warnings.catch_warnings(action="ignore"):
        data = encode_dicom(REFERENCE_SAMPLES, SpecificCharacterSet="ISO_IR 100").replace(b"ISO_IR 100", b"Secret 100")
    caplog.clear()
    with warnings.catch_warnings(action="error"), caplog.at_level(logging.DEBUG):
        frame = decode_image(data, SIZE)
    np.testing.assert_array_equal(frame.pixels, EXPECTED_PIXELS)
    assert "Secret" not in caplog.text


@st.composite
def draw_damaged_file(draw):
    data = bytearray(ALL_FILES[draw(st.sampled_from(sorted(ALL_FILES)))])
    for _ in range(draw(st.integers(1, 4))):
        offset = draw(st.integers(0, 700) | st.integers(0, len(data)))
        data[offset : offset + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data)


@settings(max_examples=600, deadline=None, derandomize=True)
@given(st.binary(max_size=300) | draw_damaged_file())
def test_decode_image_returns_a_frame_or_raises_image_error_for_any_bytes(data):
    try:
        frame = decode_image(data, SIZE)
    except ImageError as error:
        assert len(str(error).splitlines()) == 1
        assert "Secret" not in str(error)
    else:
        assert frame.pixels.shape == (SIZE, SIZE, 3)
        assert frame.pixels.dtype == np.uint8


def build_oversized_files() -> dict[str, bytes]:
    """Return files whose headers declare too many pixels, which the files don't contain."""
    jpeg = LOSSY_FILES["jpeg"]
    size_offset = jpeg.index(b"\xff\xc0") + 5
    jpeg = jpeg[:size_offset] + struct.pack(">HH", 12_500, 12_500) + jpeg[size_offset + 4 :]
    jpeg_ls = jpeg.replace(b"\xff\xc0", b"\xff\xf7")
    jpeg_2000 = encode_image(REFERENCE_IMAGE, "JPEG2000", no_jp2=True)
    jpeg_2000 = jpeg_2000[:8] + struct.pack(">II", 12_500, 12_500) + jpeg_2000[16:]
    return {
        "png": encode_raw_png(12_500, 12_500, 8, 2, b""),
        "png beyond Pillow's own limit": encode_raw_png(60_000, 60_000, 8, 2, b""),
        "png strip": encode_raw_png(1_000_000, 1, 8, 2, b""),
        "jpeg": jpeg,
        "dicom": encode_dicom(REFERENCE_SAMPLES, Rows=20_000, Columns=20_000),
        "jpeg in a small dicom": encode_dicom(REFERENCE_SAMPLES, "YBR_FULL_422", uid.JPEGBaseline8Bit, jpeg),
        "jpeg-ls in a small dicom": encode_dicom(REFERENCE_SAMPLES, "RGB", uid.JPEGLSLossless, jpeg_ls),
        "jpeg 2000 in a small dicom": encode_dicom(REFERENCE_SAMPLES, "RGB", uid.JPEG2000, jpeg_2000),
    }


OVERSIZED_FILES = build_oversized_files()


@pytest.mark.parametrize("name", OVERSIZED_FILES)
def test_decode_image_rejects_too_many_pixels_from_the_header(name):
    # A decoder that went on to read the pixels would report "truncated" instead.
    with pytest.raises(ImageError, match="limit of"):
        decode_image(OVERSIZED_FILES[name], SIZE)


def test_decode_image_rejects_too_many_bytes_without_allocating():
    data = bytes(images.MAX_FILE_BYTES + 1)
    tracemalloc.start()
    with pytest.raises(images.FileTooLargeError, match="200 MB"):
        decode_image(data, SIZE)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1_000_000
