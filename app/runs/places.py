"""Where a job's images are: in its own folder, or in a store."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from gradsight.app.datasets import Item
from gradsight.app.datasets.packed import StoredSource
from gradsight.app.datasets.volumes.stacking import StackSource
from gradsight.app.imaging.sources import FileSource, Source
from gradsight.app.stores.permission import require_allowed


class StoredStack(BaseModel):
    """The files of a series or a clip, each with its name."""

    members: list[tuple[str, StoredSource]]
    max_bytes: int


Place = str | StoredSource | StoredStack
"""Text is a path relative to the job's folder."""


def place_of(source: Source, folder: Path) -> Place:
    if isinstance(source, FileSource):
        return source.path.relative_to(folder).as_posix()
    if isinstance(source, StackSource):
        members = [(member.name, _stored(member.source)) for member in source.members]
        return StoredStack(members=members, max_bytes=source.max_bytes)
    return _stored(source)


def source_at(place: Place, folder: Path) -> Source:
    if isinstance(place, StoredStack):
        return StackSource(tuple(Item(*member) for member in place.members), place.max_bytes)
    return FileSource(folder / place) if isinstance(place, str) else place


def urls_of(items: Iterable[Item]) -> Iterator[str]:
    """Yield the URL of each file in a store that these images are read from."""
    for item in items:
        for source in (item.source, *item.views.values()):
            if isinstance(source, StackSource):
                yield from urls_of(source.members)
            elif isinstance(source, StoredSource) and source.file.url:
                yield source.file.url


def require_allowed_items(items: Iterable[Item], prefixes: Sequence[str]) -> None:
    """Check images that were listed earlier, since a prefix may have been withdrawn."""
    for url in dict.fromkeys(urls_of(items)):
        require_allowed(url, prefixes)


def _stored(source: Source) -> StoredSource:
    assert isinstance(source, StoredSource)
    return source
