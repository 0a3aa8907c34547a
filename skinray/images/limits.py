"""Size limits on image files and their dimensions."""

from skinray.images.errors import FileTooLargeError, ImageError

MAX_FILE_BYTES = 200_000_000
MAX_PIXELS = 150_000_000
# JPEG's own limit. Resampling a longer strip would allocate gigabytes, however few pixels it has.
MAX_SIDE_LENGTH = 65_500

PIXEL_LIMIT_MESSAGE = f"the image is larger than the limit of {MAX_PIXELS // 10**6} megapixels"


def check_file_size(byte_count: int) -> None:
    """Raise `FileTooLargeError` if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise FileTooLargeError(
            f"the file has {byte_count / 1e6:,.1f} MB, and the limit is {MAX_FILE_BYTES // 10**6} MB"
        )


def check_dimensions(width: int, height: int) -> None:
    """Raise `ImageError` if a `width` × `height` image is empty or exceeds `MAX_PIXELS` or `MAX_SIDE_LENGTH`."""
    if width < 1 or height < 1:
        raise ImageError("the image has no pixels")
    if width * height > MAX_PIXELS:
        raise ImageError(PIXEL_LIMIT_MESSAGE)
    if max(width, height) > MAX_SIDE_LENGTH:
        raise ImageError(f"a side of the image is longer than the limit of {MAX_SIDE_LENGTH:,} pixels")
