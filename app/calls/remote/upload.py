"""A request's options and images as the parts of a form. Images are read as they are sent."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from gradsight.app.calls.backend import RunRequest
from gradsight.app.datasets import Annotations, Item, Listing
from gradsight.app.datasets.annotations import about_left_out
from gradsight.app.datasets.items import fetch_soon, file_digest
from gradsight.app.imaging.sources import FileSource
from gradsight.app.options.fields import fields_of
from gradsight.app.options.text import to_text
from gradsight.app.service.identity import digest
from gradsight.app.stores.sources import IMAGES_AHEAD, FetchedSource
from gradsight.models.remarks import Remark

#: A field's name, with a file's name if it is one, and its content.
Part = tuple[str, tuple[str | None, Any]]


def as_fields(
    declaration: type, options: Mapping[str, Any], **more: str | None
) -> dict[str, bytes]:
    declared = fields_of(declaration)
    fields = {name: text.encode() for name, text in more.items() if text is not None}
    for name, value in options.items():
        if isinstance(value, bytes):
            fields[name] = value
        elif value is not None:
            fields[name] = to_text(name, declared[name], value).encode()
    return fields


def as_parts(fields: Mapping[str, bytes]) -> list[Part]:
    return [(name, (None, value)) for name, value in fields.items()]


@dataclass(frozen=True)
class Upload:
    fields: Mapping[str, bytes]
    files: Sequence[tuple[str, Item]]  #: Each with the name of its field.
    remarks: Sequence[Remark] = ()  #: On what was left out before the server saw it.

    @classmethod
    def of(cls, request: RunRequest, model: str | None) -> Self:
        about = {"analysis": request.analysis, "model": model, "name": request.name}
        about |= {"url" if k == "images" else f"{k}_url": url for k, url in request.urls.items()}
        fields = as_fields(request.declaration, request.options, **about)
        given = request.annotations or Annotations()
        if isinstance(listing := request.images, Path):
            archive = Item("archive", FileSource(listing))
            return cls(fields | given.as_fields(), [("archive", archive)])
        own = Annotations.of_items(listing.images)
        given = replace(given, labels=given.labels or own.labels, boxes=given.boxes or own.boxes)
        given = replace(given, inputs=given.inputs or own.inputs)
        views = {i.inputs[name]: view for i in listing.images for name, view in i.views.items()}
        names = {item.name for item in listing.images}
        others = [Item(name, view) for name, view in views.items() if name not in names]
        files = [("images", item) for item in (*listing.images, *others)]
        sidecars = [file for file in listing.sidecars if not file.is_left_out]
        files += [("sidecars", item) for item in Listing([], sidecars).sidecars_as_items()]
        fields |= {"keep_overlays": b"true", "escaped_names": b"true"}
        return cls(fields | given.as_fields(), files, about_left_out(listing))

    def signature(self) -> str:
        """Digest the fields, and the files' names and contents."""
        fields = {name: value.hex() for name, value in self.fields.items()}
        return digest([[(item.name, _version(item)) for _, item in self.files], fields])

    def parts(self) -> list[Part]:
        items = [item for _, item in self.files]
        files = [
            (field, (item.name.replace("%", "%25"), _Content(items, position)))
            for position, (field, item) in enumerate(self.files)
        ]
        return [*as_parts(self.fields), *files]


def _version(item: Item) -> str | None:
    """Digest a file, or for an image in a store its size and version, which needs no fetch."""
    if isinstance(item.source, FetchedSource) and item.source.file.has_version:
        return item.source.digest().hex()
    return file_digest(item)


class _Content:
    """An item as httpx reads it. Its file is open only while it is sent, since there are many."""

    def __init__(self, items: Sequence[Item], position: int) -> None:
        self._start = partial(_blocks, items, position)
        self._blocks = self._start()

    def seek(self, offset: int) -> None:
        """httpx goes back to the start before each try."""
        self._blocks = self._start()

    def read(self, size: int) -> bytes:
        return next(self._blocks, b"")


def _blocks(items: Sequence[Item], position: int) -> Iterator[bytes]:
    """Yield a file's bytes. One that cannot be read is sent empty, and so fails its own rows."""
    item, path = items[position], items[position].source.location
    if isinstance(item.source, FetchedSource):
        fetch_soon(items[position : position + IMAGES_AHEAD])
    if item.error or (path and isinstance(item.source, FileSource) and not path.is_file()):
        return
    try:
        file = item.source.open()
    except OSError:
        return
    with file:
        yield from iter(partial(file.read, 2**20), b"")
