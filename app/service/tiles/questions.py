"""One question for all the tiles of an image, and what the model says of them together."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from gradsight.app.errors import NOT_FINITE, UserError
from gradsight.app.imaging.tiling import Tile
from gradsight.explain import Target
from gradsight.explain.axes import at_size
from gradsight.explain.geometry import Frame, PixelBox, area, clipped
from gradsight.explain.targets import weights_for
from gradsight.models import QuestionError
from gradsight.models.errors import some
from gradsight.models.tasks.base import Answer, Found, ImageOutput, ResolvedQuestion
from gradsight.models.tasks.classification import Classification
from gradsight.models.tasks.segmentation import Segmentation


@dataclass(frozen=True)
class TileQuestion:
    """What is asked of one tile. `share` is how much its number counts."""

    question: ResolvedQuestion
    target: Target
    share: float = 1


class TiledQuestion(ABC):
    """Is shown the outputs of tiles that cover the image, and then settles on one target."""

    #: Whether it must be shown every overlapping tile, and not only some that cover the image.
    needs_every_tile: ClassVar[bool]
    meaning: ClassVar[str]  #: Of the map, for its legend.
    asked: ResolvedQuestion

    def add(self, tile: Tile, output: Tensor, frame: Frame) -> None:
        """Count one tile's output, on the device's thread."""
        if not output.isfinite().all():
            raise UserError(f"{NOT_FINITE} The first such tile is at {list(tile.box)}.")
        self._add(tile, output, frame)

    @abstractmethod
    def _add(self, tile: Tile, output: Tensor, frame: Frame) -> None: ...

    @abstractmethod
    def settle(self) -> Answer:
        """Pick the target, and give the answer for the whole image."""

    @abstractmethod
    def of(self, tile: Tile) -> TileQuestion | None:
        """Give a tile's part of the settled question, unless it has none."""

    def details(self, tile: Tile, logits: Tensor) -> dict[str, Any]:
        """Describe the tile whose explained number is highest, given its logits."""
        return {}


class MeanClasses(TiledQuestion):
    """A classifier's prediction is its tiles' mean probability, and each is asked the same."""

    needs_every_tile = False
    meaning = (
        "Each tile was classified alone, so the map shows the evidence within tiles, on one scale "
        "for all; probabilities are means over the tiles."
    )

    def __init__(self, task: Classification, question: ResolvedQuestion, pixels: int) -> None:
        self._task, self.asked, self._pixels = task, question, pixels
        self._logits = torch.zeros(len(task.labels), dtype=torch.float64)
        self._probabilities = torch.zeros_like(self._logits)
        self._explained = 0

    def _add(self, tile: Tile, output: Tensor, frame: Frame) -> None:
        share, logits = area(tile.core) / self._pixels, output.double()
        self._logits += share * logits
        self._probabilities += share * self._task.activate(logits)

    def settle(self) -> Answer:
        order = self._probabilities.argsort(descending=True, stable=True).tolist()
        asked = self.asked
        if asked.target is None and asked.weights is None:
            if asked.versus == order[0]:
                raise QuestionError(
                    f"versus is {self._task.labels[order[0]]!r}, which is the prediction and so "
                    "the default target too; give a target."
                )
            self.asked = asked = replace(asked, target=order[0])
        (weights,) = weights_for([self._target], self._logits[None])
        self._explained = int(weights.masked_fill(weights == 0, -torch.inf).argmax())
        return Answer(
            ImageOutput([self._found(index) for index in order[:5]], finite=True),
            replace(self._found(self._explained), value=float(weights @ self._logits)),
            None if asked.versus is None else self._found(asked.versus),
        )

    def of(self, tile: Tile) -> TileQuestion:
        return TileQuestion(self.asked, self._target)

    def details(self, tile: Tile, logits: Tensor) -> dict[str, Any]:
        (found,) = self._task.found(logits, [self._explained])
        return {"strongest": {"box": list(tile.box), "probability": found.probability}}

    @property
    def _target(self) -> Target:
        return Target(self.asked.target, self.asked.versus, self.asked.weights)

    def _found(self, index: int) -> Found:
        probability, logit = float(self._probabilities[index]), float(self._logits[index])
        return Found(index, self._task.labels[index], probability, logit)


class MeanOverPixels(TiledQuestion):
    """A segmenter is asked as without tiles: for a class's mean logit over its pixels, or a box.

    Each tile explains the sum over those of the pixels that it holds, divided by the number of all.
    """

    needs_every_tile = True
    meaning = (
        "The map is of the target's mean logit over the whole image's pixels that are predicted as "
        "it, or over the box; each pixel was judged from its own tile."
    )

    def __init__(self, task: Segmentation, question: ResolvedQuestion, whole: PixelBox) -> None:
        self._task, self.asked = task, question
        self._box = question.box and _whole_pixels(question.box, whole)
        # By class: its pixels in the image, in the box, and in each tile.
        self._areas, self._areas_in_box = Counter[int](), Counter[int]()
        self._areas_in: dict[Tile, dict[int, int]] = {}
        self._logit_sums = defaultdict[int, float](float)
        self._logit_sums_in_box = torch.zeros(len(task.labels), dtype=torch.float64)
        self._index = self._pixels = 0

    def _add(self, tile: Tile, output: Tensor, frame: Frame) -> None:
        def found_in(box: PixelBox) -> list[Found]:
            return self._task.outcome_within(tile.own(box), output, frame).found

        for each in found_in(tile.core):
            self._areas[each.index] += _pixels_of(each)
            self._logit_sums[each.index] += _pixels_of(each) * (each.value or 0)
        if self._box is None:
            self._areas_in[tile] = {each.index: _pixels_of(each) for each in found_in(tile.box)}
        elif area(part := clipped(self._box, tile.core)):
            self._areas_in_box.update({each.index: _pixels_of(each) for each in found_in(part)})
            rows, columns = frame.cells(tile.own(part))
            logits = at_size(output[None], frame.size)[0, :, rows, columns]
            self._logit_sums_in_box += logits.sum((1, 2)).cpu()

    def settle(self) -> Answer:
        labels, index = self._task.labels, self.asked.target
        self._index = index = self._commonest() if index is None else index
        found = [
            Found(n, labels[n], value=self._logit_sums[n] / pixels, area=pixels)
            for n, pixels in self._areas.most_common()
        ]
        if self._box:
            self._pixels, total = int(area(self._box)), float(self._logit_sums_in_box[index])
        else:
            self._pixels, total = self._areas[index], self._logit_sums[index]
        if not self._pixels:
            raise QuestionError(
                f"No pixel is predicted as {labels[index]!r}; give a box to explain it there. "
                f"The model finds {some(repr(each.label) for each in found) or 'nothing'}."
            )
        target = Found(index, labels[index], None, total / self._pixels, self._box, self._pixels)
        return Answer(ImageOutput(found, finite=True), target)

    def of(self, tile: Tile) -> TileQuestion | None:
        part = self._box and clipped(self._box, tile.box)
        pixels = area(part) if part else self._areas_in[tile].get(self._index, 0)
        if not pixels:
            return None
        question = replace(self.asked, target=self._index, box=part and tile.own(part))
        share = pixels / self._pixels
        return TileQuestion(question, Target(weights={0: share}), share)

    def _commonest(self) -> int:
        """Pick the class with most of the pixels. The background counts only if it is alone."""
        ranked = [n for n, _ in (self._areas_in_box if self._box else self._areas).most_common()]
        if self._task.has_background and len(ranked) > 1 and 0 in ranked:
            ranked.remove(0)
        return ranked[0] if ranked else int(self._logit_sums_in_box.argmax())


def _pixels_of(found: Found) -> int:
    return round(found.area or 0)


def _whole_pixels(box: PixelBox, whole: PixelBox) -> PixelBox:
    """Keep the pixels whose centres lie in a box."""
    inside = PixelBox(*(int(edge + 0.5) for edge in clipped(box, whole)))
    if not area(inside):
        raise QuestionError(
            f"box holds no pixel of the image, which is {list(whole)}; give [left, top, right, "
            "bottom] in the upright image's pixels."
        )
    return inside
