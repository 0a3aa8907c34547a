"""Checksums that cover every byte of a Parquet file, and that are verified for the bytes read.

Parquet's own checksums cover page data, but not page headers or the footer. So a section is inserted between the row
groups and the footer, where other readers do not look:

    row groups | CRC-32 of each block of the row groups | `_TRAILER` | footer
"""

import io
import struct
import zlib
from typing import BinaryIO

_BLOCK_BYTES = 32_768
# How much of the end of a file the first request reads. It usually includes the whole footer.
_TAIL_BYTES = 65_536
_MAGIC = b"SKRYCRC1"
# The size of the row groups, the CRC-32 of the footer, and `_MAGIC`.
_TRAILER = struct.Struct("<QI8s")
_CHECKSUM = struct.Struct("<I")
# A footer ends with the size of its metadata and `PAR1`.
_FOOTER_SUFFIX_BYTES = 8


class ChecksumError(ValueError):
    """The bytes of a file differ from those that were written."""


def add_checksums(parquet_data: bytes) -> bytes:
    """Return the Parquet file `parquet_data` with the checksum section inserted."""
    footer = parquet_data[-_get_footer_size(parquet_data) :]
    body = memoryview(parquet_data)[: -len(footer)]
    return b"".join([body, _compute_checksums(body), _TRAILER.pack(len(body), zlib.crc32(footer), _MAGIC), footer])


class VerifiedFile(io.RawIOBase):
    """A view of the Parquet file `file` whose reads raise ChecksumError. A file without the section is not verified.

    Attributes:
        footer: The verified footer. Pass it to the Parquet reader, since `read` serves only the row groups.
        has_io_error: Whether reading `file` failed. Arrow raises OSError both for that and for malformed content.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = 0
        self.has_io_error = False
        self._size = file.seek(0, io.SEEK_END)
        self._tail = b""
        self._tail = self._read_range(max(self._size - _TAIL_BYTES, 0), self._size)
        footer_start = self._size - _get_footer_size(self._tail)
        if footer_start < 0:
            raise ChecksumError("the file is truncated")
        self.footer = self._read_range(footer_start, self._size)

        self._body_size = footer_start
        self._checksums: bytes | None = None
        trailer_start = max(footer_start - _TRAILER.size, 0)
        trailer = self._read_range(trailer_start, footer_start)
        if trailer.endswith(_MAGIC):
            self._body_size, footer_checksum, _ = _TRAILER.unpack(trailer)
            checksums_size = -(-self._body_size // _BLOCK_BYTES) * _CHECKSUM.size
            if footer_checksum != zlib.crc32(self.footer) or self._body_size + checksums_size != trailer_start:
                raise ChecksumError("the footer does not match its checksum")
            self._checksums = self._read_range(self._body_size, trailer_start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = min(self._position, self._body_size)
        end = self._body_size if size < 0 else min(start + size, self._body_size)
        self._position = end
        if self._checksums is None:
            return self._read_range(start, end)
        first_block = start // _BLOCK_BYTES
        end_block = -(-end // _BLOCK_BYTES)
        offset = first_block * _BLOCK_BYTES
        blocks = self._read_range(offset, min(end_block * _BLOCK_BYTES, self._body_size))
        expected = self._checksums[first_block * _CHECKSUM.size : end_block * _CHECKSUM.size]
        if _compute_checksums(memoryview(blocks)) != expected:
            raise ChecksumError(f"bytes {offset:,} to {offset + len(blocks):,} do not match their checksum")
        return blocks[start - offset : end - offset]

    def _read_range(self, start: int, end: int) -> bytes:
        tail_start = self._size - len(self._tail)
        if start >= tail_start:
            return self._tail[start - tail_start : end - tail_start]
        try:
            self._file.seek(start)
            return self._file.read(end - start)
        except Exception:
            self.has_io_error = True
            raise


def _get_footer_size(tail: bytes) -> int:
    return int.from_bytes(tail[-_FOOTER_SUFFIX_BYTES:][:4], "little") + _FOOTER_SUFFIX_BYTES


def _compute_checksums(data: memoryview) -> bytes:
    starts = range(0, len(data), _BLOCK_BYTES)
    return b"".join(_CHECKSUM.pack(zlib.crc32(data[start : start + _BLOCK_BYTES])) for start in starts)
