import random

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from skinray.images import ImageError, decode_image, transcode_image
from tests.support.images import (
    PATIENT_NAME,
    REFERENCE_SAMPLES,
    encode_dicom,
    encode_image,
    get_lossy_files,
    make_image,
)

END_MARKER = b"\xff\xd9"
JPEG_FILES = {name: data for name, data in get_lossy_files().items() if name.startswith("jpeg")}
JPEG_FILES["jpeg reduced"] = encode_image(make_image(1, 1000, 460))
JPEG_FILES["jpeg reduced progressive"] = encode_image(make_image(1, 1000, 460), progressive=True)
TRAILERS = {
    "none": b"",
    "fill bytes": b"\xff\xff",
    "zeros": bytes(50_000),
    "text": PATIENT_NAME.encode() * 4000,
    "samsung": b"\0\0\x30\x0a\x10\0\0\0MotionPhoto_Data" + random.Random(0).randbytes(5000) + b"SEFT",
    "embedded jpeg": JPEG_FILES["jpeg"],
}


@pytest.mark.parametrize("name", JPEG_FILES)
@pytest.mark.parametrize("trailer", TRAILERS)
def test_jpeg_without_end_marker_is_decoded(name, trailer):
    expected = decode_image(JPEG_FILES[name], 32).pixels
    data = JPEG_FILES[name].removesuffix(END_MARKER) + TRAILERS[trailer]
    np.testing.assert_array_equal(decode_image(data, 32).pixels, expected)
    copy, _, _ = transcode_image(data)
    np.testing.assert_array_equal(decode_image(copy, 32).pixels, expected)
    assert PATIENT_NAME.encode() not in copy


def test_jpeg_without_end_marker_may_end_in_zero_bytes():
    image = make_image(2, 400, 400)
    image.paste("black", (0, 200, 400, 400))
    data = encode_image(image, optimize=True)
    assert bytes(64) in data
    np.testing.assert_array_equal(decode_image(data[:-2], 32).pixels, decode_image(data, 32).pixels)


@pytest.mark.parametrize("name", JPEG_FILES)
@pytest.mark.parametrize("trailer", TRAILERS)
@pytest.mark.parametrize("fraction", [0.5, 0.97])
def test_truncated_jpeg_is_rejected_with_any_trailer(name, trailer, fraction):
    data = JPEG_FILES[name]
    with pytest.raises(ImageError, match="truncated"):
        decode_image(data[: int(len(data) * fraction)] + TRAILERS[trailer], 32)


@pytest.mark.parametrize("name", JPEG_FILES)
@pytest.mark.parametrize("ending", [END_MARKER, bytes(20_000)], ids=["end marker", "zeros"])
def test_truncated_jpeg_is_rejected_with_end_marker_and_in_dicom(name, ending):
    stream = JPEG_FILES[name][: len(JPEG_FILES[name]) // 2] + ending
    for data in (stream, encode_dicom(REFERENCE_SAMPLES, "YBR_FULL_422", uid.JPEGBaseline8Bit, stream)):
        with pytest.raises(ImageError, match="truncated"):
            decode_image(data, 32)


@pytest.mark.parametrize("ending", [b"", END_MARKER])
def test_jpeg_truncated_at_a_restart_boundary_is_rejected(ending):
    data = JPEG_FILES["jpeg restart markers"]
    with pytest.raises(ImageError, match="truncated"):
        decode_image(data[: data.index(b"\xff\xd4")] + ending, 32)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_grey_jpeg_is_not_mistaken_for_a_truncated_one(options):
    data = encode_image(Image.new("RGB", (64, 64), (128, 128, 128)), **options)
    assert (decode_image(data, 32).pixels == 128).all()
