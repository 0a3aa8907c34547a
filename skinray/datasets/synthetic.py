"""Generates synthetic lesions with exact concepts, masks and classes, for the demo and the tests."""

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from PIL import Image

from skinray import storage
from skinray.datasets.artefacts import ARTEFACTS
from skinray.datasets.dataset import get_concept_column
from skinray.errors import InputError

SYNTHETIC_TABLE_FILE = "synthetic.csv"
_FAINT_FRACTION = 0.15

Rng = np.random.Generator
# Maps patch coordinates (u, v), in which the patch has radius 1, to opacity.
Pattern = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _ConceptStyle:
    prevalence: float
    colour: tuple[int, int, int]
    pattern: Pattern


def _render_line(distance: np.ndarray, width: float) -> np.ndarray:
    return np.asarray(np.clip(2 - 2 * np.abs(distance) / width, 0, 1))


_CONCEPT_STYLES = {
    "blue-whitish veil": _ConceptStyle(0.25, (135, 175, 235), lambda u, v: 0.9 + 0.1 * np.sin(5 * u) * np.sin(4 * v)),
    "irregular streaks": _ConceptStyle(
        0.25, (20, 12, 12), lambda u, v: _render_line(np.sin(8 * u + 0.6 * np.sin(3 * v)), 0.8)
    ),
    "branching vessels": _ConceptStyle(
        0.45, (235, 25, 45), lambda u, v: _render_line(np.sin(5 * u + 1.8 * np.sin(6 * v)), 0.8)
    ),
    "dark globules": _ConceptStyle(
        0.4, (45, 20, 35), lambda u, v: np.clip(3 * (np.cos(10 * u) + np.cos(10 * v) - 0.4), 0, 1)
    ),
    "pale network": _ConceptStyle(0.4, (250, 235, 190), lambda u, v: _render_line(np.sin(8 * u) * np.sin(8 * v), 0.35)),
}
SYNTHETIC_CONCEPTS = tuple(_CONCEPT_STYLES)


@dataclass(frozen=True)
class SyntheticLesion:
    image: np.ndarray
    """uint8 [size, size, 3]"""
    label: str
    concepts: dict[str, bool]
    mask: np.ndarray
    concept_masks: dict[str, np.ndarray]
    """bool [size, size], for each concept that is present"""


def _derive_label(concepts: Mapping[str, bool]) -> str:
    """Return the class that `concepts` imply, by a points score modelled on the seven-point checklist."""
    major_count = concepts["blue-whitish veil"] + concepts["irregular streaks"]
    if 2 * major_count + concepts["dark globules"] - concepts["pale network"] >= 2:
        return "melanoma"
    return "basal cell carcinoma" if concepts["branching vessels"] else "nevus"


def draw_lesion(seed: int | Sequence[int], size: int = 224) -> SyntheticLesion:
    """Return the lesion that `seed` determines, `size` pixels square."""
    rng = np.random.default_rng(seed)
    concepts = {name: bool(rng.random() < style.prevalence) for name, style in _CONCEPT_STYLES.items()}
    axis = (np.arange(size, dtype=np.float32) + 0.5) / size - 0.5
    x = axis[None, :] + float(rng.uniform(-0.03, 0.03))
    y = axis[:, None] + float(rng.uniform(-0.03, 0.03))

    angle = np.arctan2(y, x)
    border = 0.43 + sum(0.012 * np.sin(lobes * angle + float(rng.uniform(0, 7))) for lobes in (2, 3, 5))
    depth = border - np.hypot(x, y)
    canvas = np.empty((size, size, 3), np.float32)
    canvas[:] = np.array([226, 186, 166]) * rng.uniform(0.85, 1.08)
    _blend_colour(canvas, np.array([150, 104, 74]) * rng.uniform(0.88, 1.12), np.clip(0.5 + depth / 0.04, 0, 1))
    canvas += _generate_texture(rng, size)[:, :, None]

    # Each concept has its own position on a ring, so that patches do not overlap.
    patch_angles = (rng.permutation(len(_CONCEPT_STYLES)) / len(_CONCEPT_STYLES) + rng.random()) * 2 * np.pi
    masks = {}
    for (name, style), patch_angle in zip(_CONCEPT_STYLES.items(), patch_angles, strict=True):
        if concepts[name]:
            masks[name] = _draw_concept(
                canvas, style, x - 0.25 * float(np.cos(patch_angle)), y - 0.25 * float(np.sin(patch_angle)), rng
            )
    canvas += 2 * rng.standard_normal((size, size, 1), np.float32)
    mask = np.logical_or.reduce([depth > 0, *masks.values()])
    return SyntheticLesion(canvas.clip(0, 255).astype(np.uint8), _derive_label(concepts), concepts, mask, masks)


def write_synthetic_source(
    directory: storage.Uri, count: int, seed: int = 0, size: int = 224, artefacts: Mapping[str, float] | None = None
) -> str:
    """Write `count` lesions to `directory` in the `synthetic` format, and return its normalized URI.

    `artefacts` maps an artefact's name to the fraction of images that show it.
    """
    fractions = dict(artefacts or {})
    if unknown := fractions.keys() - ARTEFACTS.keys():
        raise InputError(f"there is no artefact named {min(unknown)!r}: choose from {', '.join(ARTEFACTS)}")

    def write_lesion(index: int) -> list[str | int]:
        image_id = f"synthetic_{index:06d}"
        lesion = draw_lesion((seed, index), size)
        rng = np.random.default_rng((seed, index, 1))
        is_present = {artefact: rng.random() < fraction for artefact, fraction in fractions.items()}
        image = lesion.image
        for artefact in filter(is_present.get, is_present):
            image = ARTEFACTS[artefact](image, rng)
        path = f"images/{image_id}.jpg"
        _write_image(storage.join(directory, path), image, "JPEG", quality=92)
        _write_image(get_synthetic_mask_uri(directory, image_id), lesion.mask, "PNG")
        for concept, mask in lesion.concept_masks.items():
            _write_image(get_synthetic_mask_uri(directory, image_id, concept), mask, "PNG")
        return [path, lesion.label, *map(int, lesion.concepts.values()), *map(int, is_present.values())]

    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["image", "label", *map(get_concept_column, SYNTHETIC_CONCEPTS), *fractions])
    with ThreadPoolExecutor(4) as pool:
        writer.writerows(pool.map(write_lesion, range(count)))
    storage.write_bytes(storage.join(directory, SYNTHETIC_TABLE_FILE), table.getvalue().encode())
    return storage.normalize_uri(directory)


def get_synthetic_mask_uri(directory: storage.Uri, image_id: str, concept: str | None = None) -> str:
    """Return the URI of the mask of `concept`, or of the whole lesion if `concept` is None."""
    return storage.join(directory, "masks", f"{image_id}_{concept or 'lesion'}.png")


def _draw_concept(canvas: np.ndarray, style: _ConceptStyle, x: np.ndarray, y: np.ndarray, rng: Rng) -> np.ndarray:
    """Draw a patch centred where `x` and `y` are zero onto `canvas`, and return its mask."""
    radius = float(rng.uniform(0.12, 0.145))
    rotation = float(rng.uniform(0, np.pi))
    strength = rng.uniform(0.04, 0.25) if rng.random() < _FAINT_FRACTION else rng.uniform(0.7, 1)
    depth = 1 - np.hypot(x, y) / radius
    mask: np.ndarray = depth > 0
    cos, sin = float(np.cos(rotation)) / radius, float(np.sin(rotation)) / radius
    u, v = (x * cos + y * sin)[mask], (y * cos - x * sin)[mask]
    patch = canvas[mask]
    _blend_colour(patch, np.array(style.colour), strength * style.pattern(u, v) * np.clip(depth[mask] / 0.15, 0, 1))
    canvas[mask] = patch
    return mask


def _blend_colour(canvas: np.ndarray, colour: np.ndarray, opacity: np.ndarray) -> None:
    canvas += (colour.astype(np.float32) - canvas) * opacity[..., None]


def _generate_texture(rng: Rng, size: int) -> np.ndarray:
    coarse = Image.fromarray(5 * rng.standard_normal((18, 18), np.float32))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))


def _write_image(uri: str, pixels: np.ndarray, image_format: str, **options: int) -> None:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    storage.write_bytes(uri, file.getvalue())
