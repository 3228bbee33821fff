"""Sparseness: whether a map commits to a few pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gradsight.explain.benchmarks.base import (
    BENCHMARKS,
    Benchmark,
    ExplainedBatch,
    Score,
    each_image,
    unit_map,
)
from gradsight.explain.methods.base import Explainer


@BENCHMARKS.register("sparseness")
@dataclass(eq=False)
class Sparseness(Benchmark):
    """How concentrated the map is.

    The Gini index of its magnitudes: 0 for a flat map, and near 1 for a single pixel.

    >>> scores = Sparseness().evaluate(Gradient(network), images)
    """

    paper = "Chalasani et al. 2018, arXiv:1810.06583"
    score_range = (0.0, 1.0)

    def scores(self, trials: Sequence[ExplainedBatch]) -> list[list[Score]]:
        return each_image(trials, _gini)

    def passes(self, size: Sequence[int], explainer: Explainer) -> int:
        return 0


def _gini(explained: ExplainedBatch, row: int) -> Score:
    values = unit_map(explained, row).abs().flatten().sort().values
    count = len(values)
    centred_ranks = torch.arange(1 - count, count, 2).to(values)
    return Score(float(centred_ranks @ values / (count * values.sum())))
