"""Integrated gradients."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from gradsight.explain.axes import with_axes_of
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.further import beside
from gradsight.explain.backend.variants import Variant
from gradsight.explain.methods.base import METHODS, Remarks
from gradsight.explain.methods.baselines import ABOUT_BASELINE, Baseline, baselines_for
from gradsight.explain.methods.further import (
    InputAttribution,
    differentiable,
    joint_gradients,
    occluded,
)
from gradsight.explain.methods.sampling import SampledGradients, gradients_at, sum_over_samples
from gradsight.explain.settings import setting

_LARGE_GAP = 0.05  # The paper's own advice on when to add steps.


@METHODS.register("integrated_gradients")
@dataclass(eq=False, kw_only=True)
class IntegratedGradients(SampledGradients):
    """Each pixel's share of the score's change from a baseline image.

    `(x - b) · ∫₀¹ ∂score/∂x (b + t(x - b)) dt`, by Gauss-Legendre quadrature. The values should sum
    to `score(x) - score(b)`; `completeness_gap` is the share of that by which they miss.
    Further inputs go along the same path, from zero, and their shares count in that sum.

    >>> maps = IntegratedGradients(network, steps=100)(images)
    """

    steps: int = setting(50, "Points on the path from the baseline.", low=1, high=2000)
    baseline: Baseline = setting("zero", ABOUT_BASELINE)
    seed: int = 0

    paper = "Sundararajan et al. 2017, arXiv:1703.01365"
    default_sign = "signed"

    def attribute_together(self, batch: Batch, variants: Sequence[Variant]) -> Tensor:
        if batch.runner.further:
            return torch.stack([self._jointly(batch, each)[0] for each in variants], 1)
        starts = baselines_for(self.baseline, batch, self.seed)
        return path_integrals(batch, variants, starts, self.steps)

    def attribute_inputs(self, batch: Batch, weights: Tensor) -> dict[str, InputAttribution]:
        _, shares = self._jointly(batch, Variant(batch.runner, weights))
        found = {name: InputAttribution("integrated_gradients", x) for name, x in shares.items()}
        indices = batch.runner.further.keys() - found.keys()
        return found | occluded(batch, weights, indices, nn.Identity())

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        shares: dict[str, Tensor] = {}
        if batch.runner.further:
            _, shares = self._jointly(batch, Variant(batch.runner, weights))
        changes = (weights * (batch.logits() - self._baseline_logits(batch, shares))).sum(1)
        total = sum(each.reshape(len(batch), -1).sum(1) for each in (values, *shares.values()))
        misses = (changes - total).abs()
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

    def _jointly(self, batch: Batch, variant: Variant) -> tuple[Tensor, dict[str, Tensor]]:
        """Give the shares of the images, and of the further inputs that have a gradient."""

        def integrate() -> tuple[Tensor, dict[str, Tensor]]:
            starts = baselines_for(self.baseline, batch, self.seed)
            return _joint_integrals(batch, variant, starts, self.steps)

        return batch.shared((self, variant.runner, *variant.weights.flatten().tolist()), integrate)

    def _baseline_logits(self, batch: Batch, from_zero: Collection[str]) -> Tensor:
        starts = baselines_for(self.baseline, batch, self.seed)
        if from_zero:
            zeros = {name: torch.zeros_like(batch.runner.further[name]) for name in from_zero}
            return batch.runner.given(zeros).logits(starts)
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


def _joint_integrals(
    batch: Batch, variant: Variant, starts: Tensor, steps: int
) -> tuple[Tensor, dict[str, Tensor]]:
    """Integrate along one path for the images and the further inputs, which start at zero."""
    paths, further = batch.inputs - starts, batch.runner.further
    ends = {n: beside(further[n], batch.inputs) for n in differentiable(batch)}
    times, widths = (part.to(paths) for part in _quadrature(steps))

    def integrate(row: int, some: range) -> Tensor:
        part = slice(some.start, some.stop)
        points = starts[row] + torch.tensordot(times[part], paths[row], 0)
        values = {name: torch.tensordot(times[part], end[row], 0) for name, end in ends.items()}
        weights = variant.for_copies(row, len(some)).weights
        on_path = variant.runner.given(values)
        first, others = joint_gradients(on_path, points, weights, at_images=True)
        gradients = [first, *(others[name] for name in ends)]
        return widths[part] @ torch.cat([each.reshape(len(some), -1) for each in gradients], 1)

    spans = [paths, *ends.values()]
    sums = sum_over_samples(batch, steps, integrate).split([each[0].numel() for each in spans], 1)
    first, *others = (span * total.view_as(span) for span, total in zip(spans, sums, strict=True))
    return first, dict(zip(ends, others, strict=True))


@lru_cache(maxsize=16)
def _quadrature(steps: int) -> tuple[Tensor, Tensor]:
    nodes, widths = np.polynomial.legendre.leggauss(steps)
    return torch.from_numpy((nodes + 1) / 2), torch.from_numpy(widths / 2)
