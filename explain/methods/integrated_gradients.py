"""Integrated gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from gradsight.explain.axes import with_axes_of
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.variants import Variant
from gradsight.explain.methods.base import METHODS, Remarks
from gradsight.explain.methods.baselines import ABOUT_BASELINE, Baseline, baselines_for
from gradsight.explain.methods.sampling import SampledGradients, gradients_at, sum_over_samples
from gradsight.explain.settings import setting

_LARGE_GAP = 0.05  # The paper's own advice on when to add steps.


@METHODS.register("integrated_gradients")
@dataclass(eq=False, kw_only=True)
class IntegratedGradients(SampledGradients):
    """Each pixel's share of the score's change from a baseline image.

    `(x - b) · ∫₀¹ ∂score/∂x (b + t(x - b)) dt`, by Gauss-Legendre quadrature. The values should sum
    to `score(x) - score(b)`; `completeness_gap` is the share of that by which they miss.

    >>> maps = IntegratedGradients(network, steps=100)(images)
    """

    steps: int = setting(50, "Points on the path from the baseline.", low=1, high=2000)
    baseline: Baseline = setting("zero", ABOUT_BASELINE)
    seed: int = 0

    paper = "Sundararajan et al. 2017, arXiv:1703.01365"
    default_sign = "signed"

    def attribute_together(self, batch: Batch, variants: Sequence[Variant]) -> Tensor:
        starts = baselines_for(self.baseline, batch, self.seed)
        return path_integrals(batch, variants, starts, self.steps)

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        changes = (weights * (batch.logits() - self._baseline_logits(batch))).sum(1)
        misses = (values.flatten(1).sum(1) - changes).abs()
        remarks = []
        for gap in (misses / changes.abs().clamp(min=1e-6)).tolist():
            remarks.append(Remarks({"completeness_gap": gap}))
            if gap > _LARGE_GAP:
                remarks[-1].warnings.append(
                    f"the attributions miss the score's change by {gap:.0%}; "
                    f"use more than {self.steps} steps"
                )
        return remarks

    def passes(self, size: Sequence[int]) -> int:
        return 2 * self.steps + 2

    def _baseline_logits(self, batch: Batch) -> Tensor:
        starts = baselines_for(self.baseline, batch, self.seed)
        if isinstance(self.baseline, str) and self.baseline == "zero":  # Removal curves end there.
            return batch.shared("blank", lambda: batch.runner.logits(starts[:1]))
        varies = isinstance(self.baseline, str)
        return batch.runner.logits(starts if varies else starts[:1])


def path_integrals(batch: Batch, variants: Sequence[Variant], starts: Tensor, steps: int) -> Tensor:
    """Integrate each variant's gradient from `starts` to the images, as (N, V, C, H, W)."""
    paths = batch.inputs - starts
    times, widths = (with_axes_of(part.to(paths), paths) for part in _quadrature(steps))

    def integrate(row: int, some: range) -> Tensor:
        part = slice(some.start, some.stop)
        points = torch.addcmul(starts[row], times[part], paths[row])
        return (widths[part] * gradients_at(points, batch, variants, row)).sum(1)

    return paths[:, None] * sum_over_samples(batch, steps, integrate)


@lru_cache(maxsize=16)
def _quadrature(steps: int) -> tuple[Tensor, Tensor]:
    nodes, widths = np.polynomial.legendre.leggauss(steps)
    return torch.from_numpy((nodes + 1) / 2), torch.from_numpy(widths / 2)
