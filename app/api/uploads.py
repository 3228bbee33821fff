"""The two kinds of upload: one image, kept in memory, and a batch, streamed to disk."""

import errno
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from fastapi import Request

from gradsight.app.api.multipart import Sink, read_body, stated_length
from gradsight.app.api.options import (
    BINARY,
    Buffer,
    Form,
    ModelOption,
    field_too_large,
)
from gradsight.app.api.urls import BatchUrls
from gradsight.app.datasets import AnnotationFile, Annotations, BatchLimits, Item, Listing, unpack
from gradsight.app.datasets.files import MAX_FILE_BYTES
from gradsight.app.datasets.holdout import HOLDOUT_FIELDS
from gradsight.app.datasets.own_output import without_own_output
from gradsight.app.datasets.roles import COLUMNS_HELP, parse_columns
from gradsight.app.datasets.volumes.stacking import StackSource
from gradsight.app.errors import TooLargeError, UserError, image_too_large
from gradsight.app.imaging.sources import FileSource
from gradsight.app.options.analyses import tiled_file_limit
from gradsight.app.options.checking import checked, part_of
from gradsight.app.options.fields import fields_of, option
from gradsight.app.runs.pairs import ModelPair
from gradsight.app.runs.places import urls_of
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import Settings
from gradsight.models.remarks import Remark

_Options = TypeVar("_Options", bound=Mapping[str, Any])

IMAGE: dict[str, Any] = {"image": BINARY}
BATCH: dict[str, Any] = {
    "images": {"type": "array", "items": BINARY, "description": "One field for each image."},
    "archive": {**BINARY, "description": "A zip, tar or tar.gz file, in place of `images`."},
    "labels": {**BINARY, "description": "A CSV or JSON table of image names and true classes."},
    "inputs": {
        **BINARY,
        "description": "For a model with further inputs: a table of image names with a column for "
        "each, or JSON from name to one value for all images. If left out, the labels' columns.",
    },
    "sidecars": {
        "type": "array",
        "items": BINARY,
        "description": "A folder's label and box files, named by their paths in it, as its "
        "`images` are. They are treated as those inside an archive.",
    },
}
_BOXES = "A table, COCO, Pascal VOC, YOLO or a mask, or an archive of such files."
_HOLDOUT = {
    held: BATCH[field] | {"description": f"As `{field}`, for the images that judge a repair."}
    for field, held in HOLDOUT_FIELDS.items()
}
EVALUATION_BATCH = BATCH | {"boxes": {**BINARY, "description": _BOXES}} | _HOLDOUT


class UploadOptions(ModelOption, total=False):
    columns: Annotated[str | None, option(None, COLUMNS_HELP)]
    keep_overlays: Annotated[
        bool,
        option(
            False,
            "Gradsight's own overlays are left out of `images` that have folders in their names "
            "or come with `sidecars`. This keeps them.",
        ),
    ]
    escaped_names: Annotated[
        bool,
        option(
            False,
            "The files' names have %25 for each %. Otherwise a name cannot hold %22, which in a "
            "form stands for a quotation mark.",
        ),
    ]


async def receive_image(
    request: Request,
    options: type[_Options],
    settings: Settings,
    files: dict[str, Any] = IMAGE,
    on_tiles: Callable[[], object] = lambda: None,
) -> tuple[bytes, _Options]:
    """`files` are the names that the image may come under, of which the first is the usual one.

    An image that comes after the option `tiles` may be larger, once `on_tiles` has been called.
    """
    usual = settings.max_image_bytes
    form, field = Form(request, options, files, usual), next(iter(files))
    takes_tiles = "tiles" in fields_of(options)
    largest = tiled_file_limit(usual) if takes_tiles else usual
    # Neither refers to the form, since that cycle would keep the upload in memory.
    past_usual = partial(_too_large_without_tiles if takes_tiles else image_too_large, usual)
    past_largest = partial(image_too_large, largest)

    def open_part(name: str, filename: str | None) -> Sink:
        if name not in files:
            return form.open(name)
        if form.has_tiles:
            on_tiles()
            return form.open(name, Buffer(largest, past_largest))
        if stated_length(request) > usual + form.most_bytes:
            raise past_usual()
        return form.open(name, Buffer(usual, past_usual))

    most, too_large = largest + form.most_bytes, past_largest if form.has_tiles else past_usual
    await read_body(request, open_part, raw_field=field, most_bytes=most, too_large=too_large)
    images = [data for name in files if (data := form.data(name)) is not None]
    if len(images) != 1:
        raise UserError(
            f"There is {'more than one' if images else 'no'} image; send it as the field "
            f"`{field}` (curl -F {field}=@cat.jpg)."
        )
    return images[0], checked(options, form.given())


def _too_large_without_tiles(most: int) -> TooLargeError:
    return TooLargeError(
        f"{image_too_large(most)} With tiles=true in the URL or before the file, the limit is "
        f"{tiled_file_limit(most):,}."
    )


class _File:
    """A part on disk. Past `most` bytes it is emptied, and the rest is only counted."""

    def __init__(self, name: str, path: Path, most: int) -> None:
        self.name, self.path, self.size, self.most = name, path, 0, most
        path.touch()

    @property
    def too_large(self) -> bool:
        return self.size > self.most

    def write(self, data: bytes) -> None:
        self.size += len(data)
        with self.path.open("wb" if self.too_large else "ab") as file:
            file.write(b"" if self.too_large else data)

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class BatchUpload:
    given: dict[str, Any]  #: The options that were sent, which their route has yet to check.
    _keeps_overlays: bool
    _annotations: Annotations
    _listing: Listing
    _archive: Path | None
    _limits: BatchLimits
    _urls: BatchUrls
    holdout: "BatchUpload | None" = None

    def with_images(self, items: list[Item]) -> Self:
        """For one with a `source`. Labels and boxes that it uploads replace all of theirs."""
        if self._annotations.labels or self._urls.labels:
            items = [replace(item, truth=None, other_truths=()) for item in items]
        if self._annotations.boxes or self._urls.boxes:
            items = [
                replace(item, boxes=(), drawn_on=None, mask=None, label_volume=None)
                for item in items
            ]
        return replace(self, _listing=replace(self._listing, images=items))

    def items(self, served: ServedModel | ModelPair) -> tuple[list[Item], list[Remark]]:
        """The images with their labels and boxes, and any warnings and notes. Unpacking blocks."""
        listing, annotations = self._listing, self._urls.annotations(self._annotations)
        if self._urls.images:
            listing, warnings = self._urls.listing(
                annotations, self._limits, served.true_classes, served.inputs
            )
            items, remarks = served.annotated(listing, annotations.beside(listing))
            return items, [*remarks, *warnings]
        if self._archive is not None:
            unpacked = unpack(self._archive, self._archive.parent, limits=self._limits)
            listing = Listing(unpacked.images, unpacked.sidecars + listing.sidecars)
            self._archive.unlink()
        elif not self._keeps_overlays:
            is_folder = listing.sidecars or any("/" in item.name for item in listing.images)
            listing = without_own_output(listing) if is_folder else listing
        items, remarks = served.annotated(listing, annotations)
        items = [_as_one_file(item) for item in items]
        # What the sidecars and masks said is in the items now, so a job need not keep them.
        unused = {each.source for each in (*listing.images, *listing.sidecars_as_items())}
        unused -= {source for item in items for source in (item.source, *item.views.values())}
        for source in unused:
            if isinstance(source, FileSource):
                source.path.unlink()
        return items, remarks


def _as_one_file(item: Item) -> Item:
    """Store the uploaded files of a series or a clip as one zip, since a job keeps one each."""
    if not isinstance(item.source, StackSource) or any(urls_of([item])):
        return item
    path = item.source.members[0].file.with_suffix(".zip")
    try:
        with item.source.open() as stack:
            path.write_bytes(stack.read())
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        path.touch()
        return replace(item, source=FileSource(path), error=f"{error.strerror}.")
    return replace(item, source=FileSource(path))


class _BatchParts:
    """The files of one batch as they arrive, which it stores in `folder` under names of our own."""

    def __init__(self, folder: Path, limits: BatchLimits) -> None:
        self._folder, self.limits = folder, limits
        self.images: list[_File] = []
        self.sidecars: list[_File] = []
        self.archive: _File | None = None

    @property
    def has_archive(self) -> bool:
        return self.archive is not None and self.archive.size > 0

    def open(self, field: str, filename: str | None) -> Sink:
        """Open a part of the field `images`, `sidecars` or `archive`."""
        images, sidecars, limits = self.images, self.sidecars, self.limits
        self._folder.mkdir(exist_ok=True)
        if field == "archive":
            self.archive = _File("archive", self._folder / "archive", limits.max_unpacked_bytes)
            return self.archive
        if field == "sidecars":
            if len(sidecars) == limits.max_entries:
                raise TooLargeError(f"There are more than {limits.max_entries:,} sidecars.")
            path = self._folder / f"sidecar-{len(sidecars):06d}"
            sidecars.append(_File(filename or "", path, MAX_FILE_BYTES))
            return sidecars[-1]
        if len(images) == limits.max_images:
            raise TooLargeError(
                f"There are more than {limits.max_images:,} images; {limits.count_hint}."
            )
        if filename == "":  # A browser's file input in which nothing was chosen.
            return Buffer(0, lambda: UserError("An image has an empty file name; name it."))
        shown, path = filename or f"image {len(images) + 1}", self._folder / f"{len(images):06d}"
        images.append(_File(shown, path, limits.max_image_bytes))
        return images[-1]

    def upload(
        self, given: dict[str, Any], annotations: Annotations, urls: BatchUrls
    ) -> BatchUpload:
        own = part_of(UploadOptions, given)
        if own["escaped_names"]:
            for file in (*self.images, *self.sidecars):
                file.name = file.name.replace("%25", "%")
        if self.archive and not self.has_archive:
            self.archive.path.unlink()
        items = [
            Item(
                f.name,
                FileSource(f.path),
                error=str(image_too_large(f.most)) if f.too_large else None,
            )
            for f in self.images
        ]
        beside = [
            AnnotationFile(f.name, None if f.too_large else f.path) for f in self.sidecars if f.name
        ]
        return BatchUpload(
            given,
            own["keep_overlays"] or "source" in given,
            annotations,
            Listing(items, beside),
            self.archive.path if self.archive and self.has_archive else None,
            self.limits,
            urls,
        )


async def receive_batch(
    request: Request,
    options: type,
    files: dict[str, Any],
    folder: Path,
    limits: BatchLimits,
    allowed_urls: Sequence[str] = (),
) -> BatchUpload:
    """Store the request's images or archive in `folder`, and any holdout in a folder within."""
    form = Form(request, options, files, limits.max_image_bytes)
    batch, held = _BatchParts(folder, limits), _BatchParts(folder / "holdout", limits)
    places = {field: (batch, field) for field in ("images", "sidecars", "archive")}
    places |= {HOLDOUT_FIELDS[field]: (held, field) for field in places}
    names: dict[str, str | None] = {}

    def allow_for_tiles() -> None:
        if form.has_tiles:
            most_bytes = tiled_file_limit(limits.max_image_bytes)
            batch.limits = replace(limits, max_image_bytes=most_bytes)

    def open_part(name: str, filename: str | None) -> Sink:
        if name in places and name in files:
            parts, field = places[name]
            allow_for_tiles()
            if field == "archive":
                form.open(name)  # It refuses a second one.
            return parts.open(field, filename)
        names[name] = filename
        table = Buffer(MAX_FILE_BYTES, partial(field_too_large, name, MAX_FILE_BYTES))
        return form.open(name, table if name in files else None)

    def tables(name: str) -> list[AnnotationFile]:
        return [AnnotationFile(names[name] or name, data)] if (data := form.data(name)) else []

    most = min(
        limits.max_unpacked_bytes,
        (limits.max_images + 2) * max(limits.max_image_bytes, MAX_FILE_BYTES),
    )
    too_large = partial(
        TooLargeError,
        f"The upload is larger than {most:,} bytes, the most that GRADSIGHT_MAX_UNPACKED_BYTES and "
        "the limits on images allow; split it.",
    )
    await read_body(
        request, open_part, raw_field="archive", most_bytes=most, too_large=too_large, to_disk=True
    )
    allow_for_tiles()  # A URL is listed, and an archive unpacked, only now.
    given = form.given()
    urls = BatchUrls.of(given, allowed_urls)
    held_urls = BatchUrls.of(given, allowed_urls, "holdout_")
    if urls.images and (batch.images or batch.sidecars or batch.has_archive or "source" in given):
        raise UserError("url takes the place of images, archive and source; give only one.")
    if "source" in given and (batch.images or batch.has_archive):
        raise UserError("source takes the place of images and archive; give one or the other.")
    if not (urls.images or "source" in given) and bool(batch.images) == batch.has_archive:
        raise UserError(
            "Send either repeated `images` fields (curl -F images=@a.jpg -F images=@b.jpg) or one "
            "`archive` (curl -F archive=@photos.zip) that is not empty."
        )
    columns = parse_columns(part_of(UploadOptions, given)["columns"])
    annotations = Annotations(tables("labels"), tables("boxes"), columns, tables("inputs"))
    upload = batch.upload(given, annotations, urls)
    ways = sum(map(bool, (held.images, held.has_archive, held_urls.images)))
    if not (ways or tables("holdout_labels") or held_urls.labels):
        return upload
    if ways != 1:
        raise UserError(
            "Send a holdout either as one archive (curl -F holdout=@validation.zip) or as repeated "
            "`holdout_images` fields, or name it by `holdout_url`."
        )
    holdout = held.upload(given, Annotations(tables("holdout_labels"), (), columns), held_urls)
    return replace(upload, holdout=holdout)
