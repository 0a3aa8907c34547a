"""Override the process-wide settings of Pillow and pydicom while an image is decoded, and restore them afterwards."""

import logging
import re
import threading
import warnings
from contextlib import ExitStack, suppress
from typing import Any, cast

from PIL import Image, ImageFile, PngImagePlugin

from skinray.images.limits import MAX_FILE_BYTES

_ATTRIBUTE_OVERRIDES = (
    # Training scripts often enable this, and Pillow then returns a partial image without an error.
    (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
    # The defaults reject a valid PNG whose colour profile or XMP exceeds 1 MB.
    (PngImagePlugin, "MAX_TEXT_CHUNK", MAX_FILE_BYTES),
    (PngImagePlugin, "MAX_TEXT_MEMORY", MAX_FILE_BYTES),
    # pydicom logs the values of invalid tags, which can name a patient.
    (logging.getLogger("pydicom"), "propagate", False),
)
# Entries of `warnings.filters`. skinray has its own pixel limit, and the other warnings quote invalid tags.
_WARNING_FILTERS = (
    ("ignore", None, Image.DecompressionBombWarning, re.compile(r"PIL\."), 0),
    ("ignore", None, UserWarning, re.compile(r"PIL\.(Tiff|Jpeg)ImagePlugin"), 0),
    ("ignore", None, Warning, re.compile(r"pydicom(\.|$)"), 0),
)


class _LibrarySettings:
    """A context manager whose overrides apply while at least one thread is inside it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._restore_callbacks = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._apply_overrides()
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                self._restore_callbacks.close()

    def _apply_overrides(self) -> None:
        for owner, name, value in _ATTRIBUTE_OVERRIDES:
            self._restore_callbacks.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        # `warnings.catch_warnings` would discard the filters that other threads add in the meantime.
        filters = cast(list[Any], warnings.filters)
        filters[:0] = _WARNING_FILTERS
        self._restore_callbacks.callback(_remove_warning_filters, filters)


def _remove_warning_filters(filters: list[Any]) -> None:
    for entry in _WARNING_FILTERS:
        with suppress(ValueError):
            filters.remove(entry)


LIBRARY_SETTINGS = _LibrarySettings()
