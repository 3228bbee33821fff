"""`/` and `/static/`: the browser page. Nothing here needs a key."""

from fastapi import APIRouter, Request, Response

from gradsight.app.errors import NotFoundError
from gradsight.app.web import assets

router = APIRouter(include_in_schema=False)

# Trusted Types make the browser refuse innerHTML and its kin, so text cannot become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; frame-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
# An audit's report has its styles and pictures inline, and inherits the policy of its frame.
_REPORT_FRAME = "static/report-frame.html"
_REPORT_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'none'; "
    "frame-ancestors 'self'"
)


@router.api_route("/", methods=["GET", "HEAD"])
def shell(request: Request) -> Response:
    return _served("index.html", request)


@router.api_route("/static/{name:path}", methods=["GET", "HEAD"])
def static_file(name: str, request: Request) -> Response:
    return _served(f"static/{name}", request)


def _served(name: str, request: Request) -> Response:
    if (asset := assets().get(name)) is None:
        raise NotFoundError("The page has no such file; reload it.")
    headers = {
        "Content-Security-Policy": _REPORT_POLICY if name == _REPORT_FRAME else _POLICY,
        "Referrer-Policy": "same-origin",
        "Cache-Control": "no-cache",  # Modules of two releases must never meet.
        "ETag": asset.etag,
    }
    if asset.etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(asset.content, headers=headers, media_type=asset.media_type)
