"""The browser page: its files, and the few things that it takes from the rest of the package."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from gradsight.app.imaging.draw import colour_scale, png_bytes
from gradsight.app.samples import SAMPLES

_FOLDER = Path(__file__).parent
# Not `mimetypes`: it asks the system, and a browser refuses a module that Windows calls text/plain.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".jpg": "image/jpeg",
    ".js": "text/javascript",
    ".json": "application/json",
    ".png": "image/png",
    ".svg": "image/svg+xml",
}


@dataclass(frozen=True)
class Asset:
    name: str
    content: bytes

    @property
    def media_type(self) -> str:
        return _MEDIA_TYPES[PurePosixPath(self.name).suffix]

    @cached_property
    def etag(self) -> str:
        return f'"{hashlib.sha256(self.content).hexdigest()[:32]}"'


@cache
def assets() -> dict[str, Asset]:
    """By their path from the page. A request picks from these, and never names a file on disk."""
    files = {
        path.relative_to(_FOLDER).as_posix(): path
        for path in _FOLDER.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }
    files |= {f"static/samples/{path.name}": path for path in SAMPLES.values()}
    contents = {name: path.read_bytes() for name, path in files.items()} | {
        "static/samples.json": json.dumps([path.name for path in SAMPLES.values()]).encode(),
        "static/scales/signed.png": png_bytes(colour_scale(signed=True)),
        "static/scales/unsigned.png": png_bytes(colour_scale(signed=False)),
    }
    return {name: Asset(name, content) for name, content in contents.items()}
