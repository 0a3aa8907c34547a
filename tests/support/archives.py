"""Synthetic archives, and fault injection for the processes that score them."""

import functools
import io
import os
import sys
from pathlib import Path

import pytest
from PIL import Image

from skinray import storage
from skinray.datasets import draw_lesion

# `CRASHING_DECODER` makes the image library segfault on any file that ends with these bytes.
POISON = b"poison"
CRASHING_DECODER = f"""
import os, signal
from PIL import Image

def open_or_crash(stream, *args, open=Image.open, **kwargs):
    if hasattr(stream, "getvalue") and stream.getvalue().endswith({POISON!r}):
        os.kill(os.getpid(), signal.SIGSEGV)
    return open(stream, *args, **kwargs)

Image.open = open_or_crash
"""


@functools.cache
def encode_lesion(seed: int, image_format: str = "JPEG") -> bytes:
    """Return the synthetic lesion of `seed` as a 96-pixel image file."""
    buffer = io.BytesIO()
    Image.fromarray(draw_lesion(seed, 96).image).save(buffer, image_format)
    return buffer.getvalue()


def make_lesion_files(count: int) -> dict[str, bytes]:
    """Return the names and contents of `count` JPEG files, of which 12 are distinct."""
    return {f"{index}.jpg": encode_lesion(index % 12) for index in range(count)}


def write_archive(archive: storage.Uri, files: dict[str, bytes]) -> str:
    """Write `files`, keyed by relative path, below `archive`, and return its normalized URI."""
    for name, data in files.items():
        storage.write_bytes(storage.join(archive, name), data)
    return storage.normalize_uri(archive)


def install_sitecustomize(code: str, directory: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Make every Python process that starts from now on run `code` first. `directory` must not exist."""
    directory.mkdir()
    (directory / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(directory), *sys.path]))
    monkeypatch.syspath_prepend(directory)
