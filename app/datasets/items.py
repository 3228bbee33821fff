"""One image of a batch, and what is known about it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from gradsight.app.datasets.label_volume import LabelVolume
from gradsight.app.datasets.masks import Mask
from gradsight.app.datasets.names import presentable
from gradsight.app.errors import UserError
from gradsight.app.imaging.sources import FileSource, Source
from gradsight.app.stores.sources import IMAGES_AHEAD, read_ahead
from gradsight.explain.geometry import PixelBox, clipped, scaled

FRACTIONS = (1, 1)
_MAX_OVERHANG = 2.0
"""Pixels by which a box may overhang: annotation tools round, and some count from 1."""


@dataclass(frozen=True)
class Item:
    """An image that has not been decoded yet.

    `name` identifies it in its batch, and never opens it; it is made valid, printable NFC text.
    `error` is set if the file is known to fail. `drawn_on` is the (width, height) of the image
    that `boxes` were drawn on, if their file gave it, and is `FRACTIONS` for boxes from 0 to 1.
    `mask` has the pixels of the objects in `boxes`, if their file outlines them. An image with
    several labels has its first as `truth`, and the rest as `other_truths`.
    """

    name: str
    source: Source
    truth: int | None = None
    boxes: tuple[PixelBox, ...] = ()
    error: str | None = None
    drawn_on: tuple[int, int] | None = None
    mask: Mask | None = None
    other_truths: tuple[int, ...] = ()
    held_out: bool = False  #: Whether it is from a holdout, which only judges.
    #: Its values of further inputs, as JSON has them. A view's is its name, or a data URL.
    inputs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    views: Mapping[str, Source] = field(default_factory=dict, hash=False)  #: The named ones.
    label_volume: LabelVolume | None = None  #: A scan has this in place of boxes and a mask.

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", presentable(self.name))

    @property
    def file(self) -> Path:
        """The file of an item that was listed in a folder, unpacked or uploaded."""
        assert isinstance(self.source, FileSource)
        return self.source.path

    @property
    def has_objects(self) -> bool:
        """Whether it is known where its objects are."""
        return bool(self.boxes) or self.label_volume is not None

    @property
    def truths(self) -> tuple[int, ...]:
        """All of its true classes, or none if it has no label."""
        return () if self.truth is None else (self.truth, *self.other_truths)

    def labelled(self, truths: Sequence[int]) -> "Item":
        """Give it with these true classes, if there are any."""
        return replace(self, truth=truths[0], other_truths=tuple(truths[1:])) if truths else self

    def truth_for(self, predicted: int) -> int | None:
        """The label to compare a prediction with. Any of an image's labels makes it right."""
        return predicted if predicted in self.other_truths else self.truth

    def boxes_on(self, size: tuple[int, int]) -> tuple[PixelBox, ...]:
        """The boxes on the decoded image of `size` (width, height), clipped to it.

        They are scaled if the image is a resized copy of the one they were drawn on. If they
        cannot belong to it, as when they ignore its EXIF rotation, this raises a `UserError`.
        """
        width, height = size
        if self.drawn_on == FRACTIONS:
            # Fractions have few digits, and an edge at 99.999 touches a pixel more than at 100.
            rounded = (np.round(scaled(box, size), 1).tolist() for box in self.boxes)
            return tuple(PixelBox(*edges) for edges in rounded)
        drawn_width, drawn_height = self.drawn_on or size
        x, y = width / drawn_width, height / drawn_height
        if abs(x - y) > 1 / drawn_width + 1 / drawn_height:  # More than rounding explains.
            raise UserError(
                f"The boxes were drawn on a {drawn_width} x {drawn_height} image, but upright it "
                f"is {width} x {height}; give boxes in pixels of the upright image."
            )
        for box in self.boxes:
            overhang = max(-box.left, -box.top, box.right - drawn_width, box.bottom - drawn_height)
            outside = box.left >= drawn_width or box.top >= drawn_height
            if overhang > _MAX_OVERHANG or outside or min(box.right, box.bottom) <= 0:
                raise UserError(
                    f"The box from ({box.left:g}, {box.top:g}) to ({box.right:g}, {box.bottom:g}) "
                    f"leaves the {drawn_width} x {drawn_height} image; give boxes in pixels of "
                    "the upright image, or add the width and height that they were drawn on."
                )
        whole = PixelBox(0, 0, width, height)
        return tuple(clipped(scaled(box, (x, y)), whole) for box in self.boxes)


def file_digest(item: Item) -> str | None:
    """Give the file's SHA-256, or None if it is known to be unusable, or cannot be read."""
    if item.error:
        return None
    try:
        return item.source.file_digest().hex()
    except OSError:
        return None


def reading_ahead(items: Sequence[Item]) -> Iterator[Item]:
    """Yield the items to a caller who reads each, while those that follow it are fetched."""
    for position, item in enumerate(items):
        if position % (IMAGES_AHEAD // 8) == 0:
            fetch_soon(items[position : position + IMAGES_AHEAD])
        yield item


def fetch_soon(items: Sequence[Item]) -> None:
    """Start to fetch those of these images that are in a store."""
    read_ahead(item.source for item in items if not item.error)
