"""Which URLs an evaluation may name: those under the prefixes that the operator has allowed.

A URL is compared as it is written, and is never normalised, since each store and proxy has its own
way to do that. Any spelling that one of them could take to lead elsewhere is refused.
"""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

_PREFIX = re.compile(r"(?:file://|[a-z][a-z0-9]*://(?![^/]*:[^/]*@)[^/?#*{]+)/(?:[^?#*\[{]*/)?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
# Some servers end a path's segment at a backslash or a semicolon, and some ignore its spaces.
_DOT_SEGMENT = re.compile(r"[/\\] *\.[. ]*(?:[/\\;?#]|$)")
_MOST_DECODINGS = 4
_LOCAL = "file://"


def as_prefix(url: str) -> str:
    """Check an operator's prefix, and end it with a slash, so that it covers only whole names."""
    prefix = url if url.endswith("/") else f"{url}/"
    if not (_PREFIX.fullmatch(prefix) and _is_plain(prefix)):
        raise ValueError(
            "give prefixes such as s3://datasets/pets/, with a bucket or a host, and with no "
            "password, query, wildcard or dot segment"
        )
    return prefix


def as_named(url: str, prefixes: Sequence[str]) -> str:
    """Take a prefix that lacks its last slash for that folder, and not for a file beside it."""
    return f"{url}/" if f"{url}/" in prefixes else url


def is_allowed(url: str, prefixes: Sequence[str]) -> bool:
    return _is_plain(url) and any(_is_under(url, prefix) for prefix in prefixes)


def _is_under(url: str, prefix: str) -> bool:
    if not url.startswith(prefix):
        return False
    if prefix.startswith(_LOCAL):  # A link may lead out of the folder.
        path, folder = (Path(each.removeprefix(_LOCAL)).resolve() for each in (url, prefix))
        return path.is_relative_to(folder)
    return True


def _is_plain(url: str) -> bool:
    """Tell whether a URL has no dot segment, chain of protocols or control character in it.

    That has to hold however many times it is decoded on its way.
    """
    for _ in range(_MOST_DECODINGS):
        path = url.partition("://")[2].partition("/")[2]
        if "::" in path or _CONTROL.search(url) or _DOT_SEGMENT.search(f"/{path}"):
            return False
        decoded = unicodedata.normalize("NFKC", unquote(url))
        if decoded == url:
            return True
        url = decoded
    return False
