"""An evaluation's image as a small JPEG: the photo, its map, or the part around a box."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from gradsight.app.analyses.drawing import fitted, outline, square_around
from gradsight.app.datasets import Item
from gradsight.app.datasets.names import quoted
from gradsight.app.errors import ConflictError, NotFoundError, UserError
from gradsight.app.gallery.index import opened_index
from gradsight.app.imaging.decode import decode
from gradsight.app.imaging.depth import UnstatedRangeError
from gradsight.app.imaging.reader import ImageReader
from gradsight.app.options.analyses import Question, tiled_file_limit
from gradsight.app.options.checking import checked, given_of
from gradsight.app.runs import files
from gradsight.app.runs.folder import RunFolder
from gradsight.app.service.identity import digest
from gradsight.explain.geometry import PixelBox, clipped, scaled
from gradsight.explain.methods.auto import AUTO
from gradsight.models import InputSpec
from gradsight.models.tasks.base import Task

SIDE, CROP_SIDE = 320, 160
_DRAFT_SIDE = 480  # Decoding a JPEG to no less than this leaves its thumbnail as sharp.
_VERSION = 1  # Raise it when thumbnails are to look different, so that stored ones are not used.

#: Gives an image's overlay on the evaluation's model, for the question that suits that one's task.
Explain = Callable[[Item, Callable[[Task], Question]], Image.Image]


def photo_thumbnail(folder: RunFolder, item: Item, position: int) -> bytes:
    """Draw the photo with no model, so a batch can be browsed after its model is replaced."""
    return _cached(folder, [position], lambda: _photo(folder, item, _shrunk, _DRAFT_SIDE))


def box_thumbnail(folder: RunFolder, item: Item, box: PixelBox, *, crop: bool) -> bytes:
    """The photo with the box outlined, or only the square around it. These are not stored."""

    def draw(photo: Image.Image) -> Image.Image:
        left, top, right, bottom = box
        if not (max(left, 0) < min(right, photo.width) and max(top, 0) < min(bottom, photo.height)):
            raise UserError(
                f"The box has no pixel of the {photo.width} x {photo.height} image; give its "
                "left, top, right and bottom."
            )
        return square_around(photo, box, CROP_SIDE) if crop else _outlined(photo, box)

    return _jpeg(_photo(folder, item, draw))


def map_thumbnail(
    folder: RunFolder, item: Item, position: int, method: str, explain: Explain
) -> bytes:
    """Give the stored overlay, or else draw one with the parameters, seed and class scored."""
    plan = folder.record.plan
    if method not in (methods := plan.get("methods") or [AUTO]):
        raise UserError(
            f"The evaluation has no maps by {quoted(method)}; it has {', '.join(methods)}."
        )

    def draw() -> Image.Image:
        with opened_index(folder) as index:
            image = index.execute("SELECT * FROM images WHERE position = ?", [position]).fetchone()
            stored = index.execute(
                "SELECT file, offset, size FROM overlays WHERE position = ? AND method = ?",
                [position, method],
            ).fetchone()
        if image is None:
            raise ConflictError("The image has not been measured, so it has no map yet.")
        if stored:
            return _shrunk(_stored_overlay(folder, *stored))
        if image["target"] is image["predicted"] is None:
            raise NotFoundError("The image could not be measured, so it has no map.")
        if plan.get("tiles"):
            raise ConflictError("A map in tiles takes long, so it is shown once the run has ended.")
        target = image["predicted"] if image["target"] is None else image["target"]
        return _shrunk(explain(item, partial(_question, plan, method, target)))

    return _cached(folder, [position, method], draw)


def _question(plan: dict[str, Any], method: str, target: int, task: Task) -> Question:
    """The row's class is named, since in a near tie a second pass might predict another."""
    asked = given_of(Question, plan)
    asked |= {"method": method, "params": plan.get("params", {}).get(method), "skip_bands": True}
    if "target" in task.asks and not asked.get("weights"):
        asked["target"] = target
    if plan.get("benchmarks"):
        asked["sign"] = plan.get("sign") or task.scored_sign
    return checked(Question, asked)


def _cached(folder: RunFolder, key: list[Any], draw: Callable[[], Image.Image]) -> bytes:
    """Kept in the evaluation's own folder, so it has the same owner and is deleted with it."""
    path = folder.cache / f"{digest([_VERSION, *key])[:32]}.jpg"
    with suppress(FileNotFoundError):
        return path.read_bytes()
    data = _jpeg(draw())
    with suppress(OSError):  # On a full disk it is drawn again the next time.
        folder.cache.mkdir(exist_ok=True)
        files.write(path, [data])
    return data


def _photo(
    folder: RunFolder,
    item: Item,
    reduce: Callable[[Image.Image], Image.Image],
    draft: int | None = None,
) -> Image.Image:
    """Decodes the file as its model did. Only the `reduce`d picture outlives the call."""
    record = folder.record
    spec = InputSpec(**record.model.input)
    most_bytes = record.max_image_bytes
    if record.plan.get("tiles"):
        most_bytes = tiled_file_limit(most_bytes)
    reader = ImageReader(spec, most_bytes, record.max_image_pixels, draft=draft)
    try:
        picture = reader.picture(item.source)
    except UnstatedRangeError as error:  # People can look at an image that no model is given.
        reader = replace(reader, spec=replace(spec, value_range=error.used))
        picture = reader.picture(item.source)
    return reduce(picture.image)


def _stored_overlay(folder: RunFolder, name: str, offset: int, size: int) -> Image.Image:
    with folder.file(name).open("rb") as file:
        file.seek(offset)
        return decode(file.read(size)).image


def _shrunk(picture: Image.Image) -> Image.Image:
    picture.thumbnail((SIDE, SIDE), Image.Resampling.LANCZOS)
    return picture


def _outlined(photo: Image.Image, box: PixelBox) -> Image.Image:
    """A small photo is enlarged, or the outline would hide what it marks."""
    picture = photo.resize(fitted(photo.size, SIDE), Image.Resampling.LANCZOS, reducing_gap=2)
    scale = SIDE / max(photo.size)
    outline(picture, clipped(scaled(box, (scale, scale)), PixelBox(0, 0, *picture.size)), width=3)
    return picture


def _jpeg(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=85, subsampling=0)  # A map's colours change by the pixel.
    return file.getvalue()
