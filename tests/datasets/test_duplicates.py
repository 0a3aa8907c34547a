import hashlib
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from skinray.datasets import (
    FINGERPRINT_COLUMNS,
    compute_seen_mask,
    draw_lesion,
    find_duplicate_pairs,
    label_connected_components,
    parse_public_id,
)
from skinray.datasets.perceptual_hash import compute_perceptual_hashes, find_close_pairs
from tests.support.images import encode_image, make_image


def compute_fingerprints(files: list[bytes], ids: list[str] | None = None) -> pa.Table:
    columns = [
        pa.array([hashlib.sha256(data).hexdigest() for data in files], pa.string()),
        pa.array([parse_public_id(name) for name in ids or [""] * len(files)], pa.string()),
        *(pa.array(hashes, pa.binary()) for hashes in zip(*map(compute_perceptual_hashes, files), strict=True)),
    ]
    return pa.table(columns, FINGERPRINT_COLUMNS)


def count_distinct(files: list[bytes]) -> int:
    return len(set(label_connected_components(len(files), find_duplicate_pairs(compute_fingerprints(files)))))


TRANSFORMS = {
    "re-saved": lambda image: encode_image(image, quality=50),
    "another format": lambda image: encode_image(image, "WEBP"),
    "halved": lambda image: encode_image(image.reduce(2)),
    "enlarged": lambda image: encode_image(image.resize((2 * image.width, 2 * image.height))),
    "squashed": lambda image: encode_image(image.resize((128, 128))),
    "centre square": lambda image: encode_image(image.crop((40, 0, 280, 240))),
    **{method.name: lambda image, method=method: encode_image(image.transpose(method)) for method in Image.Transpose},
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_compute_seen_mask_finds_copies_and_no_other_images(transform):
    originals = [make_image(seed, 320, 240) for seed in range(8)]
    trained = compute_fingerprints([encode_image(image, quality=95) for image in originals[:4]])
    rows = compute_fingerprints([TRANSFORMS[transform](image) for image in originals])
    assert compute_seen_mask(rows, trained).tolist() == [True] * 4 + [False] * 4


def test_compute_seen_mask_matches_isic_ids_but_not_other_names():
    trained = compute_fingerprints(
        [encode_image(make_image(0)), encode_image(make_image(1))], ["ISIC_0000001", "IMG_0000002"]
    )
    rows = compute_fingerprints(
        [encode_image(make_image(2)), encode_image(make_image(3))], ["ISIC_0000001_downsampled", "IMG_0000002"]
    )
    assert compute_seen_mask(rows, trained).tolist() == [True, False]
    assert parse_public_id("ISIC_0000001_jpg.rf.5cc0eb2b") == "ISIC_0000001"
    assert compute_seen_mask(rows, trained.slice(0, 0)).tolist() == [False, False]
    assert compute_seen_mask(rows.slice(0, 0), trained).tolist() == []


def test_find_duplicate_pairs_matches_featureless_images_only_by_content_hash():
    assert (
        count_distinct([encode_image(Image.new("RGB", (64, 64), (level, 90, 90))) for level in (0, 80, 160, 160)]) == 3
    )


def test_find_duplicate_pairs_ignores_a_shared_black_border():
    y, x = np.mgrid[:96, :96]
    field = (np.hypot(x - 51, y - 46) < 42)[:, :, None]
    assert (
        count_distinct([encode_image(Image.fromarray(draw_lesion(seed, 96).image * field)) for seed in range(100)])
        == 100
    )


def test_find_close_pairs_finds_known_pairs_among_many_hashes():
    rng = np.random.default_rng(0)
    known = rng.integers(0, 256, (20_000, 32), np.uint8)
    flips = rng.permuted(np.tile(np.arange(256) < 16, (500, 1)), axis=1)
    assert find_close_pairs(known[:500] ^ np.packbits(flips, axis=1), known).tolist() == [
        [row, row] for row in range(500)
    ]


def test_find_close_pairs_connects_thousands_of_copies_with_few_pairs():
    rng = np.random.default_rng(0)
    copies = rng.integers(0, 256, 32, np.uint8) ^ np.packbits(rng.random((3000, 256)) < 0.02, axis=1)
    pairs = find_close_pairs(copies, copies)
    assert len(set(label_connected_components(len(copies), pairs))) == 1
    assert len(pairs) < 100 * len(copies)


@pytest.mark.slow
def test_find_duplicate_pairs_joins_only_images_of_one_real_lesion(shared_data):
    paths = sorted((shared_data / "ham10000/images").iterdir())[:1000]
    files = [path.read_bytes() for path in paths]
    fingerprints = compute_fingerprints(files)
    metadata = pd.read_csv(shared_data / "ham10000/HAM10000_metadata.csv", index_col="image_id")
    lesion_ids = metadata.loc[[path.stem for path in paths], "lesion_id"].to_numpy()

    pairs = find_duplicate_pairs(fingerprints)
    assert lesion_ids[pairs[:, 0]].tolist() == lesion_ids[pairs[:, 1]].tolist()
    # Three lesions appear twice in the same framing.
    assert len(set(label_connected_components(len(files), pairs))) == 997
    halved = [encode_image(Image.open(io.BytesIO(data)).reduce(2)) for data in files[:200]]
    assert compute_seen_mask(compute_fingerprints(halved), fingerprints).mean() >= 0.99
