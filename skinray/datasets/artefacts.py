"""Synthetic acquisition artefacts. Each function returns a changed copy of a uint8 [height, width, 3] `image`."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

Rng = np.random.Generator


def add_ruler(image: np.ndarray, rng: Rng) -> np.ndarray:
    """Draw a millimetre scale along one edge."""
    quarter_turns = int(rng.integers(4))
    canvas = Image.fromarray(np.rot90(image, quarter_turns))
    draw = ImageDraw.Draw(canvas)
    width, height = canvas.size
    margin = height * rng.uniform(0.02, 0.05)
    for tick, x in enumerate(np.linspace(0.1 * width, 0.9 * width, 31)):
        length = height * (0.04 if tick % 5 else 0.08)
        draw.line([(x, margin), (x, margin + length)], fill=(25, 25, 30), width=max(1, width // 200))
    return np.rot90(np.asarray(canvas), -quarter_turns).copy()


def add_ink(image: np.ndarray, rng: Rng) -> np.ndarray:
    """Draw dots of violet surgical marker around the lesion."""
    canvas = Image.fromarray(image)
    draw = ImageDraw.Draw(canvas, "RGBA")
    width, height = canvas.size
    for angle in rng.uniform(0, 2 * np.pi, int(rng.integers(3, 7))):
        centre = (width * (0.5 + 0.48 * np.cos(angle)), height * (0.5 + 0.48 * np.sin(angle)))
        draw.circle(centre, min(width, height) * rng.uniform(0.03, 0.06), fill=(85, 40, 150, 190))
    return np.array(canvas)


def add_hair(image: np.ndarray, rng: Rng) -> np.ndarray:
    """Draw thin dark curves across the frame."""
    canvas = Image.fromarray(image)
    draw = ImageDraw.Draw(canvas, "RGBA")
    t = np.linspace(0, 1, 32)[:, None]
    for _ in range(int(rng.integers(6, 14))):
        start, control, end = rng.uniform(-0.1, 1.1, (3, 2)) * canvas.size
        curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
        draw.line(curve.ravel().tolist(), fill=(35, 25, 20, 210), width=max(1, min(canvas.size) // 200))
    return np.array(canvas)


def add_dark_corners(image: np.ndarray, rng: Rng) -> np.ndarray:
    """Darken the corners, as outside the round field of a dermatoscope."""
    height, width = image.shape[:2]
    distance = np.hypot(np.linspace(-1, 1, width)[None, :], np.linspace(-1, 1, height)[:, None])
    brightness = np.clip((rng.uniform(1.05, 1.2) - distance) / 0.12, 0, 1)
    return np.asarray(image * brightness[:, :, None], np.uint8)


def add_colour_cast(image: np.ndarray, rng: Rng) -> np.ndarray:
    """Shift the white balance towards warm or cool."""
    warmth = rng.uniform(0.08, 0.18) * rng.choice([-1, 1])
    return np.asarray((image * np.array([1 + warmth, 1, 1 - warmth])).clip(0, 255), np.uint8)


ARTEFACTS: dict[str, Callable[[np.ndarray, Rng], np.ndarray]] = {
    "ruler": add_ruler,
    "ink": add_ink,
    "hair": add_hair,
    "dark corners": add_dark_corners,
    "colour cast": add_colour_cast,
}
