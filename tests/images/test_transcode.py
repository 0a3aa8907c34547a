import io

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from pydicom import uid

from skinray.images import ImageError, decode_image, transcode_image, transcode_mask
from tests.support.images import (
    PATIENT_NAME,
    REFERENCE_IMAGE,
    REFERENCE_SAMPLES,
    SRGB_PROFILE,
    STORED_TRANSPOSITIONS,
    compute_mean_difference,
    encode_dicom,
    encode_exif,
    encode_image,
    get_lossless_files,
    get_lossy_files,
    make_image,
)

ALL_FILES = get_lossless_files() | get_lossy_files()


def assert_same_frame(copy: bytes, original: bytes, size: int) -> None:
    np.testing.assert_array_equal(decode_image(copy, size).pixels, decode_image(original, size).pixels)


@pytest.mark.parametrize("max_side", [448, 48])
def test_transcode_image_removes_metadata(max_side):
    secret = PATIENT_NAME.encode()
    png_text = PngImagePlugin.PngInfo()
    png_text.add_text("comment", PATIENT_NAME)
    metadata = {"exif": encode_exif(Artist=PATIENT_NAME), "icc_profile": SRGB_PROFILE}
    jpeg = encode_image(REFERENCE_IMAGE, comment=secret, xmp=secret, **metadata)
    progressive_jpeg = encode_image(REFERENCE_IMAGE, comment=secret, progressive=True, **metadata)
    for data in (
        jpeg + secret,
        progressive_jpeg[:-2] + b"\xff\xfe\0\x10" + secret + b"\xff\xd9",
        encode_image(REFERENCE_IMAGE, "PNG", pnginfo=png_text, **metadata),
        encode_image(REFERENCE_IMAGE, "TIFF", description=PATIENT_NAME),
        encode_dicom(REFERENCE_SAMPLES, "YBR_FULL_422", uid.JPEGBaseline8Bit, jpeg),
    ):
        copy, _, _ = transcode_image(data, max_side)
        assert secret in data
        assert secret not in copy
        assert not {"exif", "icc_profile", "comment", "xmp"} & Image.open(io.BytesIO(copy)).info.keys()


@pytest.mark.parametrize("name", ALL_FILES)
def test_transcode_image_preserves_the_pixels_of_a_small_image(name):
    assert_same_frame(transcode_image(ALL_FILES[name])[0], ALL_FILES[name], 64)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(440, 1000), st.integers(440, 1000), st.sampled_from(["JPEG", "TIFF"]), st.integers(1, 8))
@example(895, 897, "JPEG", 1)
@example(3700, 3601, "JPEG", 7)
def test_transcode_image_reduces_a_large_image_and_preserves_its_frame(width, height, format_name, orientation):
    original = make_image(1, width, height)
    stored = original.transpose(STORED_TRANSPOSITIONS[orientation]) if orientation > 1 else original
    data = encode_image(stored, format_name, exif=encode_exif(Orientation=orientation))
    copy, copy_width, copy_height = transcode_image(data)
    assert 224 <= min(copy_width, copy_height) < 448
    assert copy_width / copy_height == pytest.approx(width / height, rel=0.01)
    for size in (64, 224):
        assert_same_frame(copy, data, size)
    assert compute_mean_difference(decode_image(data, 64).pixels, original.resize((64, 64))) < 4


def test_transcode_image_preserves_the_frames_of_the_real_archive(shared_data):
    paths = [path for path in (shared_data / "archive").rglob("*") if path.is_file()]
    assert len(paths) == 32
    for path in paths:
        data = path.read_bytes()
        assert_same_frame(transcode_image(data)[0], data, 224)


@pytest.mark.parametrize("foreground_value", [1, 255])
def test_transcode_mask_gives_one_bit_at_the_image_size(foreground_value):
    mask = np.zeros((80, 120), np.uint8)
    mask[:40] = foreground_value
    data = encode_image(Image.fromarray(mask), "PNG")
    np.testing.assert_array_equal(Image.open(io.BytesIO(transcode_mask(data, 60, 40))), mask[::2, ::2] > 0)
    with pytest.raises(ImageError, match="aspect ratio"):
        transcode_mask(data, 40, 40)
