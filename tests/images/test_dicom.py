import io
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from skinray import images
from skinray.images import ImageError
from tests.support.images import (
    REFERENCE_IMAGE,
    REFERENCE_PALETTE_IMAGE,
    REFERENCE_SAMPLES,
    compute_mean_difference,
    encode_dicom,
    encode_image,
    encode_lossless_jpeg,
    get_lossless_files,
)

CHANNELS = ("Red", "Green", "Blue")
PALETTE = np.reshape(REFERENCE_PALETTE_IMAGE.getpalette(), (256, 3))
PALETTE_INDICES = np.asarray(REFERENCE_PALETTE_IMAGE)
SYNTAX_BY_WORD_TYPE = {"<u2": uid.ExplicitVRLittleEndian, ">u2": uid.ExplicitVRBigEndian}


def decode_pixels(data: bytes) -> np.ndarray:
    """Return the sRGB pixels of `data` at its original size."""
    return np.asarray(images.load_image(data, 1000).to_srgb())


def encode_palette_dicom(indices, descriptor, tables, word_type="<u2", prefix="") -> bytes:
    """Return a PALETTE COLOR file whose three `tables` of 16-bit words are stored as `word_type`."""
    tags = {}
    for channel, words in zip(CHANNELS, tables, strict=True):
        tags[f"{channel}PaletteColorLookupTableDescriptor"] = list(descriptor)
        tags[f"{prefix}{channel}PaletteColorLookupTableData"] = np.asarray(words, word_type).tobytes()
    return encode_dicom(indices, "PALETTE COLOR", SYNTAX_BY_WORD_TYPE[word_type], **tags)


def pack_bytes(values) -> np.ndarray:
    """Return 8-bit `values` as 16-bit words, two to a word."""
    return np.frombuffer(bytes([*values, *[0] * (len(values) % 2)]), "<u2")


def remove_first_segment(jpeg: bytes) -> bytes:
    """Return `jpeg` without its JFIF or Adobe segment."""
    return jpeg[:2] + jpeg[4 + int.from_bytes(jpeg[4:6]) :]


@pytest.mark.parametrize("word_type", SYNTAX_BY_WORD_TYPE)
@pytest.mark.parametrize(
    ("declared_depth", "encode_table"),
    [
        pytest.param(16, lambda table: table * 257, id="16-bit"),
        pytest.param(16, lambda table: table * 256, id="16-bit with zero low bytes"),
        pytest.param(16, lambda table: table, id="8-bit declared as 16-bit"),
        pytest.param(8, lambda table: table, id="8-bit in 16-bit words"),
        pytest.param(8, pack_bytes, id="8-bit packed"),
    ],
)
def test_palette_is_applied(word_type, declared_depth, encode_table):
    data = encode_palette_dicom(PALETTE_INDICES, (256, 0, declared_depth), map(encode_table, PALETTE.T), word_type)
    np.testing.assert_array_equal(decode_pixels(data), REFERENCE_SAMPLES)


def test_palette_maps_16_bit_indices_from_its_first_index():
    tables = [pack_bytes([0] * 300 + list(table)) for table in PALETTE.T]
    data = encode_palette_dicom(PALETTE_INDICES.astype(np.uint16) + 1300, (556, 1000, 8), tables)
    np.testing.assert_array_equal(decode_pixels(data), REFERENCE_SAMPLES)


@pytest.mark.parametrize("word_type", SYNTAX_BY_WORD_TYPE)
@pytest.mark.parametrize("bit_depth", [8, 16])
def test_segmented_palette_is_expanded(word_type, bit_depth):
    # A discrete segment, a linear one, and an indirect one that repeats both from offset 0.
    if bit_depth == 8:
        table = pack_bytes([0, 2, 10, 20, 1, 2, 60, 2, 2, 0, 0, 0, 0])
    else:
        table = [0, 2, 10 * 257, 20 * 257, 1, 2, 60 * 257, 2, 2, 0, 0]
    indices = np.arange(8, dtype=np.uint8).reshape(2, 4)
    data = encode_palette_dicom(indices, (8, 0, bit_depth), [table] * 3, word_type, prefix="Segmented")
    assert decode_pixels(data)[:, :, 0].tolist() == [[10, 20, 40, 60]] * 2


@pytest.mark.parametrize("subsampling", ["4:2:2", "4:2:0"])
@pytest.mark.parametrize("has_jfif_segment", [False, True])
def test_rgb_tag_on_a_ycbcr_jpeg_is_overridden(subsampling, has_jfif_segment):
    jpeg = encode_image(REFERENCE_IMAGE, quality=98, subsampling=subsampling)
    stream = jpeg if has_jfif_segment else remove_first_segment(jpeg)
    data = encode_dicom(REFERENCE_SAMPLES, "RGB", uid.JPEGBaseline8Bit, stream)
    assert compute_mean_difference(decode_pixels(data), decode_pixels(jpeg)) < 0.1


def test_rgb_tag_applies_to_a_jpeg_that_declares_no_colour_space():
    stream = remove_first_segment(encode_image(REFERENCE_IMAGE, quality=98, keep_rgb=True))
    stream = stream.replace(b"R\x11\0G\x11\0B\x11\0", b"\1\x11\0\2\x11\0\3\x11\0").replace(
        b"R\0G\0B\0", b"\1\0\2\0\3\0"
    )
    data = encode_dicom(REFERENCE_SAMPLES, "RGB", uid.JPEGBaseline8Bit, stream)
    assert compute_mean_difference(decode_pixels(data), REFERENCE_SAMPLES) < 1.5


def test_rgb_tag_on_a_jpeg_with_chroma_tables_is_rejected():
    stream = remove_first_segment(encode_image(REFERENCE_IMAGE, subsampling="4:4:4"))
    with pytest.raises(ImageError, match="ambiguous"):
        decode_pixels(encode_dicom(REFERENCE_SAMPLES, "RGB", uid.JPEGBaseline8Bit, stream))


@pytest.mark.parametrize("bit_depth", [12, 16])
def test_greyscale_lossless_jpeg_is_decoded(bit_depth):
    grey = np.asarray(REFERENCE_IMAGE.convert("L"))
    samples = grey.astype(np.uint16) << (bit_depth - 8)
    stream = encode_lossless_jpeg(samples, bit_depth, "GRAYSCALE")
    data = encode_dicom(samples, "MONOCHROME2", uid.JPEGLosslessSV1, stream, BitsStored=bit_depth)
    np.testing.assert_array_equal(decode_pixels(data)[:, :, 0], grey)


@pytest.mark.parametrize(
    ("syntax", "stream"),
    [
        pytest.param(uid.JPEGLosslessSV1, encode_lossless_jpeg(REFERENCE_SAMPLES), id="jpeg lossless"),
        pytest.param(uid.JPEGBaseline8Bit, encode_image(REFERENCE_IMAGE, keep_rgb=True), id="jpeg rgb"),
        pytest.param(uid.JPEGLSLossless, imagecodecs.jpegls_encode(REFERENCE_SAMPLES), id="jpeg-ls"),
        pytest.param(uid.JPEG2000, imagecodecs.jpeg2k_encode(REFERENCE_SAMPLES, codecformat="J2K"), id="jpeg 2000"),
        pytest.param(uid.HTJ2K, imagecodecs.htj2k_encode(REFERENCE_SAMPLES), id="htj2k"),
    ],
)
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_truncated_frame_in_a_complete_file_is_rejected(syntax, stream, ending):
    with pytest.raises(ImageError, match="truncated"):
        decode_pixels(encode_dicom(REFERENCE_SAMPLES, "RGB", syntax, bytes(stream[: len(stream) // 2]) + ending))


@pytest.mark.parametrize("name", ["dicom", "dicom implicit", "dicom deflated", "dicom rle", "dicom htj2k 8-bit"])
@pytest.mark.parametrize("removed_byte_count", [128, 132])
def test_file_without_preamble_is_decoded(name, removed_byte_count):
    np.testing.assert_array_equal(decode_pixels(get_lossless_files()[name][removed_byte_count:]), REFERENCE_SAMPLES)


def remove_file_meta(data: bytes) -> bytes:
    group_length = pydicom.dcmread(io.BytesIO(data)).file_meta.FileMetaInformationGroupLength
    return data[144 + group_length :]


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_file_without_file_meta_is_decoded(syntax):
    data = remove_file_meta(encode_dicom(REFERENCE_SAMPLES, syntax=syntax))
    np.testing.assert_array_equal(decode_pixels(data), REFERENCE_SAMPLES)


def test_compressed_file_without_file_meta_names_the_missing_header():
    with pytest.raises(ImageError, match=r"header.*is missing"):
        decode_pixels(remove_file_meta(get_lossless_files()["dicom rle"]))


def test_missing_decoder_error_names_the_package(monkeypatch):
    data = get_lossless_files()["dicom htj2k 8-bit"]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "imagecodecs", None)
        with pytest.raises(images.TransientDecodeError, match="pip install imagecodecs"):
            decode_pixels(data)
    np.testing.assert_array_equal(decode_pixels(data), REFERENCE_SAMPLES)


def test_unsupported_transfer_syntax_is_named():
    with pytest.raises(images.UnsupportedFormatError, match="MPEG2"):
        decode_pixels(encode_dicom(REFERENCE_SAMPLES, "RGB", uid.MPEG2MPML, b"video"))


def test_unsupported_photometric_interpretation_is_rejected():
    with pytest.raises(images.UnsupportedFormatError, match="photometric interpretation"):
        decode_pixels(encode_dicom(REFERENCE_SAMPLES, PhotometricInterpretation="YBR_PARTIAL_422"))


def test_multi_frame_file_is_rejected():
    with pytest.raises(ImageError, match="several frames"):
        decode_pixels(encode_dicom(np.stack([REFERENCE_SAMPLES, REFERENCE_SAMPLES])))
