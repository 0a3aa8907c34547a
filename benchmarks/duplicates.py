"""Measure the recall and the false matches of the duplicate search.

    python -m benchmarks.duplicates DIR

DIR contains only distinct photographs, such as one HAM10000 image per lesion.
"""

import hashlib
import io
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from benchmarks.commands import create_parser
from skinray.datasets import (
    FINGERPRINT_COLUMNS,
    compute_perceptual_hashes,
    compute_seen_mask,
    find_duplicate_pairs,
    label_connected_components,
)
from skinray.images import transcode_image

MAX_COPY_COUNT = 1000


def encode_jpeg(image: Image.Image, quality: int = 75) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()


def encode_with_vignette(image: Image.Image) -> bytes:
    """Return `image` as a JPEG with the same off-centre black vignette as every other, as from one dermatoscope."""
    y, x = np.meshgrid(np.linspace(0, 1, image.height), np.linspace(0, 1, image.width), indexing="ij")
    gain = np.clip((0.45 - np.hypot(x - 0.53, y - 0.48)) / 0.02, 0, 1)
    return encode_jpeg(Image.fromarray((np.asarray(image) * gain[:, :, None]).astype(np.uint8)), 90)


TRANSFORMS: dict[str, Callable[[Image.Image], bytes]] = {
    "re-encoded at quality 75": encode_jpeg,
    "re-encoded at quality 40": lambda image: encode_jpeg(image, 40),
    "downscaled 2×": lambda image: encode_jpeg(image.reduce(2)),
    "upscaled 3×": lambda image: encode_jpeg(image.resize((3 * image.width, 3 * image.height))),
    "rotated by 90 degrees": lambda image: encode_jpeg(image.transpose(Image.Transpose.ROTATE_90)),
    "cropped by 5% on one side": lambda image: encode_jpeg(image.crop((image.width // 20, 0, *image.size))),
}


def compute_fingerprints(files: Iterable[bytes]) -> pa.Table:
    """Return the fingerprints of `files`. Their ISIC ids are null, so that only pixels can match."""
    rows = [
        (hashlib.sha256(data).hexdigest(), None, *compute_perceptual_hashes(transcode_image(data)[0])) for data in files
    ]
    column_types = (pa.string(), pa.string(), pa.binary(), pa.binary())
    return pa.table(list(map(pa.array, zip(*rows, strict=True), column_types)), FINGERPRINT_COLUMNS)


def count_false_matches(fingerprints: pa.Table) -> int:
    components = label_connected_components(len(fingerprints), find_duplicate_pairs(fingerprints))
    return len(fingerprints) - len(set(components))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path, metavar="DIR")
    paths = sorted(parser.parse_args().directory.iterdir())
    originals = compute_fingerprints(path.read_bytes() for path in paths)
    print(f"false matches among {len(paths)} images: {count_false_matches(originals)}")
    vignetted = compute_fingerprints(encode_with_vignette(Image.open(path).convert("RGB")) for path in paths)
    print(f"false matches when all have the same vignette: {count_false_matches(vignetted)}")
    for name, transform in TRANSFORMS.items():
        copies = compute_fingerprints(transform(Image.open(path).convert("RGB")) for path in paths[:MAX_COPY_COUNT])
        print(f"{name}: found {compute_seen_mask(copies, originals).sum()} of {len(copies)}")


if __name__ == "__main__":
    main()
