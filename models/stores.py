"""Opens a store by an fsspec URL, and keeps the URL's secrets out of what is said about it.

Credentials are left to each store's library, which looks for them in its usual places.
"""

import errno
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeGuard
from urllib.parse import unquote

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

CONNECTIONS = 32
"""How many requests a process has open to a store at a time."""
S3_VERSION = "?versionId="

_URL = re.compile(r"(\w+::)*[a-z][a-z0-9+_-]+://", re.IGNORECASE)
# A name before `@` is a secret only on the web: in Azure's URLs it is the container. A password may
# hold a slash, as AWS's keys do, so what follows a colon is one unless it is a port.
_USER = re.compile(
    r"(?:(?<=http://)|(?<=https://))[^/\s]*@"
    r"|(?:(?<=s3://)[^/:@\s]+:|(?<=://)[^/:@\s\[]*:(?!\d+/))(?!:)[^@\n]*@(?:[^/@\s]*@)*",
    re.IGNORECASE,
)
_WEB_QUERY = re.compile(r"(https?://[^?\s]*)\?\S*", re.IGNORECASE)
_QUERY = re.compile(r"\?[\w.-]+=\S*")
#: What the libraries of S3, Azure, Google Cloud, the Hub, HTTP and file systems call a version.
_VERSIONS = (
    *("ETag", "etag", "generation", "blob_id", "Content-MD5", "Digest"),
    *("Last-Modified", "last_modified", "mtime", "modify", "created"),
)
_LAST_LINKS = ("s3://", "s3a://", "gs://", "gcs://", "az://", "abfs://", "file://")
_COLONS = "\0"  # No file's name has it.
_PATIENCE_SECONDS = 60  # The libraries' own retries can wait half an hour for a silent server.
_SLOWEST_BYTES_A_SECOND = 50_000
_SHORTEST_SECRET = 8
_EXTRA = "pip install 'gradsight[s3]'"

_confinements: list[Callable[[str], bool]] = []


class StoreError(Exception):
    """A store is down, or refuses the key, so none of its objects is to blame.

    It is neither a `UserError` nor an `OSError`, since those fail one image and let the run go on.
    """


class _OutsideError(Exception):
    """A web server has led a confined request elsewhere."""


def is_url(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and _URL.match(value) is not None


def is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def redacted(text: str) -> str:
    """Remove `user:password@` and the query, which may be a signature, from each URL in a text."""
    if "://" not in text:
        return text
    return _QUERY.sub("", _WEB_QUERY.sub(r"\1", _USER.sub("", text)))


def filesystem(url: str) -> tuple["AbstractFileSystem", str]:
    """Give the file system that has a URL or a local path, and the path within it."""
    import fsspec

    if not is_url(url):
        return fsspec.filesystem("file"), url
    # With cached listings, an object that has changed would keep its old size and version.
    options: dict[str, Any] = {"use_listings_cache": False}
    if is_s3(url):
        own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": CONNECTIONS, **own}
        if S3_VERSION in url:  # Otherwise s3fs would drop it, and read the latest version.
            options["version_aware"] = True
    if is_web(url) and _is_confined(url):
        options["client_kwargs"] = {"middlewares": (_staying_confined,)}
    # fsspec takes `::` for a link to another file system, but nothing lies behind these stores.
    unlinked = url.replace("::", _COLONS) if url.startswith(_LAST_LINKS) else url
    try:
        if any(map(is_s3, url.split("::"))):
            names = [name for name in os.environ if name.startswith("AWS_")]
            _reconnect_s3(*((name, os.getenv(name)) for name in names))
        store, path = fsspec.url_to_fs(unlinked, **options)
    except ImportError as error:
        advice = _EXTRA if is_web(url) or url.startswith("s3") else str(error).rstrip(".")
        raise StoreError(f"Reading {redacted(url)} needs another package: {advice}.") from None
    return store, path.replace(_COLONS, "::")


@lru_cache(maxsize=1)
def _reconnect_s3(*variables: tuple[str, str | None]) -> None:
    """Drop S3's connections whenever these variables differ from the last call's.

    fsspec keeps a connection for the whole process, with the endpoint and keys that it first had.
    """
    import fsspec

    fsspec.get_filesystem_class("s3").clear_instance_cache()


@contextmanager
def confined(is_inside: Callable[[str], bool]) -> Iterator[None]:
    """Keep each web request that begins at such a URL from being redirected to any other.

    It holds for the whole process, since a file is read on other threads and long after it was
    listed. S3's client follows no redirect to a place of the server's choosing.
    """
    _confinements.append(is_inside)
    try:
        yield
    finally:
        _confinements.remove(is_inside)


def _is_confined(url: str) -> bool:
    return any(is_inside(url) for is_inside in _confinements)


async def _staying_confined(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """Check a request of aiohttp's, which calls this for each redirect too, before it connects."""
    if not _is_confined(str(request.url)):
        raise _OutsideError
    return await send(request)


def deadline(store: "AbstractFileSystem", size: int = 0) -> dict[str, float]:
    """Give the keyword that bounds a request's time, which only asynchronous libraries take."""
    seconds = _PATIENCE_SECONDS + size / _SLOWEST_BYTES_A_SECOND
    return {"timeout": seconds} if store.async_impl else {}


def version_of(info: Mapping[str, Any]) -> str | None:
    """Find what changes with a file's content in fsspec's `info`, if its store has such a thing."""
    if "ino" in info:  # A local file's time of change also shows a copy that kept the old time.
        return f"{info['mtime']} {info['created']}"
    return next((str(info[key]) for key in _VERSIONS if info.get(key)), None)


@contextmanager
def reaching(url: str) -> Iterator[None]:
    """Sort the errors of a store's library, whose messages and tracebacks may quote secrets.

    An object that is missing, refused or changed raises that `OSError`, and anything else raises
    a `StoreError`. A local path's errors are left as they are.
    """
    try:
        yield
    except StoreError:
        raise
    except Exception as error:
        if not is_url(url):
            raise
        raise _sorted(url, error) from None


def store_error(url: str, problem: str) -> StoreError:
    """Make the error that stops a run. The next try connects anew, and reads the keys again."""
    with suppress(Exception):
        filesystem(url)[0].clear_instance_cache()
    return StoreError(f"The store of {redacted(url)} {problem}.")


def changed_error() -> OSError:
    return OSError(errno.ESTALE, "It has changed since it was listed")


def _sorted(url: str, error: BaseException) -> Exception:
    if is_web(url) and isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__  # fsspec reports even a refused connection as a missing file.
    if isinstance(error, _OutsideError):
        return OSError(errno.EXDEV, "It redirects to a URL that is not allowed")
    status = getattr(error, "status", None)
    if isinstance(error, PermissionError) or status in (401, 403):
        return PermissionError(errno.EACCES, _cause(url, error))
    if status == 416 or "InvalidRange" in str(error.__cause__):
        return changed_error()
    is_missing = isinstance(error, FileNotFoundError) or status in (404, 410)
    if is_missing and "NoSuchBucket" not in str(error.__cause__):
        return FileNotFoundError(errno.ENOENT, "No such object")
    return store_error(url, f"cannot be read ({_cause(url, error)})")


def _cause(url: str, error: BaseException) -> str:
    """Give an error's first line, without the secrets of `url`, however the library quotes them."""
    if isinstance(status := getattr(error, "status", None), int):
        return f"HTTP status {status}"
    text = redacted(str(error))
    for user in _USER.findall(url):
        text = text.replace(user, "").replace(user.partition("/")[0], "")
    parts = re.split("[:@?&=]", "&".join([*_USER.findall(url), url.partition("?")[2]]))
    for secret in (part for part in parts if len(part) >= _SHORTEST_SECRET):
        text = text.replace(secret, "").replace(unquote(secret), "")
    return text.partition("\n")[0][:300].rstrip(".") or type(error).__name__
