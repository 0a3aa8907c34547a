"""Renders Jinja templates with autoescaping, and encodes images as data URIs."""

import base64
import functools
import io

import jinja2
from PIL import Image


def render_template(template_name: str, package: str, /, **context: object) -> str:
    """Render `template_name` with `context`. Templates are looked up in `package`, then in this package."""
    html = _get_environment(package).get_template(template_name).render(**context)
    # A filename can hold surrogate escapes, which UTF-8 cannot encode.
    return html.encode(errors="backslashreplace").decode()


def encode_data_uri(data: bytes, image_format: str) -> str:
    """Return a data URI of `data` with the media type `image/<image_format>`."""
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def encode_image_data_uri(image: Image.Image, image_format: str = "jpeg") -> str:
    """Encode `image` in `image_format` and return it as a data URI."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=85)
    return encode_data_uri(buffer.getvalue(), image_format)


@functools.cache
def _get_environment(package: str) -> jinja2.Environment:
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("skinray.rendering")])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["percent"] = _format_percent
    environment.filters["decimal"] = _format_decimal
    environment.filters["thousands"] = "{:,}".format
    return environment


def _format_decimal(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def _format_percent(fraction: float | None) -> str:
    """Format `fraction` as a whole percentage. Only exactly 0 and 1 give 0% and 100%, which imply certainty."""
    if fraction is None:
        return "–"
    if 0.995 <= fraction < 1:
        return ">99%"
    if 0 < fraction <= 0.005:
        return "<1%"
    return f"{fraction:.0%}"
