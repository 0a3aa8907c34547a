"""Synthetic sources for `prepare`, on disk or S3."""

from contextlib import nullcontext

import pandas as pd

from skinray import storage
from skinray.datasets import Dataset
from skinray.preparation import ColumnOptions, prepare
from skinray.preparation.readers import read_source
from skinray.preparation.records import Source
from skinray.preparation.sample_table import build_sample_table
from tests.support.images import encode_image, make_image


def write_files(root: storage.Uri, files: dict[str, str | bytes]) -> str:
    """Write `files`, keyed by relative path, below `root`, and return its normalized URI."""
    for path, content in files.items():
        storage.write_bytes(storage.join(root, path), content.encode() if isinstance(content, str) else content)
    return storage.normalize_uri(root)


def make_jpeg_files(*paths: str, first_seed: int = 0) -> dict[str, bytes]:
    """Return a distinct JPEG for each of `paths`."""
    return {path: encode_image(make_image(seed)) for seed, path in enumerate(paths, first_seed)}


def read_samples(
    uri: storage.Uri, format: str, images: storage.Uri | None = None, **columns
) -> tuple[pd.DataFrame, Source]:
    """Return the sample table that `prepare` builds before it opens any image, indexed by id, and its source."""
    uri = storage.normalize_uri(uri)
    images_uri = images and storage.normalize_uri(images)
    source = read_source(uri, format, ColumnOptions(**columns), images_uri, [])
    image_root = images_uri or (storage.get_parent(uri) if storage.get_file_info(uri) else uri)
    samples, _ = build_sample_table(source, image_root, seed=0)
    return samples.to_pandas().set_index("id").sort_index(), source


def prepare_in_process(*arguments, **options) -> Dataset:
    """Call `prepare` with its batch tasks run in this process instead of on Ray."""
    return prepare(*arguments, executor=nullcontext(map), **options)
