"""Artefacts that training augmentation never draws, for measuring the mitigation of unknown shortcuts."""

import numpy as np
from PIL import Image, ImageDraw


def draw_bubbles(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `pixels` with air bubbles, as in immersion gel."""
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image, "RGBA")
    for centre in rng.uniform(0, 1, (int(rng.integers(8, 16)), 2)) * image.size:
        radius = min(image.size) * rng.uniform(0.015, 0.04)
        draw.circle(centre.tolist(), radius, fill=(255, 255, 255, 50), outline=(255, 255, 255, 190), width=2)
    return np.array(image)


def draw_date_stamp(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `pixels` with a camera's date stamp near the top or the bottom."""
    image = Image.fromarray(pixels)
    date = f"{rng.integers(2005, 2020)}-{rng.integers(1, 13):02}-{rng.integers(1, 29):02}"
    position = (image.width * rng.uniform(0.03, 0.5), image.height * rng.choice([0.03, 0.87]))
    ImageDraw.Draw(image).text(position, date, fill=(255, 235, 60), font_size=image.height // 12)
    return np.array(image)


def draw_sticker(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `pixels` with a coloured disc that overlaps the border."""
    image = Image.fromarray(pixels)
    angle = rng.uniform(0, 2 * np.pi)
    centre = (image.width * (0.5 + 0.55 * np.cos(angle)), image.height * (0.5 + 0.55 * np.sin(angle)))
    ImageDraw.Draw(image).circle(centre, min(image.size) * rng.uniform(0.12, 0.18), fill=(40, 160, 110))
    return np.array(image)


HELD_OUT_ARTEFACTS = {"bubbles": draw_bubbles, "date stamp": draw_date_stamp, "sticker": draw_sticker}
