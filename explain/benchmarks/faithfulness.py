"""Faithfulness: whether the pixels that a map ranks first are the ones the network relies on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from gradsight.explain.axes import with_axes_of
from gradsight.explain.backend import rounding
from gradsight.explain.backend.devices import precise
from gradsight.explain.benchmarks.base import (
    BENCHMARKS,
    ExplainedBatch,
    OutputBenchmark,
    Score,
    each_image,
    unit_map,
)
from gradsight.explain.benchmarks.correlation import pearson
from gradsight.explain.benchmarks.removal import blank_logits, logits_without, ranked
from gradsight.explain.methods.base import Explainer
from gradsight.explain.methods.fill import ABOUT_FILL, Fill
from gradsight.explain.settings import setting

Metric = Literal["NaiveFaithfulness", "DeletionAUC", "InsertionAUC", "SymmetricRelevanceGain"]
_GAIN: Metric = "SymmetricRelevanceGain"


@BENCHMARKS.register("faithfulness")
@BENCHMARKS.register(
    "deletion", "How fast the probability falls as the top pixels go.", metric="DeletionAUC"
)
@BENCHMARKS.register(
    "insertion", "How fast the top pixels alone restore it.", metric="InsertionAUC"
)
@BENCHMARKS.register(
    "relevance_gain",
    "How much more it hurts to remove the top patches first than last.",
    metric=_GAIN,
)
@dataclass(eq=False)
class Faithfulness(OutputBenchmark):
    """Whether removing the pixels that the map ranks first changes the probability most.

    With p the target's activated output, the first three metrics take the top half of the pixels
    in steps and score `(1 + f) / 2`, so 0.5 is no effect:

    - `NaiveFaithfulness`: f is minus the correlation of a step's saliency with p without that step.
    - `DeletionAUC`: f is the mean fall of p as the steps are removed one after another.
    - `InsertionAUC`: f is the mean rise of p as they are put back on an image that is all `fill`.

    `SymmetricRelevanceGain` removes everything, least relevant first and most relevant first, and
    is the area between the two curves. It lies in [-1, 1], and a random map expects 0.

    That metric removes patches, since zeroing single pixels adds a texture that the network has
    never seen.

    >>> scores = Faithfulness(10, nn.Softmax(-1), "DeletionAUC").evaluate(Auto(network), images)
    """

    metric: Metric = setting("NaiveFaithfulness", "Which measure to take.")
    _: KW_ONLY
    steps: int | None = setting(
        None, "Removal steps: up to 32, or 16 for relevance gain, if left out.", low=2, high=1000
    )
    patch: int | None = setting(
        None,
        "The side of the squares that go together. If left out, 1 pixel, or for relevance gain "
        "a fourteenth of the image.",
        low=1,
        high=4096,
    )
    fill: Fill = setting("zero", ABOUT_FILL)
    seed: int = 0

    paper = "Petsiuk et al. 2018, arXiv:1806.07421; Blücher et al. 2024, arXiv:2401.06654"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.score_range = (-1.0 if self.metric == _GAIN else 0.0, 1.0)

    def scores(self, trials: Sequence[ExplainedBatch]) -> list[list[Score]]:
        return each_image(trials, self._score)

    def passes(self, size: Sequence[int], explainer: Explainer) -> int:
        return self._patch_and_steps(size)[1] * (2 if self.metric == _GAIN else 1) + 1

    def _patch_and_steps(self, size: Sequence[int]) -> tuple[list[int], int]:
        """The patch's sides and the number of steps.

        A clip has far fewer frames than rows, so a default patch's depth follows the input's.
        """
        patch = [min(self.patch or 1, side) for side in size]
        if self.patch is None and self.metric == _GAIN:
            *depth, height, width = size
            patch = [max(1, side // 14) for side in (*depth, *[min(height, width)] * 2)]
        cells = math.prod(math.ceil(side / n) for side, n in zip(size, patch, strict=True))
        if self.metric == _GAIN:
            return patch, min(self.steps or 16, cells)
        return patch, min(self.steps or min(math.isqrt(cells), 32), cells // 2)

    def _score(self, explained: ExplainedBatch, row: int) -> Score:
        batch, fill, seed = explained.batch, self.fill, self.seed
        patch, steps = self._patch_and_steps(explained.maps.shape[2:])
        if steps < 2:
            return Score.undefined("the image has too few patches to remove in steps")
        ties = batch.generator(row, self.seed, "ties")
        rank, values = ranked(unit_map(explained, row), patch, ties)
        # The naive metric correlates single steps, so that no mean averages their rounding out.
        is_mean = self.metric != "NaiveFaithfulness"
        runner = rounding.for_benchmark(batch, self.activation_fn) if is_mean else batch.runner

        def p(logits: Tensor) -> Tensor:
            return (precise(self.activation_fn(logits)) * explained.weights[row]).sum(1)

        def curve(count: int, hidden: Callable[[Tensor], Tensor]) -> Tensor:
            """p at steps 1 to `count`, where `hidden(step)` are the pixels that are gone."""

            def gaps(numbers: Tensor) -> Tensor:
                return hidden(with_axes_of(numbers + 1, rank[None]))

            return p(logits_without(batch, row, count, gaps, fill, seed, runner))

        clean, cells = p(batch.exact_logits()[row : row + 1]), len(values)
        if self.metric == _GAIN:
            most = curve(steps - 1, lambda step: rank < step * cells // steps)
            least = curve(steps - 1, lambda step: rank >= cells - step * cells // steps)
            blank = p(blank_logits(batch, row, fill, seed))
            if not torch.cat([clean, blank]).isfinite().all():
                return Score.undefined(
                    "the network's output is not finite on the whole or the blank image"
                )
            curves = {"most_first": most, "least_first": least}
            details = {name: torch.cat([clean, c, blank]).tolist() for name, c in curves.items()}
            return Score(float((least - most).sum()) / steps, details)

        each = cells // 2 // steps
        if self.metric == "NaiveFaithfulness":
            found = curve(steps, lambda step: rank // each == step - 1)
            f = -pearson(values[: steps * each].view(steps, each).mean(1), found)
        elif self.metric == "DeletionAUC":
            found = curve(steps, lambda step: rank < step * each)
            f = _mean_from_zero(clean - found)
        else:
            found = curve(steps, lambda step: rank >= step * each)
            f = _mean_from_zero(found - p(blank_logits(batch, row, fill, seed)))
        return Score((1 + f) / 2, {"curve": found.tolist()})


def _mean_from_zero(changes: Tensor) -> float:
    """The trapezoid rule's mean of a curve that is 0 at step 0, given its values from step 1."""
    return float(changes.sum() - changes[-1] / 2) / len(changes)
