"""A request's options and images as the parts of a form. Images are read as they are sent."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from gradsight.app.calls.backend import RunRequest
from gradsight.app.datasets import Annotations, Item, Listing
from gradsight.app.datasets.annotations import overlay_notes
from gradsight.app.datasets.items import file_digest
from gradsight.app.imaging.sources import FileSource
from gradsight.app.options.fields import fields_of
from gradsight.app.options.text import to_text
from gradsight.app.service.identity import digest
from gradsight.models.remarks import texts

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
    notes: Sequence[str] = ()  #: On what was left out before the server saw it.

    @classmethod
    def of(cls, request: RunRequest, model: str | None) -> Self:
        about = {"analysis": request.analysis, "model": model, "name": request.name}
        fields = as_fields(request.declaration, request.options, **about)
        given = request.annotations or Annotations()
        if isinstance(listing := request.images, Path):
            archive = Item("archive", FileSource(listing))
            return cls(fields | given.as_fields(), [("archive", archive)])
        own = Annotations.of_items(listing.images)
        given = replace(given, labels=given.labels or own.labels, boxes=given.boxes or own.boxes)
        files = [("images", item) for item in listing.images]
        sidecars = [file for file in listing.sidecars if not file.is_own_output]
        files += [("sidecars", item) for item in Listing([], sidecars).sidecars_on_disk()]
        fields |= {"keep_overlays": b"true", "escaped_names": b"true"}
        return cls(fields | given.as_fields(), files, texts(overlay_notes(listing), "note"))

    def signature(self) -> str:
        """Digest the fields, and the files' names and contents."""
        fields = {name: value.hex() for name, value in self.fields.items()}
        return digest([[(item.name, file_digest(item)) for _, item in self.files], fields])

    def parts(self) -> list[Part]:
        files = [
            (field, (item.name.replace("%", "%25"), _Content(item))) for field, item in self.files
        ]
        return [*as_parts(self.fields), *files]


class _Content:
    """An item as httpx reads it. Its file is open only while it is sent, since there are many."""

    def __init__(self, item: Item) -> None:
        self._item, self._blocks = item, _blocks(item)

    def seek(self, offset: int) -> None:
        """httpx goes back to the start before each try."""
        self._blocks = _blocks(self._item)

    def read(self, size: int) -> bytes:
        return next(self._blocks, b"")


def _blocks(item: Item) -> Iterator[bytes]:
    """A file that cannot be read is sent empty, so that it fails its own rows."""
    path = item.source.location
    if item.error is None and (path is None or (path.is_file() and os.access(path, os.R_OK))):
        with item.source.open() as file:
            yield from iter(partial(file.read, 2**20), b"")
