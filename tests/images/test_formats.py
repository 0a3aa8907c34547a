import imagecodecs
import pytest
from PIL import ExifTags

from skinray.images import NotAnImageError, UnsupportedFormatError, decode_image
from tests.support.images import REFERENCE_IMAGE, REFERENCE_SAMPLES, encode_exif, encode_image

UNSUPPORTED_FILES = {
    "jpeg xl codestream": (imagecodecs.jpegxl_encode(REFERENCE_SAMPLES, effort=1), "JPEG XL"),
    "jpeg xl container": (imagecodecs.jpegxl_encode(REFERENCE_SAMPLES, effort=1, usecontainer=True), "JPEG XL"),
    "jpeg xr": (imagecodecs.jpegxr_encode(REFERENCE_SAMPLES), "JPEG XR"),
    "jp2": (encode_image(REFERENCE_IMAGE, "JPEG2000"), "JPEG 2000"),
    "ppm": (encode_image(REFERENCE_IMAGE, "PPM"), "Netpbm"),
    "cr2": (b"II*\0\x10\0\0\0CR\x02\0" + bytes(500), "raw.*CR2"),
    "cr3": (b"\0\0\0\x18ftypcrx \0\0\0\x01crx isom" + bytes(500), "raw.*CR3"),
    "orf": (b"IIRO\x08\0\0\0" + bytes(500), "raw.*ORF"),
    "raf": (b"FUJIFILMCCD-RAW 0201" + bytes(500), "raw.*RAF"),
    "rw2": (b"IIU\0\x18\0\0\0" + bytes(500), "raw.*RW2"),
    "dng": (encode_image(REFERENCE_IMAGE, "TIFF", tiffinfo={ExifTags.Base.DNGVersion: b"\1\4\0\0"}), "raw.*DNG"),
    "nef": (encode_image(REFERENCE_IMAGE, "TIFF", tiffinfo={ExifTags.Base.NewSubfileType: 1}), "raw.*NEF"),
    # The first directory of these has no image at all.
    "arw": (encode_exif(SubIFDs=100).removeprefix(b"Exif\0\0") + bytes(500), "raw.*ARW"),
    "pef": (encode_exif(PhotometricInterpretation=32803).removeprefix(b"Exif\0\0") + bytes(500), "raw.*PEF"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_unsupported_format_error_names_the_format(name):
    data, expected_format = UNSUPPORTED_FILES[name]
    with pytest.raises(UnsupportedFormatError, match=expected_format):
        decode_image(bytes(data), 32)


@pytest.mark.parametrize("data", [b"", b"BMI and other notes on this patient", b"P1 was seen", b"%PDF-1.7", bytes(500)])
def test_other_content_raises_not_an_image_error(data):
    with pytest.raises(NotAnImageError):
        decode_image(data, 32)
