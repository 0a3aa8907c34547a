"""Exceptions for files that cannot be decoded. Messages never quote a file's metadata, which can name a patient."""

from skinray.errors import InputError


class ImageError(InputError):
    """The input cannot be decoded to a complete image."""


class NotAnImageError(ImageError):
    """The content matches no known image format."""


class UnsupportedFormatError(ImageError):
    """The content is an image in a format that skinray recognises but does not decode, such as camera raw."""


class FileTooLargeError(ImageError):
    """The file exceeds `MAX_FILE_BYTES`, so its content was not inspected."""


class TransientDecodeError(ImageError):
    """Decoding failed because of this machine's state, not the file's content.

    Never store it as an error row: the same bytes can decode on a later attempt.
    """


class DecoderKilledError(TransientDecodeError):
    """The decoder process ran out of memory, stalled or was killed by another process."""


class MissingDecoderError(TransientDecodeError):
    """The format needs a package that is not installed. The message names the package."""
