"""Inspect and edit the segments of a JPEG stream without re-encoding its pixels."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from skinray.images.errors import ImageError

_START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"
_END_MARKER = END_OF_IMAGE[1]
_SCAN_MARKER = 0xDA
_RESTART_INTERVAL_MARKER = 0xDD
_JFIF_MARKER = 0xE0
_ADOBE_MARKER = 0xEE
_COMMENT_MARKER = 0xFE
_JPEG_LS_FRAME_MARKER = 0xF7
_FRAME_MARKERS = frozenset({*range(0xC0, 0xD0), _JPEG_LS_FRAME_MARKER}) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAME_MARKERS = frozenset({0xC2, 0xC6, 0xCA, 0xCE})
_LOSSLESS_FRAME_MARKERS = frozenset({0xC3, 0xC7, 0xCB, 0xCF})
_COEFFICIENT_COUNT = 64
_MINIMAL_JFIF_SEGMENT = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"

# Inside entropy-coded data, FF is followed by a stuffed zero, a restart marker or more padding.
_SEGMENT_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_ANY_MARKER = re.compile(rb"\xff[^\x00\xff]")
_NON_RESTART_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
# Zero fill, text and a field of Samsung's trailer. None contains a marker, so a decoder would read them as pixels.
_TRAILER_START = re.compile(rb"\0{16}|[\t-~]{64}|\0\0...\0\0\0[A-Za-z_]{8}", re.DOTALL)
# A scan's own last bytes may be zeros.
_TRAILER_OVERLAP_BYTES = 2
_MIN_TRAILER_BYTES = 4
_NOISE = bytes(range(1, 255)) * 4
# A decoder skips this after a complete scan, and decodes it after a truncated one, even at a restart boundary.
_SCAN_PADDING = _NOISE + b"".join(bytes([0xFF, marker]) + _NOISE for marker in range(0xD0, 0xD8))

TRUNCATED_MESSAGE = "the JPEG file is truncated or damaged"

# Decodes a stream, and returns a value that is equal for equal pixels.
PixelDigestFn = Callable[[bytes], object]


class FrameHeader(NamedTuple):
    """The start-of-frame segment of a JPEG or JPEG-LS stream. The `bytes` fields have one element per component."""

    width: int
    height: int
    is_progressive: bool
    is_lossless: bool
    component_ids: bytes
    sampling_factors: bytes
    quantization_table_ids: bytes


class _Segment(NamedTuple):
    marker: int
    offset: int
    # Includes the marker, and for a scan the entropy-coded data.
    data: bytes


def read_frame_header(data: bytes) -> FrameHeader:
    """Parse the frame header of the stream `data`."""
    segment = next((segment for segment in _iter_segments(data) if segment.marker in _FRAME_MARKERS), None)
    if segment is None:
        raise ImageError(TRUNCATED_MESSAGE)
    return FrameHeader(
        width=int.from_bytes(segment.data[7:9]),
        height=int.from_bytes(segment.data[5:7]),
        is_progressive=segment.marker in _PROGRESSIVE_FRAME_MARKERS,
        is_lossless=segment.marker in _LOSSLESS_FRAME_MARKERS,
        component_ids=segment.data[10::3],
        sampling_factors=segment.data[11::3],
        quantization_table_ids=segment.data[12::3],
    )


def read_ycbcr_flag(data: bytes) -> bool | None:
    """Return whether the stream `data` declares YCbCr rather than RGB components, or None if it declares neither."""
    header = read_frame_header(data)
    if header.component_ids.upper() == b"RGB":
        return False
    segments = list(itertools.takewhile(lambda segment: segment.marker != _SCAN_MARKER, _iter_segments(data)))
    if adobe_segment := next(filter(_is_adobe_segment, segments), None):
        return adobe_segment.data[15] != 0
    is_subsampled = len(set(header.sampling_factors)) > 1
    return True if is_subsampled or any(map(_is_jfif_segment, segments)) else None


def strip_metadata(data: bytes) -> bytes:
    """Return the stream `data` without EXIF, XMP, ICC profiles, comments, thumbnails or trailing bytes."""
    parts = [_START_OF_IMAGE]
    for segment in _iter_segments(data):
        # The JFIF and Adobe segments tell a decoder whether the components are YCbCr or RGB.
        if _is_jfif_segment(segment):
            parts.append(_MINIMAL_JFIF_SEGMENT)
        elif _is_adobe_segment(segment):
            parts.append(b"\xff\xee\x00\x0e" + segment.data[4:16])
        elif not _JFIF_MARKER <= segment.marker <= _COMMENT_MARKER:
            parts.append(segment.data)
    return b"".join(parts)


def is_terminated(data: bytes, header: FrameHeader) -> bool:
    """Return whether the stream `data` has all its scans and an end marker. Pillow checks neither."""
    if header.is_progressive and _find_last_scan(data, header) is None:
        return False
    return data.endswith(END_OF_IMAGE) or any(segment.marker == _END_MARKER for segment in _iter_segments(data))


def extract_complete_stream(data: bytes, header: FrameHeader, compute_digest: PixelDigestFn) -> bytes:
    """Return `data` up to the end of its last scan, plus an end marker. Raise `ImageError` if pixels are missing.

    libjpeg fills in missing pixels without an error. A scan is therefore tested by appending noise to it, which
    changes the result of `compute_digest` only if the decoder needed more data.
    """

    def is_complete(end: int) -> bool:
        scans = data[:end].rstrip(b"\xff")
        return compute_digest(scans + END_OF_IMAGE) == compute_digest(scans + _SCAN_PADDING + END_OF_IMAGE)

    scan_range = _find_last_scan(data, header)
    if scan_range is None:
        raise ImageError(TRUNCATED_MESSAGE)
    start, end = scan_range
    if not data.startswith(END_OF_IMAGE, end):
        trailer = _TRAILER_START.search(data, start, end)
        # A scan that needs the last bytes of the file has no trailer, whatever its data resembles.
        if trailer and is_complete(end - _MIN_TRAILER_BYTES):
            end = trailer.start() + _TRAILER_OVERLAP_BYTES
    if not is_complete(end):
        raise ImageError(TRUNCATED_MESSAGE)
    return data[:end] + END_OF_IMAGE


def _find_last_scan(data: bytes, header: FrameHeader) -> tuple[int, int] | None:
    """Return the start and end offsets of the scan that completes the image, or None if a scan is missing."""
    end_marker = _ANY_MARKER
    scanned_component_count = 0
    final_coefficients: set[tuple[int, int]] = set()
    for marker, offset, segment in _iter_segments(data):
        if marker == _RESTART_INTERVAL_MARKER:
            end_marker = _NON_RESTART_MARKER if any(segment[4:6]) else _ANY_MARKER
        if marker != _SCAN_MARKER:
            continue
        if header.is_progressive:
            components_end = 5 + 2 * segment[4]
            first, last, approximation = segment[components_end : components_end + 3]
            if not approximation & 0xF:  # no later scan refines these coefficients
                final_coefficients.update(itertools.product(segment[5:components_end:2], range(first, last + 1)))
            scanned_component_count = len(final_coefficients) // _COEFFICIENT_COUNT
        else:
            scanned_component_count += segment[4]
        if scanned_component_count >= len(header.component_ids):
            start = offset + 2 + int.from_bytes(segment[2:4])
            match = end_marker.search(data, start)
            return start, match.start() if match else len(data)
    return None


def _is_jfif_segment(segment: _Segment) -> bool:
    return segment.marker == _JFIF_MARKER and segment.data[4:9] == b"JFIF\x00"


def _is_adobe_segment(segment: _Segment) -> bool:
    return segment.marker == _ADOBE_MARKER and segment.data[4:9] == b"Adobe" and len(segment.data) >= 16


def _iter_segments(data: bytes) -> Iterator[_Segment]:
    """Yield the segments of the stream `data`, up to and including its end marker."""
    match = _SEGMENT_MARKER.search(data, len(_START_OF_IMAGE))
    while match and match[0] != END_OF_IMAGE:
        start = match.start()
        marker = match[0][1]
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        match = _SEGMENT_MARKER.search(data, end)
        if marker == _SCAN_MARKER:
            end = match.start() if match else len(data)
        yield _Segment(marker, start, data[start:end])
    if match:
        yield _Segment(_END_MARKER, match.start(), END_OF_IMAGE)
