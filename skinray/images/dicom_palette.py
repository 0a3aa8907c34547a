"""Apply the lookup tables of a PALETTE COLOR image (DICOM PS3.3, C.7.6.3.1.5 and C.7.9.2).

`pydicom.pixels.apply_color_lut` ignores the byte order of plain tables, and wraps indices above 255 in 8-bit ones.
"""

import numpy as np
import pydicom
from numpy.typing import NDArray

from skinray.images.colour import Samples, scale_to_uint8

_MAX_ENTRY_COUNT = 2**16
_DISCRETE_SEGMENT = 0
_LINEAR_SEGMENT = 1
_INDIRECT_SEGMENT = 2


def apply_palette(indices: Samples, dataset: pydicom.Dataset) -> NDArray[np.uint8]:
    """Return the 8-bit RGB or RGBA pixels for `indices`, looked up in the palette of `dataset`."""
    entry_count, first_index, _ = dataset.RedPaletteColorLookupTableDescriptor
    entry_count = entry_count or _MAX_ENTRY_COUNT
    palette = np.stack([_read_table(dataset, channel, entry_count) for channel in ("Red", "Green", "Blue")], axis=-1)
    palette = _scale_entries(palette)
    if "AlphaPaletteColorLookupTableData" in dataset or "SegmentedAlphaPaletteColorLookupTableData" in dataset:
        palette = np.column_stack([palette, _scale_entries(_read_table(dataset, "Alpha", entry_count))])
    colours: NDArray[np.uint8] = palette.take(indices.astype(np.int32) - first_index, axis=0, mode="clip")
    return colours


def _scale_entries(entries: Samples) -> NDArray[np.uint8]:
    """Scale `entries` to 8 bits. The declared depth is unreliable: writers store 8-bit values in 16-bit entries."""
    return scale_to_uint8(entries, 16 if entries.max() > 255 else 8)


def _read_table(dataset: pydicom.Dataset, channel: str, entry_count: int) -> Samples:
    keyword = f"{channel}PaletteColorLookupTableData"
    is_segmented = keyword not in dataset
    data = dataset[f"Segmented{keyword}" if is_segmented else keyword].value
    # The tables are sequences of 16-bit words, each of which holds one entry or two 8-bit entries.
    word_type = "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
    words = np.frombuffer(data, word_type).astype("<u2")
    if is_segmented:
        # The first word is a discrete segment's opcode, zero, unless it also holds that segment's 8-bit length.
        entries = np.array(_expand_segments(words.view(np.uint8) if words[0] else words, entry_count), np.uint16)
    else:
        entries = words if len(words) >= entry_count else words.view(np.uint8).astype(np.uint16)
    if len(entries) < entry_count:
        raise ValueError(f"the {channel} table has {len(entries)} of {entry_count} entries")
    return entries[:entry_count]


def _expand_segments(values: Samples, entry_count: int) -> list[int]:
    """Return the entries that the segmented table `values` describes, stopping once there are `entry_count`."""
    entries: list[int] = []
    position = 0
    while position + 1 < len(values) and len(entries) < entry_count:
        if values[position] != _INDIRECT_SEGMENT:
            position = _append_segment(values, position, entries)
            continue
        # An indirect segment repeats earlier segments, found by a 32-bit byte offset.
        offset_end = position + 2 + 4 // values.itemsize
        source_position = int.from_bytes(values[position + 2 : offset_end].tobytes(), "little") // values.itemsize
        for _ in range(values[position + 1]):
            if len(entries) < entry_count:
                source_position = _append_segment(values, source_position, entries)
        position = offset_end
    return entries


def _append_segment(values: Samples, position: int, entries: list[int]) -> int:
    """Append the discrete or linear segment at `position` to `entries`, and return the next segment's position."""
    opcode = int(values[position])
    length = int(values[position + 1])
    if opcode == _DISCRETE_SEGMENT:
        entries += values[position + 2 : position + 2 + length].tolist()
        return position + 2 + length
    if opcode == _LINEAR_SEGMENT:
        entries += np.linspace(entries[-1], int(values[position + 2]), length + 1)[1:].round().astype(int).tolist()
        return position + 3
    raise ValueError(f"invalid segment opcode {opcode} at position {position}")
