"""Self-contained HTML pages from the templates in templates/. Whatever is put into a page is escaped."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from frcnn import terminal
from frcnn.files import Write, write_file

_PICTURE_BYTES = 200_000  # a grainy image gives up quality for this, so that a page stays small
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("frcnn.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: terminal.printable(value) if isinstance(value, str) and type(value) is not Markup else value,
)


def write_page(file: Path, template: str, *, write: Write = write_file, **context: Any) -> None:
    """Fill a template that extends base.html, which needs a `title`."""
    write(file, _TEMPLATES.get_template(template).render(context).encode(errors="backslashreplace"))


def page_from(source: str, **context: Any) -> str:
    """As `write_page`, for a template that lies elsewhere."""
    return _TEMPLATES.from_string(source).render(context)


def chart(xlabel: str, ylabel: str) -> Axes:
    """Empty axes in the pages' style. Keep users' names out of them: the browser has fonts that matplotlib lacks."""
    axes = Figure(figsize=(4.8, 3.1), layout="constrained").subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e8eb")
    return axes


def chart_uri(axes: Axes) -> str:
    """The chart, as the `src` of an <img>."""
    buffer = io.BytesIO()
    figure: Any = axes.figure
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _data_uri("image/svg+xml", buffer)


def picture_uri(image: Image.Image) -> str:
    """The image, as the `src` of an <img>. Bring it to the size that the page shows before drawing on it."""
    for quality in (80, 55, 30):
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=quality, subsampling=0)  # whole colour, or thin lines fade
        if buffer.tell() <= _PICTURE_BYTES:
            break
    return _data_uri("image/jpeg", buffer)


def _data_uri(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
