"""Many slices in one picture: those that matter most for people, and all of them for the page."""

import base64
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from pydantic import BaseModel, Field

from gradsight.app.errors import UserError
from gradsight.app.imaging.draw import levels
from gradsight.app.imaging.png import mark_as_map, png_bytes
from gradsight.app.imaging.volumes.planes import GrayVolume, Plane

_SIDE, _PAGE_SIDE, _PREVIEW_SIDE = 320, 256, 512
_COLUMNS, _FRAMES = 3, 6
_MARGIN, _CAPTION, _NARROWEST = 6, 20, 190
_WEAK = 0.02  # Of the strongest slice's strength.


class Slices(BaseModel):
    """All the slices of one plane. Slice n is cell `n % columns` of row `n // columns`."""

    plane: str = Field(description="axial, coronal or sagittal where that is known; slice; frame.")
    axis: int = Field(description="The file's axis that the slices are across.")
    planes: dict[int, str] = Field(description="The plane of each axis that can be asked for.")
    indices: list[int] = Field(description="Each slice's index in the file, for 256 at most.")
    strengths: list[float] = Field(description="How much of the map each has, from 0 to 1.")
    best: int = Field(description="The place in `indices` of the slice that has most.")
    edges: str = Field(description="The body's directions at the left, top, right and bottom.")
    width: int = Field(description="Of a cell, which has the slice's true proportions.")
    height: int
    columns: int
    image_png: str = Field(description="Base64, as the next two are.")
    overlay_png: str
    heatmap_png: str


def strongest_slices(
    volume: GrayVolume, saliency: NDArray[np.float32], *, signed: bool, bare: bool = False
) -> Image.Image:
    """Draw up to three slices of each plane, strongest first, or six frames in their order."""
    heat, is_clip = levels(saliency, signed=signed), volume.frames is not None
    cells = []
    for plane in volume.planes():
        places = _peaks(plane.strengths(saliency, signed=signed), _FRAMES if is_clip else _COLUMNS)
        row = [
            _captioned(
                plane, place, plane.drawn(place, _SIDE, heat, signed=signed, bare=bare), bare
            )
            for place in (sorted(places) if is_clip else places)
        ]
        cells += [row[start : start + _COLUMNS] for start in range(0, len(row), _COLUMNS)]
    width = max(cell.width for row in cells for cell in row)
    sheet = Image.new(
        cells[0][0].mode, (width * max(map(len, cells)), sum(row[0].height for row in cells))
    )
    top = 0
    for row in cells:
        for column, cell in enumerate(row):
            sheet.paste(cell, (column * width + (width - cell.width) // 2, top))
        top += row[0].height
    return mark_as_map(sheet)


def middle_slice(volume: GrayVolume) -> Image.Image:
    plane = volume.planes()[0]
    return plane.image(len(plane.file_indices) // 2, _PREVIEW_SIDE).convert("RGB")


def all_slices(
    volume: GrayVolume, saliency: NDArray[np.float32], axis: int | None, *, signed: bool
) -> Slices:
    """Draw every slice across one of the file's axes, or else of the usual plane."""
    planes = {plane.file_axis: plane for plane in volume.planes()}
    if axis is not None and axis not in planes:
        raise UserError("A clip has slices only across axis 0, which are its frames.")
    plane = volume.planes()[0] if axis is None else planes[axis]
    places = np.argsort(plane.file_indices).tolist()
    strengths = plane.strengths(saliency, signed=signed).clip(min=0)[places]
    heat, columns = levels(saliency, signed=signed), math.ceil(math.sqrt(len(places)))
    width, height = plane.image(0, _PAGE_SIDE).size

    def sheet(draw: Callable[[int], Image.Image], mode: str) -> str:
        picture = Image.new(mode, (columns * width, math.ceil(len(places) / columns) * height))
        for cell, place in enumerate(places):
            picture.paste(draw(place), (cell % columns * width, cell // columns * height))
        return base64.b64encode(png_bytes(picture)).decode()

    return Slices(
        plane=plane.name,
        axis=plane.file_axis,
        planes={number: each.name for number, each in planes.items()},
        indices=sorted(plane.file_indices),
        strengths=strengths.tolist(),
        best=int(strengths.argmax()),
        edges=plane.edges,
        width=width,
        height=height,
        columns=columns,
        image_png=sheet(lambda n: plane.image(n, _PAGE_SIDE), "L"),
        overlay_png=sheet(
            lambda n: plane.drawn(n, _PAGE_SIDE, heat, signed=signed, bare=False), "RGB"
        ),
        heatmap_png=sheet(
            lambda n: plane.drawn(n, _PAGE_SIDE, heat, signed=signed, bare=True), "L"
        ),
    )


def _peaks(strengths: NDArray[np.float32], most: int) -> list[int]:
    """Pick the strongest slices, but no weak ones, and no near neighbours, which look alike."""
    strong = np.flatnonzero(strengths >= _WEAK * strengths.max())
    if not strengths.max() > 0:  # The map is flat.
        seen = np.flatnonzero(strengths == strengths.max())
        return [int(seen[len(seen) // 2])]
    places: list[int] = []
    for place in strong[np.argsort(-strengths[strong], kind="stable")].tolist():
        if all(abs(place - other) >= len(strong) // (2 * most) for other in places):
            places.append(place)
    return places[:most]


def _captioned(plane: Plane, place: int, picture: Image.Image, bare: bool) -> Image.Image:
    """Put a slice under its name. A heat map has the same layout, and no text."""
    width = max(picture.width, _NARROWEST) + 2 * _MARGIN
    cell = Image.new(picture.mode, (width, picture.height + _CAPTION + _MARGIN))
    left = (width - picture.width) // 2
    cell.paste(picture, (left, _CAPTION))
    if bare:
        return cell
    draw, font = ImageDraw.Draw(cell), ImageFont.load_default(13)
    caption = f"{plane.name} {plane.file_indices[place]}"
    if plane.volume.frames is None:
        caption += f" (axis {plane.file_axis})"
    draw.text((width / 2, _CAPTION / 2), caption, "white", font, "mm")
    if edges := plane.edges:
        style: dict[str, Any] = {"font": font, "stroke_width": 1, "stroke_fill": "black"}
        draw.text((left + 3, _CAPTION + picture.height / 2), edges[0], anchor="lm", **style)
        draw.text((width / 2, _CAPTION + 3), edges[1], anchor="mt", **style)
    return cell
