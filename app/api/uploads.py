"""The two kinds of upload: one image, kept in memory, and a batch, streamed to disk."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from fastapi import Request
from pydantic import BaseModel

from gradsight.app.api.multipart import Sink, read_body
from gradsight.app.api.options import (
    BINARY,
    MOST_OPTION_BYTES,
    Buffer,
    Form,
    field_too_large,
)
from gradsight.app.datasets import BatchLimits, Item, unpack
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.service.served import ServedModel, image_too_large
from gradsight.app.settings import Settings

_Options = TypeVar("_Options", bound=BaseModel)
_MOST_TABLE_BYTES = 64_000_000

IMAGE: dict[str, Any] = {"image": BINARY}
BATCH: dict[str, Any] = {
    "images": {"type": "array", "items": BINARY, "description": "One field for each image."},
    "archive": {**BINARY, "description": "A zip, tar or tar.gz file, in place of `images`."},
    "labels": {**BINARY, "description": "A CSV file of image names and true classes."},
}
BATCH_WITH_BOXES = BATCH | {"boxes": {**BINARY, "description": "A CSV file of objects' boxes."}}


async def receive_image(
    request: Request, options: type[_Options], settings: Settings, files: dict[str, Any] = IMAGE
) -> tuple[bytes, _Options]:
    """`files` are the names that the image may come under, of which the first is the usual one."""
    form, field = Form(request, options, files), next(iter(files))
    too_large = partial(image_too_large, settings.max_image_bytes)

    def open_part(name: str, filename: str | None) -> Sink:
        return form.open(
            name, Buffer(settings.max_image_bytes, too_large) if name in files else None
        )

    most = settings.max_image_bytes + MOST_OPTION_BYTES
    await read_body(request, open_part, raw_field=field, most_bytes=most, too_large=too_large)
    images = [data for name in files if (data := form.data(name)) is not None]
    if len(images) != 1:
        raise UserError(
            f"There is {'more than one' if images else 'no'} image; send it as the field "
            f"`{field}` (curl -F {field}=@cat.jpg)."
        )
    return images[0], form.options()


class _File:
    """A part on disk. Past `most` bytes it is emptied, and the rest is only counted."""

    def __init__(self, name: str, path: Path, most: float) -> None:
        self.name, self.path, self.size, self._most = name, path, 0, most
        path.touch()

    @property
    def too_large(self) -> bool:
        return self.size > self._most

    def write(self, data: bytes) -> None:
        self.size += len(data)
        with self.path.open("wb" if self.too_large else "ab") as file:
            file.write(b"" if self.too_large else data)

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class BatchUpload(Generic[_Options]):
    options: _Options
    labels: bytes | None
    boxes: bytes | None
    _images: list[Item]
    _archive: Path | None
    _limits: BatchLimits

    def items(self, served: ServedModel) -> tuple[list[Item], list[str]]:
        """The images with their labels and boxes, and any warnings. Unpacking blocks."""
        items = self._images
        if self._archive is not None:
            items = unpack(self._archive, self._archive.parent, limits=self._limits)
            self._archive.unlink()
        return served.annotated(items, self.labels, self.boxes)


async def receive_batch(
    request: Request,
    options: type[_Options],
    files: dict[str, Any],
    folder: Path,
    limits: BatchLimits,
) -> BatchUpload[_Options]:
    """Store the request's images or archive in `folder`, under names of our own."""
    form = Form(request, options, files)
    images: list[_File] = []
    archive = _File("archive", folder / "archive", limits.max_unpacked_bytes)

    def open_part(name: str, filename: str | None) -> Sink:
        if name == "images":
            if len(images) == limits.max_images:
                raise TooLargeError(
                    f"There are more than {limits.max_images:,} images; {limits.count_hint}."
                )
            shown, path = filename or f"image {len(images) + 1}", folder / f"{len(images):06d}"
            if filename == "":  # A browser's file input in which nothing was chosen.
                return Buffer(0, lambda: UserError("An image has an empty file name; name it."))
            images.append(_File(shown, path, limits.max_image_bytes))
            return images[-1]
        table = Buffer(_MOST_TABLE_BYTES, partial(field_too_large, name, _MOST_TABLE_BYTES))
        opened = form.open(name, table if name in files else None)
        return archive if name == "archive" else opened

    most = min(
        limits.max_unpacked_bytes,
        (limits.max_images + 2) * max(limits.max_image_bytes, _MOST_TABLE_BYTES),
    )
    too_large = partial(
        TooLargeError,
        f"The upload is larger than {most:,} bytes, the most that GRADSIGHT_MAX_UNPACKED_BYTES and "
        "the limits on images allow; split it.",
    )
    await read_body(
        request, open_part, raw_field="archive", most_bytes=most, too_large=too_large, to_disk=True
    )
    if bool(images) == bool(archive.size):
        raise UserError(
            "Send either repeated `images` fields (curl -F images=@a.jpg -F images=@b.jpg) or one "
            "`archive` (curl -F archive=@photos.zip) that is not empty."
        )
    if images:
        archive.path.unlink()
    oversize = str(image_too_large(limits.max_image_bytes))
    items = [Item(f.name, f.path, error=oversize if f.too_large else None) for f in images]
    tables = form.data("labels") or None, form.data("boxes") or None
    return BatchUpload(form.options(), *tables, items, None if images else archive.path, limits)
