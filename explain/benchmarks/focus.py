"""Focus: whether a map finds its class among images of other classes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.axes import refuse_volumes
from gradsight.explain.backend.batch import Batch
from gradsight.explain.benchmarks.base import (
    BENCHMARKS,
    ExplainedBatch,
    OutputBenchmark,
    Score,
    each_image,
)
from gradsight.explain.benchmarks.tiles import Tiles
from gradsight.explain.methods.base import Explainer
from gradsight.explain.settings import setting

CHANCE = 0.25
_NEEDS_PICTURES = (
    "focus lays four flat pictures side by side, so it cannot score a volume or a clip; use "
    "class_sensitivity"
)
_Corner = tuple[slice, slice]


@BENCHMARKS.register("focus")
@dataclass(eq=False)
class Focus(OutputBenchmark):
    """The share of positive relevance on the image, in a mosaic with three of other classes.

    The three are drawn from `tiles`, or else from the inputs that are scored together. Each further
    mosaic moves all four on by a corner, so a map that favours a place scores chance: 0.25.

    A tile is passed over if the target is its label or its prediction, or has a probability above
    0.5 on it. With no tile left, as in a run of one class, there is no score. The score also
    reflects the model: one that misses the object at half its size lowers every method's focus.

    >>> scores = Focus(10, nn.Softmax(-1)).evaluate(Gradient(network), images)
    """

    _: KW_ONLY
    mosaics: int = setting(4, "Mosaics, each with the image in another corner.", low=1, high=4)
    tiles: Tensor | Tiles | None = field(default=None, repr=False)
    seed: int = 0

    paper = "Arias-Duart et al. 2022, arXiv:2109.15035"
    score_range = (0.0, 1.0)
    needs_classes = True

    def measure(
        self,
        explainer: Any,
        inputs: Tensor,
        targets: Any = None,
        saliency: Any = None,
        **per_image: Any,
    ) -> list[Score]:
        if saliency is not None:
            raise ValueError("Focus explains mosaics of its own, so it cannot score a saliency")
        tiles = inputs if self.tiles is None else self.tiles
        if isinstance(tiles, Tiles):
            return super().measure(explainer, inputs, targets, **per_image)
        # `Tiles` remembers predictions, so it lasts one call: the network may train between calls.
        return replace(self, tiles=Tiles(tiles)).measure(explainer, inputs, targets, **per_image)

    def scores(self, trials: Sequence[ExplainedBatch]) -> list[list[Score]]:
        refuse_volumes(trials[0].batch.inputs.shape[2:], _NEEDS_PICTURES)
        trials[0].batch.release()
        tiles = Tiles(self.tiles) if isinstance(self.tiles, Tensor) else self.tiles
        return each_image(trials, lambda explained, row: self._score(explained, row, tiles))

    def passes(self, size: Sequence[int], explainer: Explainer) -> int:
        refuse_volumes(size, _NEEDS_PICTURES)
        # Each tile is classified once at most. Among the scored images, that is one pass for each.
        for_tiles = 1 if self.tiles is None else len(self.tiles)
        return self.mosaics * explainer.passes(size) + for_tiles

    def _score(self, explained: ExplainedBatch, row: int, tiles: Tiles | None) -> Score:
        batch = explained.batch
        if min(batch.inputs.shape[2:]) < 2:
            return Score.undefined("the image is too small to be cut into four")
        if tiles is None or not (chosen := self._others(explained, row, tiles)):
            return Score.undefined("there is no image of another class to make a mosaic with")
        others = [batch.runner.place(tiles.images[n]) for n in islice(cycle(chosen), 3)]
        four = [batch.inputs[row], *others]
        generator = batch.generator(row, self.seed, "focus")
        first = int(torch.randint(4, (), generator=generator))
        corners = _corners(*batch.inputs.shape[2:])
        layouts = [
            [corners[(first + turn + n) % 4] for n in range(4)] for turn in range(self.mosaics)
        ]

        def explain(part: range) -> Tensor:
            mosaics = torch.stack([_mosaic(four, layouts[turn]) for turn in part])
            return explained.maps_for(Batch(batch.runner, mosaics), [row] * len(part))[:, 0].cpu()

        maps = torch.cat(list(batch.runner.in_chunks(self.mosaics, batch.inputs, explain)))
        if not maps.isfinite().all():
            return Score.undefined("the map of a mosaic is not finite")
        shares = [
            float(each[layout[0]].sum() / each.sum())
            for each, layout in zip(maps.double().relu(), layouts, strict=True)
            if each.any()
        ]
        if not shares:
            return Score.undefined("no mosaic's map has any positive relevance")
        empty = self.mosaics - len(shares)
        warning = f"a mosaic whose map has no positive relevance counts as chance, {CHANCE}"
        return Score(
            (sum(shares) + empty * CHANCE) / self.mosaics,
            {"tiles": [tiles.names[n] for n in chosen]},
            (*tiles.warnings, warning) if empty else tiles.warnings,
        )

    def _others(self, explained: ExplainedBatch, row: int, tiles: Tiles) -> list[int]:
        """Up to three tiles that have none of the classes whose evidence the map should show."""
        batch = explained.batch
        if tiles.images.shape[1:] != batch.inputs.shape[1:]:
            raise ValueError(
                f"the tiles have shape {tuple(tiles.images.shape[1:])}, "
                f"but the inputs have {tuple(batch.inputs.shape[1:])}"
            )
        targets = (explained.weights[row] > 0).nonzero().flatten().tolist()

        def lacks_the_target(index: int) -> bool:
            if tiles.labels[index] in targets:
                return False
            logits = tiles.logits(batch.runner, index)
            unlikely = bool((self.activation_fn(logits)[0, targets] <= 0.5).all())
            return unlikely and int(logits.argmax()) not in targets  # NaN is not `unlikely`.

        return list(islice(filter(lacks_the_target, tiles.shuffled(batch, row, self.seed)), 3))


def _corners(height: int, width: int) -> list[_Corner]:
    """Clockwise from the top left."""
    top, bottom = slice(0, height // 2), slice(height // 2, height)
    left, right = slice(0, width // 2), slice(width // 2, width)
    return [(top, left), (top, right), (bottom, right), (bottom, left)]


def _mosaic(images: Sequence[Tensor], corners: Sequence[_Corner]) -> Tensor:
    mosaic = torch.empty_like(images[0])
    for image, (rows, columns) in zip(images, corners, strict=True):
        size = (rows.stop - rows.start, columns.stop - columns.start)
        shrunk = F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)
        mosaic[:, rows, columns] = shrunk[0]
    return mosaic
