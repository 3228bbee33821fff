"""What the reports share. Every value is escaped, so a file's name or a label stays text."""

import base64
import html
import io
from functools import cache

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from gradsight.explain.benchmarks.statistics import shown


@cache
def templates(package: str) -> Environment:
    """Those of one report's package, and `head.html` and `page.css` from here."""
    loaders = [PackageLoader(name, ".") for name in (package, "gradsight.app.analyses")]
    environment = Environment(
        loader=ChoiceLoader(loaders),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_url": data_url, "figure": _figure}
    return environment


def in_frame(page: str) -> str:
    """A report for a notebook's cell, where its styles must not leak."""
    style = "width:100%;height:50em;border:0"
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="{style}"></iframe>'


def data_url(picture: Image.Image) -> str:
    """Encode a picture. A tiny one is enlarged on the page, where JPEG's blocks would show."""
    file, kind = io.BytesIO(), "png" if max(picture.size) <= 32 else "jpeg"
    picture.save(file, kind, quality=70, optimize=True)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _figure(value: float | None, sign: str = "") -> str:
    if value is None:
        return "\N{EN DASH}"
    return shown(value, sign).replace("-", "\N{MINUS SIGN}")
