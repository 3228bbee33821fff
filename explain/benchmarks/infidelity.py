"""Infidelity, turned into a score."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from gradsight.explain.axes import outer, with_axes_of
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.devices import precise
from gradsight.explain.benchmarks.base import (
    BENCHMARKS,
    ExplainedBatch,
    LabelledBenchmark,
    Score,
    each_image,
    unit_map,
)
from gradsight.explain.benchmarks.removal import logits_without
from gradsight.explain.methods.base import Explainer
from gradsight.explain.methods.fill import ABOUT_FILL, Fill
from gradsight.explain.settings import setting


@BENCHMARKS.register("infidelity")
@dataclass(eq=False)
class Infidelity(LabelledBenchmark):
    """How well the map's sum over a square predicts the logit's fall when that square is removed.

    The infidelity is `E[(β·sum - fall)²]` at the best scale β ≥ 0. The score is
    `1 - infidelity / E[fall²]`: 1 for a perfect prediction, 0 for none.

    >>> scores = Infidelity(10, samples=16).evaluate(InputXGradient(network), images)
    """

    _: KW_ONLY
    samples: int = setting(32, "Squares to remove, one at a time.", low=2, high=10_000)
    side: float = setting(0.25, "A square's side, as a share of the image's.", above=0, high=0.9)
    fill: Fill = setting("zero", ABOUT_FILL)
    seed: int = 0

    paper = "Yeh et al. 2019, arXiv:1901.09392"
    score_range = (0.0, 1.0)

    def scores(self, trials: Sequence[ExplainedBatch]) -> list[list[Score]]:
        return each_image(trials, self._score)

    def passes(self, size: Sequence[int], explainer: Explainer) -> int:
        return self.samples

    def squares(self, batch: Batch, row: int) -> list[Tensor]:
        """The rows (samples, H) and the columns (samples, W) that each square covers.

        In a volume, the slices (samples, D) come first, and are the same share of its depth.
        """
        generator = batch.generator(row, self.seed, "infidelity")
        *depth, height, width = batch.inputs.shape[2:]

        def spans(length: int, whole: int) -> Tensor:
            side = max(1, round(self.side * whole))
            starts = torch.randint(length - side + 1, (self.samples, 1), generator=generator)
            offsets = torch.arange(length) - starts
            return ((offsets >= 0) & (offsets < side)).to(batch.inputs.device)

        slices = [spans(length, length) for length in depth]
        return slices + [spans(length, min(height, width)) for length in (height, width)]

    def _score(self, explained: ExplainedBatch, row: int) -> Score:
        batch = explained.batch
        squares = self.squares(batch, row)

        def hidden(numbers: Tensor) -> Tensor:
            return outer([spans[numbers] for spans in squares])

        logits = batch.shared(
            (self, row),
            lambda: logits_without(batch, row, self.samples, hidden, self.fill, self.seed),
        )
        falls = precise(batch.exact_logits()[row] - logits) @ precise(explained.weights[row])
        if not falls.any():
            return Score.undefined("removing squares does not change the logit")
        sums = _sums_within(squares, unit_map(explained, row))
        scale = (sums @ falls).clamp(min=0) / (sums @ sums).clamp(min=torch.finfo(sums.dtype).tiny)
        infidelity = (scale * sums - falls).square().mean()
        return Score(
            float(1 - infidelity / falls.square().mean()), {"infidelity": float(infidelity)}
        )


def _sums_within(squares: Sequence[Tensor], saliency: Tensor) -> Tensor:
    """Sum a map over each square, one axis at a time."""
    first, *others = squares
    sums: Tensor = torch.tensordot(precise(first), saliency, 1)
    for spans in others:
        sums = (sums * with_axes_of(spans, sums)).sum(1)
    return sums
