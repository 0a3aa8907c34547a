"""Detects duplicate images, within a dataset or between a dataset and a model's training images."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from skinray.datasets.perceptual_hash import HASH_BYTES, find_close_pairs

_HASH_COLUMNS = ("phash", "phash_centre")
_EXACT_COLUMNS = ("sha256", "public_id")
FINGERPRINT_COLUMNS = [*_EXACT_COLUMNS, *_HASH_COLUMNS]

# ISIC 2019 appends "_downsampled" to some ids, and Roboflow appends "_jpg.rf.HASH".
_ISIC_ID = re.compile(r"(ISIC_\d{7})(_downsampled)?(_[a-z]+\.rf\..+)?", re.IGNORECASE)


def parse_public_id(image_id: str) -> str | None:
    """Return the ISIC Archive id in `image_id`, if any. It identifies an image in every set, even a cropped copy."""
    match = _ISIC_ID.fullmatch(image_id)
    return match[1].upper() if match else None


def compute_seen_mask(rows: pa.Table, known_rows: pa.Table) -> np.ndarray:
    """Return for each of `rows` whether it duplicates one of `known_rows`. Both need `FINGERPRINT_COLUMNS`."""
    is_seen = np.zeros(len(rows), bool)
    for column in _EXACT_COLUMNS:
        known_values = known_rows[column].drop_null().cast(pa.string()).combine_chunks()
        is_seen |= pc.is_in(rows[column].cast(pa.string()), known_values).to_numpy()
    hashes, row_indices = _collect_hashes(rows)
    unique_hashes, inverse = np.unique(hashes, axis=0, return_inverse=True)
    known_hashes = np.unique(_collect_hashes(known_rows)[0], axis=0)
    matched = find_close_pairs(unique_hashes, known_hashes)[:, 0]
    is_seen[row_indices[np.isin(inverse, matched)]] = True
    return is_seen


def find_duplicate_pairs(rows: pa.Table) -> np.ndarray:
    """Return [pairs, 2] row indices that connect all duplicates of each image. `rows` needs `FINGERPRINT_COLUMNS`."""
    hashes, row_indices = _collect_hashes(rows)
    unique_hashes, first_indices, inverse = np.unique(hashes, axis=0, return_index=True, return_inverse=True)
    first_rows = row_indices[first_indices]
    equal_pairs = np.stack([row_indices, first_rows[inverse]], axis=1)
    close_pairs = first_rows[find_close_pairs(unique_hashes, unique_hashes)]
    exact_pairs = [find_equal_value_pairs(rows[column]) for column in _EXACT_COLUMNS]
    return np.concatenate([equal_pairs, close_pairs, *exact_pairs])


def find_equal_value_pairs(values: pa.ChunkedArray) -> np.ndarray:
    """Return [pairs, 2] indices that pair each non-null item of `values` with the first equal item."""
    indices = np.flatnonzero(values.is_valid().to_numpy())
    codes = values.drop_null().combine_chunks().dictionary_encode().indices.to_numpy()
    first_indices = indices[np.unique(codes, return_index=True)[1]]
    return np.stack([indices, first_indices[codes]], axis=1)


def label_connected_components(row_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return the component number of each of `row_count` rows in the graph whose edges are `pairs`."""
    graph = sparse.coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(row_count, row_count))
    components: np.ndarray = sparse.csgraph.connected_components(graph, directed=False)[1]
    return components


def _collect_hashes(rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return all perceptual hashes in `rows`, and the row index of each."""
    packed = b"".join(b"".join(rows[column].drop_null().to_pylist()) for column in _HASH_COLUMNS)
    row_indices = np.concatenate([np.flatnonzero(rows[column].is_valid().to_numpy()) for column in _HASH_COLUMNS])
    return np.frombuffer(packed, np.uint8).reshape(-1, HASH_BYTES), row_indices
