"""Class sensitivity: whether a map depends on the class that is asked about."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.variants import Variant
from gradsight.explain.benchmarks.base import (
    BENCHMARKS,
    Benchmark,
    ExplainedBatch,
    Score,
    each_image,
)
from gradsight.explain.benchmarks.correlation import pearson
from gradsight.explain.benchmarks.usable import why_unusable
from gradsight.explain.methods.base import Explainer


@BENCHMARKS.register("class_sensitivity")
@dataclass(eq=False)
class ClassSensitivity(Benchmark):
    """How much the maps for the likeliest and the least likely class differ.

    `(1 - r) / 2`, with r their Pearson correlation: 0 for the same map, 0.5 for unrelated ones.
    The target plays no part. An empty or flat map has no correlation, and so gives no score.

    >>> scores = ClassSensitivity().evaluate(Gradient(network), images)
    """

    paper = "Li et al. 2020, arXiv:2012.15616"
    score_range = (0.0, 1.0)
    needs_classes = True

    def scores(self, trials: Sequence[ExplainedBatch]) -> list[list[Score]]:
        return [self._scores_of(explained) for explained in trials]

    def passes(self, size: Sequence[int], explainer: Explainer) -> int:
        return 2 * explainer.passes(size)

    def variants(self, batch: Batch, weights: Tensor) -> list[Variant]:
        logits = batch.logits()
        picks = (logits.argmax(1, keepdim=True), logits.argmin(1, keepdim=True))
        return [Variant(batch.runner, torch.zeros_like(weights).scatter_(1, p, 1)) for p in picks]

    def _scores_of(self, explained: ExplainedBatch) -> list[Score]:
        highest, lowest = (
            explained.variant_maps(explained.batch, variant.weights)
            for variant in self.variants(explained.batch, explained.weights)
        )

        def score(_: ExplainedBatch, row: int) -> Score:
            for which, maps in (("likeliest", highest), ("least likely", lowest)):
                if fault := why_unusable(maps[row]):
                    return Score.undefined(f"for the {which} class, {fault}")
            return Score((1 - pearson(highest[row], lowest[row])) / 2)

        return each_image([replace(explained, maps=highest)], score)[0]
