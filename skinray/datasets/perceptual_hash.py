"""256-bit perceptual hashes that survive re-encoding and resizing, and a nearest-neighbour search over them."""

import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image
from scipy import fft, ndimage

from skinray.images import load_image

HASH_BYTES = 32
# Hamming distance. Re-encoded and resized copies differ in about 10 bits, and different lesions in 60 or more.
MAX_DISTANCE = 32

_GRID_SIZE = 32
_FREQUENCY_COUNT = 16
_MAX_DETAIL = 5.0
_MIN_MEDIAN_COEFFICIENT = 0.25
_ROUND_COUNT = 48
_MAX_CANDIDATES = 32
# Flipping an image negates its odd frequencies along that axis.
_IS_ODD = np.tile(np.arange(_FREQUENCY_COUNT) % 2, (_FREQUENCY_COUNT, 1))
_FLIP_MASKS = [np.packbits(negated) for negated in (0 * _IS_ODD, _IS_ODD, _IS_ODD.T, _IS_ODD ^ _IS_ODD.T)]


def compute_perceptual_hashes(data: bytes) -> tuple[bytes | None, bytes | None]:
    """Return the hashes of the encoded image `data`: of its whole frame, and of its central square crop."""
    decoded = load_image(data, 2 * _GRID_SIZE)
    greyscale = decoded.image.convert("L").convert("F")
    frame_hash = _hash_region(greyscale, decoded.box)
    left, top, right, bottom = decoded.box
    excess_width = (right - left) - (bottom - top)
    if not excess_width:
        return frame_hash, frame_hash
    x_margin = max(excess_width, 0) / 2
    y_margin = max(-excess_width, 0) / 2
    return frame_hash, _hash_region(greyscale, (left + x_margin, top + y_margin, right - x_margin, bottom - y_margin))


def _hash_region(greyscale: Image.Image, box: tuple[float, float, float, float]) -> bytes | None:
    """Return the signs of the low DCT frequencies of the high-pass-filtered `box`, or None if it is featureless.

    A plain DCT hash is dominated by the strongest edge, so all images from one dermatoscope would match. Here a black
    border has zero weight, and edges are clipped to the contrast of skin texture.
    """
    levels = np.asarray(greyscale.resize((_GRID_SIZE, _GRID_SIZE), Image.Resampling.LANCZOS, box), np.float64)
    weights = np.clip((ndimage.minimum_filter(levels, 3) - 10) / 40, 0, 1)
    local_mean = ndimage.gaussian_filter(levels * weights, 2) / (ndimage.gaussian_filter(weights, 2) + 1e-9)
    detail = weights * np.clip(levels - local_mean, -_MAX_DETAIL, _MAX_DETAIL)
    spectrum = fft.dctn(detail, norm="ortho")[:_FREQUENCY_COUNT, :_FREQUENCY_COUNT]
    if np.median(np.abs(spectrum)) < _MIN_MEDIAN_COEFFICIENT:
        return None
    return np.packbits(spectrum > 0).tobytes()


def find_close_pairs(queries: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return [pairs, 2] indices of the hashes in `queries` and `known` that match, under any flip or quarter turn.

    Both arrays are uint8 [n, 32]. This is locality-sensitive hashing by bit sampling: each round compares only hashes
    that agree on a sample of bits. The sample grows with `known`, so the cost is linear in the number of images. A
    pair 20 bits apart is missed with probability 0.001 or less.
    """
    pair_codes = np.empty(0, np.int64)
    if not len(queries) or not len(known):
        return pair_codes.reshape(0, 2)
    rng = np.random.default_rng(0)
    sample_size = max(8, len(known).bit_length() + 2)
    known_words = _view_as_words(known)
    transposed_queries = _transpose_hashes(queries)
    for _ in range(_ROUND_COUNT):
        bit_mask = np.zeros(4, np.uint64)
        for bit in rng.choice(64, sample_size, replace=False):
            bit_mask[rng.integers(4)] |= np.uint64(1 << int(bit))
        known_keys = _compute_bucket_keys(known_words, bit_mask)
        order = np.argsort(known_keys, kind="stable")
        sorted_keys = known_keys[order]
        sorted_words = known_words[order]
        round_codes = [pair_codes]
        for hashes, flip_mask in itertools.product((queries, transposed_queries), _FLIP_MASKS):
            words = _view_as_words(hashes) ^ _view_as_words(flip_mask)
            keys = _compute_bucket_keys(words, bit_mask)
            for query_indices, sorted_indices in _iter_matches(words, keys, sorted_words, sorted_keys):
                round_codes.append(query_indices * len(known) + order[sorted_indices])
        pair_codes = np.unique(np.concatenate(round_codes))
    return np.stack(np.divmod(pair_codes, len(known)), axis=1)


def _view_as_words(hashes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(hashes).view(np.uint64)


def _compute_bucket_keys(words: np.ndarray, mask: np.ndarray) -> np.ndarray:
    keys: np.ndarray = words[:, 0] & mask[0] | words[:, 1] & mask[1] | words[:, 2] & mask[2] | words[:, 3] & mask[3]
    return keys


def _iter_matches(
    words: np.ndarray, keys: np.ndarray, sorted_words: np.ndarray, sorted_keys: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield matching indices into `words` and `sorted_words`, scanning the bucket of each query's key.

    A query stops at two matches, one of which may be itself. Thousands of copies of one image then link to a few
    others in each round, which connects them without a quadratic number of pairs.
    """
    query_indices = np.arange(len(keys))
    sorted_indices = np.searchsorted(sorted_keys, keys)
    match_counts = np.zeros(len(keys), np.int8)
    for _ in range(_MAX_CANDIDATES):
        has_equal_key = sorted_keys.take(sorted_indices, mode="clip") == keys[query_indices]
        is_active = (sorted_indices < len(sorted_keys)) & has_equal_key & (match_counts[query_indices] < 2)
        query_indices = query_indices[is_active]
        sorted_indices = sorted_indices[is_active]
        if not len(query_indices):
            return
        is_close = np.bitwise_count(words[query_indices] ^ sorted_words[sorted_indices]).sum(axis=1) <= MAX_DISTANCE
        match_counts[query_indices[is_close]] += 1
        yield query_indices[is_close], sorted_indices[is_close]
        sorted_indices = sorted_indices + 1


def _transpose_hashes(hashes: np.ndarray) -> np.ndarray:
    """Return the hashes of the transposed images. Bits are unpacked one row at a time, to limit memory."""
    rows = hashes.reshape(len(hashes), _FREQUENCY_COUNT, -1)
    columns = np.zeros_like(rows)
    for row in range(_FREQUENCY_COUNT):
        columns[:, :, row // 8] |= np.unpackbits(rows[:, row], axis=1) << (7 - row % 8)
    return columns.reshape(hashes.shape)
