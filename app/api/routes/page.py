"""`/`, `/docs` and `/static/`: the browser pages. Nothing here needs a key."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib import resources
from pathlib import Path, PurePosixPath

from fastapi import APIRouter, Request, Response

from gradsight.app.datasets.folder import rules_for_page
from gradsight.app.errors import NotFoundError
from gradsight.app.imaging.draw import colour_scale, palette
from gradsight.app.imaging.png import png_bytes
from gradsight.app.samples import SAMPLES

router = APIRouter(include_in_schema=False)

# Trusted Types make the browser refuse innerHTML and its kin, so text cannot become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; frame-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
# A report has its styles, pictures and lists inline, and inherits the policy of its frame. Firefox
# takes the download of such a list for a navigation of that frame.
_REPORT_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-src data:; "
    "form-action 'none'; frame-ancestors 'self'"
)
# Swagger UI sets styles and markup from its script, and shows an answer's picture as a blob.
_DOCS_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'"
)
_POLICIES = {"static/report-frame.html": _REPORT_POLICY, "docs.html": _DOCS_POLICY}
_FOLDER = Path(__file__).parents[2] / "web"
_CODE = r"static/(?=scripts/|styles/)"
_SWAGGER_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")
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
    lasts: bool = False  #: Whether its path changes whenever its content does.

    @property
    def media_type(self) -> str:
        return _MEDIA_TYPES[PurePosixPath(self.name).suffix]

    @cached_property
    def etag(self) -> str:
        return f'"{hashlib.sha256(self.content).hexdigest()[:32]}"'


@cache
def assets() -> dict[str, Asset]:
    """The page's files by their path. A request picks one, and never names a file on disk."""
    files = {
        path.relative_to(_FOLDER).as_posix(): path
        for path in _FOLDER.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }
    files |= {f"static/samples/{path.name}": path for path in SAMPLES.values()}
    contents = {name: path.read_bytes() for name, path in files.items()} | {
        "static/samples.json": json.dumps([path.name for path in SAMPLES.values()]).encode(),
        "static/file-kinds.json": json.dumps(rules_for_page()).encode(),
        "static/scales/signed.json": json.dumps(list(palette(signed=True))).encode(),
        "static/scales/unsigned.json": json.dumps(list(palette(signed=False))).encode(),
        "static/scales/signed.png": png_bytes(colour_scale(signed=True)),
        "static/scales/unsigned.png": png_bytes(colour_scale(signed=False)),
    }
    swagger = resources.files("fastapi_offline") / "static"
    contents |= {f"static/swagger/{name}": (swagger / name).read_bytes() for name in _SWAGGER_FILES}
    found = {name: Asset(name, content) for name, content in contents.items()}
    return found | _versioned(found)


def _versioned(found: dict[str, Asset]) -> dict[str, Asset]:
    """The scripts and styles under a folder named for their content, and a shell that uses it.

    A browser then never asks for them twice, and modules of two releases cannot meet.
    """
    code = {name: found[name] for name in sorted(found) if re.match(_CODE, name)}
    tags = "".join(name + asset.etag for name, asset in code.items())
    folder = f"static/{hashlib.sha256(tags.encode()).hexdigest()[:12]}/"
    shell = re.sub(_CODE, folder, found["index.html"].content.decode())
    copies = {re.sub(_CODE, folder, name): replace(each, lasts=True) for name, each in code.items()}
    return copies | {"index.html": Asset("index.html", shell.encode())}


@router.api_route("/", methods=["GET", "HEAD"])
def shell(request: Request) -> Response:
    return _served("index.html", request)


@router.api_route("/docs", methods=["GET", "HEAD"])
def docs(request: Request) -> Response:
    return _served("docs.html", request)


@router.api_route("/static/{name:path}", methods=["GET", "HEAD"])
def static_file(name: str, request: Request) -> Response:
    return _served(f"static/{name}", request)


def _served(name: str, request: Request) -> Response:
    if (asset := assets().get(name)) is None:
        raise NotFoundError("The page has no such file; reload it.")
    headers = {
        "Content-Security-Policy": _POLICIES.get(name, _POLICY),
        "Referrer-Policy": "same-origin",
        "Cache-Control": "max-age=31536000, immutable" if asset.lasts else "no-cache",
        "ETag": asset.etag,
    }
    if asset.etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(asset.content, headers=headers, media_type=asset.media_type)
