"""From a URL, a glob or a brace range to the files that it names, without reading any."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.stores.files import StoredFile, describe
from gradsight.models.stores import (
    CONNECTIONS,
    StoreError,
    deadline,
    filesystem,
    is_s3,
    is_url,
    is_web,
    reaching,
    redacted,
    store_error,
)

Permit = Callable[[str], object]
"""Is called with each URL or path before it is opened, and raises if it may not be."""
_OnName = Callable[[str], object]
_Infos = dict[str, Mapping[str, Any]]

_GLOB = re.compile(r"[*?\[]")
_RANGE = re.compile(r"\{[0-9]+\.\.[0-9]+")
_MOST_EXPANDED = 100_000
_ASKED_TOGETHER = 8 * CONNECTIONS


def permit_all(url: str) -> None:
    pass


def is_pattern(location: str) -> bool:
    """Tell whether it is a glob or has braces, and is not simply a local file with such a name."""
    if is_url(location):
        location = redacted(location).partition("://")[2].partition("/")[2]
    elif Path(location).exists():
        return False
    return bool(_GLOB.search(location)) or "{" in location


def expanded(location: str) -> list[str]:
    """Spell out braces, as in `train-{000..127}.tar`."""
    if "{" in location and is_pattern(location):
        bounds = (map(int, found[1:].split("..")) for found in _RANGE.findall(location))
        is_huge = any(abs(last - first) > _MOST_EXPANDED for first, last in bounds)
        try:
            names = () if is_huge else braceexpand(location, escape=False)
            spelled = list(islice(names, _MOST_EXPANDED + 1))
        except ValueError:  # A lone brace is a part of the name.
            return [location]
        if is_huge or len(spelled) > _MOST_EXPANDED:
            raise TooLargeError(f"The braces name over {_MOST_EXPANDED:,} files; give fewer.")
        return spelled
    return [location]


def find(
    location: str, permit: Permit = permit_all, on_name: _OnName = lambda name: None
) -> StoredFile | dict[str, StoredFile]:
    """Give the file at a URL or path, or else the files of that folder or glob, by their names.

    A name is the path below the folder, or below the last folder before a glob's first wildcard.
    `on_name` gets each name as it is listed, and may raise to end a listing that is too long.
    """
    permit(location)
    try:
        with reaching(location):
            filesystem(location)[0].invalidate_cache()  # The Hub's library always keeps listings.
            is_file = _is_file(location)
        if is_file:
            return StoredFile.at(location)
        folder, infos = _listed(location, on_name)
    except OSError as error:
        if isinstance(error, PermissionError) and is_url(location):
            raise store_error(location, f"refuses the key ({error.strerror})") from None
        raise unreadable(location, error) from None
    if not infos:
        raise UserError(f"There are no files at {redacted(location)}; check how it is spelled.")
    urls = {name: joined(folder, name) for name in sorted(infos)}
    for url in urls.values():
        permit(url)
    listed = {name: _as_listed(url, infos[name]) for name, url in urls.items()}
    if _is_as_described([file for file in listed.values() if file]):
        urls = {name: url for name, url in urls.items() if not listed[name]}
    asked = dict(zip(urls, each_at(urls.values()), strict=True))
    found = {}
    for name, file in listed.items():
        answer = asked.get(name, file)
        # A file that cannot be asked about is kept, and says why once it is read.
        if not isinstance(answer, StoredFile):
            answer = StoredFile.of(urls[name], {"size": 1})
        found[name] = answer
    return found


def each_at(urls: Iterable[str]) -> Iterator[StoredFile | OSError]:
    """Ask about many files, several at a time. One that cannot be read gives its error."""
    remaining = iter(urls)
    with ThreadPoolExecutor(CONNECTIONS, "gradsight listing") as threads:
        while some := list(islice(remaining, _ASKED_TOGETHER)):
            answers = list(threads.map(_tried, some))
            for url, answer in zip(some, answers, strict=True):
                # A refusal can be blamed on its object once the others have been answered.
                yield _at(url) if isinstance(answer, StoreError) else answer


def joined(folder: str, name: str) -> str:
    """Give the URL of a file in a folder. A query, and the later links of a chain, stay last."""
    if not is_url(folder):
        return str(Path(folder, name))
    start = folder.index("://")
    end = re.search(r"::|\?[\w.-]+=|$", folder[start:])
    assert end is not None
    path, rest = folder[: start + end.start()], folder[start + end.start() :]
    return f"{path if path.endswith('/') else path + '/'}{name}{rest}"


def unreadable(location: str, error: OSError) -> UserError:
    return UserError(f"Cannot read {redacted(location)}: {error.strerror or 'No such file'}.")


def _as_listed(url: str, info: Mapping[str, Any]) -> StoredFile | None:
    """Describe a file, unless it is a link, whose size is its own, or its index gives no sizes."""
    return None if info["size"] is None or info.get("islink") else StoredFile.of(url, info)


def _is_as_described(listed: Sequence[StoredFile]) -> bool:
    """Check one file, since some stores write a version otherwise in a listing than for a file."""
    if not listed or not listed[-1].has_version:
        return True
    described = _at(listed[-1].url)
    return isinstance(described, OSError) or described == listed[-1]


def _at(url: str) -> StoredFile | OSError:
    try:
        return StoredFile.at(url)
    except OSError as error:
        return error


def _tried(url: str) -> StoredFile | OSError | StoreError:
    try:
        return _at(url)
    except StoreError as error:
        return error


def _is_file(location: str) -> bool:
    if is_web(location):  # A web server calls everything a file, even its index of a folder.
        return not (redacted(location).endswith("/") or "*" in redacted(location))
    try:
        info = describe(location)
    except (FileNotFoundError, PermissionError):  # A key may be only for what lies below it.
        return False
    # Hadoop and some consoles mark a folder with an empty object of the same name.
    return info["type"] != "directory" and not (is_url(location) and info["size"] == 0)


def _listed(location: str, on_name: _OnName) -> tuple[str, _Infos]:
    """Give the folder that is searched, and the `info` of each file by its name in that folder."""
    store, path = filesystem(location)
    if "*" not in path and (infos := _named(location, _below(location), on_name)):
        return location, infos
    if not is_pattern(location):
        return location, {}
    first, link, rest = location.partition("::")
    if "://" not in first:
        first, link, rest = location, "", ""
    before = _GLOB.split(first)[0]
    folder = (before[: before.rfind("/") + 1] or ".") + link + rest
    with reaching(location):
        matches = store.glob(path, detail=True)
    return folder, _named(folder, matches.items(), on_name)


def _named(folder: str, found: Iterable[tuple[str, Mapping[str, Any]]], on_name: _OnName) -> _Infos:
    root = filesystem(folder)[1] if is_url(folder) else Path(folder).absolute().as_posix()
    infos = {}
    for path, info in found:
        name = path.removeprefix(root.rstrip("/")).lstrip("/")
        if name and info["type"] != "directory" and not name.endswith("/"):  # S3 marks folders so.
            on_name(name)
            infos[name] = info
    return infos


def _below(folder: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the path and `info` of each file. S3's come a page at a time, unlike with `find`."""
    store, path = filesystem(folder)
    if not is_s3(folder):
        with reaching(folder):
            infos = store.find(path, detail=True)
        yield from infos.items()
        return
    bucket, _, key = path.partition("/")
    request = {"Bucket": bucket, "Prefix": f"{key.rstrip('/')}/" if key else "", **store.req_kw}
    while True:
        with reaching(folder):
            page = store.call_s3("list_objects_v2", **request, **deadline(store))
        for each in page.get("Contents", ()):
            info = {"type": "file", "size": each["Size"], "ETag": each.get("ETag")}
            yield f"{bucket}/{each['Key']}", info
        if not page.get("IsTruncated"):
            return
        request["ContinuationToken"] = page["NextContinuationToken"]
