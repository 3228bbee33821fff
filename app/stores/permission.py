"""Refusing the URLs that a server's operator has not allowed."""

from collections.abc import Sequence

from gradsight.app.allowed_urls import is_allowed
from gradsight.app.errors import ForbiddenError
from gradsight.models.errors import shorten
from gradsight.models.stores import redacted


def require_allowed(url: str, prefixes: Sequence[str]) -> None:
    if not prefixes:
        raise ForbiddenError(
            "This service reads no URLs; upload the files, or have its operator add their prefix "
            "to GRADSIGHT_ALLOWED_URLS, on the server and on each worker."
        )
    if not is_allowed(url, prefixes):
        raise ForbiddenError(
            f"{shorten(redacted(url), 200)!r} is not plainly under {' or '.join(prefixes)}, which "
            "GRADSIGHT_ALLOWED_URLS allows; begin it just so, and leave out any dot segment or ::."
        )
