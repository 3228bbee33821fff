"""What every format is read into, and how that becomes an item's boxes, mask and labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradsight.app.datasets.classes import Classes
from gradsight.app.datasets.items import FRACTIONS, Item
from gradsight.app.datasets.masks import Mask, check_outlines
from gradsight.app.datasets.names import quoted, some
from gradsight.app.errors import UserError
from gradsight.explain.geometry import PixelBox
from gradsight.models.remarks import Remark


@dataclass(frozen=True)
class Shape:
    """One object. `label` is its class as its file has it, and `truth` the model's index for that.

    `place` says where its file has it, for messages.
    """

    box: PixelBox
    place: str
    label: str = ""
    truth: int | None = None
    mask: Mask | None = None

    @property
    def is_flat(self) -> bool:
        """Whether it has no width or no height, as a slip of the mouse leaves in many data sets."""
        return self.box.left == self.box.right or self.box.top == self.box.bottom


@dataclass(frozen=True)
class Drawing:
    """One image's objects, and the size of the image that they were drawn on, if that is known."""

    shapes: list[Shape]
    size: tuple[int, int] | None


Drawings = dict[int, Drawing]
"""By the image's position."""


def checked_box(left: float, top: float, right: float, bottom: float) -> PixelBox:
    """The message of its `UserError` continues a sentence that names the place."""
    if not (-1e9 < left <= right < 1e9 and -1e9 < top <= bottom < 1e9):
        raise UserError(
            f"the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g}) is empty; "
            "its right must be past its left, and its bottom below its top"
        )
    return PixelBox(left, top, right, bottom)


def fractional_box(left: float, top: float, right: float, bottom: float) -> PixelBox:
    """Tools let a box overhang a little, so it is clipped. One that is far outside is refused."""
    edges = (left, top, right, bottom)
    if not all(-0.1 <= edge <= 1.1 for edge in edges):
        raise UserError(
            f"the box from ({left:.0%}, {top:.0%}) to ({right:.0%}, {bottom:.0%}) leaves the "
            "image; check its units"
        )
    return checked_box(*(min(max(edge, 0.0), 1.0) for edge in edges))


def edges_of(numbers: Sequence[float], form: str) -> tuple[float, float, float, float]:
    """Left, top, right and bottom, from four numbers in the form xyxy, xywh or cxcywh."""
    a, b, c, d = numbers
    return {
        "xyxy": (a, b, c, d),
        "xywh": (a, b, a + c, b + d),
        "cxcywh": (a - c / 2, b - d / 2, a + c / 2, b + d / 2),
    }[form]


def in_pixels(drawings: Drawings, subject: str) -> Drawings:
    """Refuse fractions in a format that has pixels. No real object lies within the first pixel."""
    edges = [
        max(shape.box.right, shape.box.bottom)
        for drawing in drawings.values()
        if drawing.size != FRACTIONS
        for shape in drawing.shapes
        if not shape.is_flat
    ]
    if edges and max(edges) <= 1.5:
        raise UserError(
            f"The boxes in {subject} look like fractions of the image, but that format has pixels; "
            "export them in pixels, or as YOLO or a table."
        )
    return drawings


def with_shapes(items: Sequence[Item], drawings: Drawings, remarks: list[Remark]) -> list[Item]:
    """`items` with their boxes. Where both have a class, only boxes of the true class are kept."""
    labelled = [drawing for n, drawing in drawings.items() if items[n].truth is not None]
    # Boxes may have classes of their own, like "lesion".
    foreign = next((s for d in labelled for s in d.shapes if s.label and s.truth is None), None)
    if foreign:
        remarks.append(
            Remark.warning(
                f"Every box is used, whatever its class, since {quoted(foreign.label)} "
                f"({foreign.place}) is not known to be one of the model's."
            )
        )
    boxed = list(items)
    left_out: list[Shape] = []
    flat: list[Shape] = []
    for position, drawing in drawings.items():
        truth = items[position].truth
        kept: list[Shape] = []
        for shape in drawing.shapes:
            is_wanted = foreign or truth is None or shape.truth in (None, truth)
            if shape.is_flat:
                flat.append(shape)
            else:
                (kept if is_wanted else left_out).append(shape)
        boxed[position] = replace(
            items[position],
            boxes=tuple(shape.box for shape in kept),
            drawn_on=drawing.size,
            mask=_union(kept, drawing.size),
        )
    if flat:
        places = some([shape.place for shape in flat[:3]], len(flat))
        remarks.append(Remark.warning(f"Boxes with no width or no height were left out: {places}."))
    if left_out:
        places = some([shape.place for shape in left_out[:3]], len(left_out))
        remarks.append(
            Remark.warning(f"Boxes of another class than their image's were left out: {places}.")
        )
    return boxed


def truths_of(drawings: Drawings) -> dict[int, Classes]:
    """For a file of objects that is given as the labels: an image has its objects' classes."""
    truths = {}
    for position, drawing in drawings.items():
        if shape := next((each for each in drawing.shapes if each.truth is None), None):
            raise UserError(
                f"The object at {shape.place} cannot label its image, since its class "
                f"{quoted(shape.label)} is not known to be one of the model's; give the file as "
                "boxes, or rename the class."
            )
        if classes := {shape.truth: None for shape in drawing.shapes if shape.truth is not None}:
            truths[position] = tuple(classes)
    return truths


def _union(shapes: list[Shape], size: tuple[int, int] | None) -> Mask | None:
    """None unless some object is outlined. One that is not then counts with its whole box."""
    masks = [shape.mask for shape in shapes if shape.mask]
    if not masks:
        return None
    grid = masks[0].width, masks[0].height
    x, y = grid if size == FRACTIONS else (1, 1)
    edges = (np.multiply(s.box, (x, y, x, y)).tolist() for s in shapes if not s.mask)
    outlines = [
        [left, top, right, top, right, bottom, left, bottom] for left, top, right, bottom in edges
    ]
    if outlines:
        check_outlines([outlines], "The boxes beside an image's outlines")
        masks.append(Mask.of_polygons(outlines, grid))
    return Mask.union(masks)
