"""Generate test images and encode them in the formats that skinray reads."""

import functools
import io
import struct
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
from PIL import ExifTags, Image, ImageCms
from pydicom import uid
from pydicom.encaps import encapsulate

pillow_heif.register_heif_opener()

PATIENT_NAME = "Secret^Patient"
LOSSLESS_HEIF_OPTIONS = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The transposition that each EXIF orientation reverses.
STORED_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def make_image(seed: int, width: int = 96, height: int = 72) -> Image.Image:
    """Return a smooth random RGB image that differs for each `seed`."""
    coarse = np.random.default_rng(seed).integers(40, 240, (14, 18, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


# It has 256 colours, so that palette formats are lossless too.
REFERENCE_PALETTE_IMAGE = make_image(0, 101, 75).quantize(256)
REFERENCE_IMAGE = REFERENCE_PALETTE_IMAGE.convert("RGB")
REFERENCE_SAMPLES = np.asarray(REFERENCE_IMAGE)
REFERENCE_SAMPLES_16_BIT = REFERENCE_SAMPLES.astype(np.uint16) * 257


def compute_mean_difference(actual: np.ndarray | Image.Image, expected: np.ndarray | Image.Image) -> float:
    """Return the mean absolute difference of two images, in levels."""
    return float(np.abs(np.asarray(actual, int) - np.asarray(expected, int)).mean())


def encode_image(image: Image.Image, format_name: str = "JPEG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, format_name, **options)
    return file.getvalue()


def encode_exif(**tags) -> bytes:
    exif = Image.Exif()
    exif.update({ExifTags.Base[name]: value for name, value in tags.items()})
    return exif.tobytes()


def encode_png_chunk(chunk_type: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))


def encode_raw_png(width: int, height: int, bit_depth: int, colour_type: int, rows: bytes) -> bytes:
    """Return a PNG that Pillow cannot write: 16-bit colour, or a header that declares more pixels than `rows` has."""
    header = encode_png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bit_depth, colour_type, 0, 0, 0))
    body = encode_png_chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + header + body + encode_png_chunk(b"IEND", b"")


def encode_lossless_jpeg(samples: np.ndarray, bit_depth: int = 8, colour_space: str = "RGB") -> bytes:
    options = {"colorspace": colour_space, "outcolorspace": colour_space, "subsampling": "444"}
    return bytes(imagecodecs.jpeg8_encode(samples, lossless=True, bitspersample=bit_depth, **options))


def encode_dicom(
    samples: np.ndarray,
    interpretation: str = "RGB",
    syntax: uid.UID = uid.ExplicitVRLittleEndian,
    stream: bytes | None = None,
    **tags,
) -> bytes:
    """Return a DICOM file of `samples`, or of the compressed frame `stream` if pydicom cannot encode `syntax`."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.VLPhotographicImageStorage
    dataset.SOPInstanceUID = "1.2.3"
    dataset.PatientName = PATIENT_NAME
    native_interpretation = "RGB" if stream is not None and samples.ndim == 3 else interpretation
    dataset.set_pixel_data(samples, native_interpretation, 8 * samples.itemsize, generate_instance_uid=False)
    if stream is not None:
        dataset.PixelData = encapsulate([bytes(stream)])
        dataset.PhotometricInterpretation = interpretation
    elif syntax.is_compressed:
        dataset.compress(syntax, generate_instance_uid=False)
    dataset.file_meta.TransferSyntaxUID = syntax
    for name, value in tags.items():
        setattr(dataset, name, value)
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


@functools.cache
def get_lossless_files() -> dict[str, bytes]:
    """Return files that decode to exactly `REFERENCE_IMAGE`, by format description."""
    image = REFERENCE_IMAGE
    samples = REFERENCE_SAMPLES
    samples_16_bit = REFERENCE_SAMPLES_16_BIT
    rows_16_bit = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples_16_bit)
    files = {
        "png": encode_image(image, "PNG"),
        "png alpha": encode_image(image.convert("RGBA"), "PNG"),
        "png palette": encode_image(REFERENCE_PALETTE_IMAGE, "PNG"),
        "png 16-bit": encode_raw_png(*image.size, 16, 2, rows_16_bit),
        "png sRGB profile": encode_image(image, "PNG", icc_profile=SRGB_PROFILE),
        "bmp": encode_image(image, "BMP"),
        "gif": encode_image(REFERENCE_PALETTE_IMAGE, "GIF"),
        "tiff": encode_image(image, "TIFF"),
        "tiff lzw": encode_image(image, "TIFF", compression="tiff_lzw"),
        "tiff cmyk": encode_image(image.convert("CMYK"), "TIFF"),
        "bigtiff": encode_image(image, "TIFF", big_tiff=True),
        "webp": encode_image(image, "WEBP", lossless=True),
        "heic": encode_image(image, "HEIF", **LOSSLESS_HEIF_OPTIONS),
        "jpeg lossless": encode_lossless_jpeg(samples),
        "dicom": encode_dicom(samples),
        "dicom implicit": encode_dicom(samples, syntax=uid.ImplicitVRLittleEndian),
        "dicom 16-bit": encode_dicom(samples_16_bit),
        "dicom planar": encode_dicom(samples, PlanarConfiguration=1, PixelData=samples.transpose(2, 0, 1).tobytes()),
        "dicom deflated": encode_dicom(samples, syntax=uid.DeflatedExplicitVRLittleEndian),
        "dicom rle": encode_dicom(samples, syntax=uid.RLELossless),
        "dicom jpeg 2000 in jp2": encode_dicom(samples, "RGB", uid.JPEG2000Lossless, encode_image(image, "JPEG2000")),
    }
    for frame in (samples, samples_16_bit):
        bit_depth = 8 * frame.itemsize
        jpeg_2000 = imagecodecs.jpeg2k_encode(frame, codecformat="J2K", reversible=True)
        for name, interpretation, syntax, stream in (
            ("jpeg lossless", "RGB", uid.JPEGLosslessSV1, encode_lossless_jpeg(frame, bit_depth)),
            ("jpeg-ls", "RGB", uid.JPEGLSLossless, imagecodecs.jpegls_encode(frame)),
            ("jpeg 2000", "YBR_RCT", uid.JPEG2000Lossless, jpeg_2000),
            ("htj2k", "YBR_RCT", uid.HTJ2KLossless, imagecodecs.htj2k_encode(frame, reversible=True)),
        ):
            files[f"dicom {name} {bit_depth}-bit"] = encode_dicom(frame, interpretation, syntax, stream)
    return files


@functools.cache
def get_lossy_files() -> dict[str, bytes]:
    """Return files that decode to nearly `REFERENCE_IMAGE`, by format description."""
    image = REFERENCE_IMAGE
    samples = REFERENCE_SAMPLES
    ycbcr = pydicom.pixels.convert_color_space(samples, "RGB", "YBR_FULL")
    jpeg = encode_image(image, quality=98, subsampling=0)
    rgb_jpeg = encode_image(image, quality=98, keep_rgb=True)
    jpeg_12_bit = imagecodecs.jpeg8_encode(REFERENCE_SAMPLES_16_BIT >> 4, 98, subsampling="444", bitspersample=12)
    return {
        "jpeg": jpeg,
        "jpeg progressive": encode_image(image, quality=98, subsampling=0, progressive=True),
        "jpeg restart markers": encode_image(image, quality=98, subsampling=0, restart_marker_rows=1),
        "jpeg cmyk": encode_image(image.convert("CMYK"), quality=98),
        "jpeg rgb": rgb_jpeg,
        "avif": encode_image(image, "AVIF", quality=100, subsampling="4:4:4"),
        "dicom ybr": encode_dicom(ycbcr, "YBR_FULL"),
        "dicom ybr rle": encode_dicom(ycbcr, "YBR_FULL", uid.RLELossless),
        "dicom ybr jpeg lossless": encode_dicom(ycbcr, "YBR_FULL", uid.JPEGLossless, encode_lossless_jpeg(ycbcr)),
        "dicom ybr jpeg-ls": encode_dicom(ycbcr, "YBR_FULL", uid.JPEGLSLossless, imagecodecs.jpegls_encode(ycbcr)),
        "dicom htj2k lossy": encode_dicom(samples, "YBR_ICT", uid.HTJ2K, imagecodecs.htj2k_encode(samples, 0.002)),
        "dicom jpeg ybr": encode_dicom(samples, "YBR_FULL_422", uid.JPEGBaseline8Bit, jpeg),
        "dicom jpeg rgb": encode_dicom(samples, "RGB", uid.JPEGBaseline8Bit, rgb_jpeg),
        "dicom jpeg mislabelled rgb": encode_dicom(samples, "RGB", uid.JPEGBaseline8Bit, jpeg),
        "dicom jpeg 12-bit": encode_dicom(
            REFERENCE_SAMPLES_16_BIT, "YBR_FULL", uid.JPEGExtended12Bit, jpeg_12_bit, BitsStored=12, HighBit=11
        ),
    }
