"""Recognises the pictures that Gradsight wrote, so that none is taken for a photo."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from gradsight.app.datasets.boxes.pairing import MASK_AFFIX, MASK_FOLDER
from gradsight.app.datasets.files import MAX_TOTAL_BYTES, AnnotationFile, Listing
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import presentable
from gradsight.app.errors import UserError
from gradsight.app.imaging.formats import HEAD_BYTES
from gradsight.app.imaging.png import is_marked_as_map

_INDEX_HEADINGS = {"source", "files", "prediction"}
_STORED_UPLOAD = re.compile(r"(.*/)?evaluations/[0-9a-f]{32}/images/([0-9a-f]{32}/)?[0-9]{6}")


def _is_marked(item: Item) -> bool:
    if item.error or not item.name.lower().endswith(".png"):
        return False
    try:
        with item.source.open() as file:
            return is_marked_as_map(file.read(HEAD_BYTES))
    except OSError:  # The image's row will say why it cannot be read.
        return False


def without_own_output(listing: Listing, is_marked: Callable[[Item], bool] = _is_marked) -> Listing:
    """Move Gradsight's own pictures from the images to the sidecars, where `annotate` reports them.

    They are the maps that carry its mark or that an index in their folder lists, and the copies of
    uploads in a server's data folder. Stray arrays go with them.
    """
    listed = {name for file in listing.sidecars for name in _maps_listed_in(file)}
    images, own = [], []
    for item in listing.images:
        if not (item.name in listed or _STORED_UPLOAD.fullmatch(item.name) or is_marked(item)):
            images.append(item)
        elif not _is_array(item):
            own.append(_left_out(item))
    if own and not images:
        raise UserError(
            f"The only images, such as {own[0].title}, are Gradsight's own output; give the "
            "photos' folder. To use an overlay as an image, name its file."
        )
    others = [item for item in images if not _is_array(item)]
    if all(map(_is_named_a_mask, others)):
        return Listing(images, [*listing.sidecars, *own])
    # A .npy file beside other images may well be a map or an embedding.
    strays = [_left_out(item) for item in images if _is_array(item)]
    return Listing(others, [*listing.sidecars, *own, *strays])


def _left_out(item: Item) -> AnnotationFile:
    return AnnotationFile(item.name, item.source, is_left_out=True)


def _is_array(item: Item) -> bool:
    return item.name.lower().endswith(".npy")


def _is_named_a_mask(item: Item) -> bool:
    *folders, name = item.name.split("/")
    return any(map(MASK_FOLDER.fullmatch, folders)) or bool(
        MASK_AFFIX.search(name.rpartition(".")[0])
    )


def is_index_of_maps(file: AnnotationFile) -> bool:
    return next(_index_lines(file), None) is not None


def _maps_listed_in(file: AnnotationFile) -> Iterator[str]:
    folder = file.name[: file.name.rfind("/") + 1]
    for line in _index_lines(file):
        with suppress(ValueError, TypeError, RecursionError):  # A line that someone has edited.
            yield from [presentable(folder + name) for name in json.loads(line["files"])]


def _index_lines(file: AnnotationFile) -> Iterator[dict[str, str]]:
    """Yield the lines of an index of maps, and none of any other file."""
    if file.suffix != ".csv" or not file.stem.startswith("index"):
        return
    with suppress(UserError, csv.Error):
        data = AnnotationFile(file.name, file.content, MAX_TOTAL_BYTES).read()
        text = io.StringIO(data.decode("utf-8-sig", "replace"), newline="")
        lines = csv.DictReader(text, restval="")
        if set(lines.fieldnames or ()) >= _INDEX_HEADINGS:
            yield from lines
