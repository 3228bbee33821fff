"""Gradient SHAP, also known as expected gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.variants import Variant
from gradsight.explain.methods.base import METHODS
from gradsight.explain.methods.baselines import ABOUT_BASELINE, Baseline, baseline_for
from gradsight.explain.methods.sampling import SampledGradients, gradients_at, sum_over_samples
from gradsight.explain.settings import setting


@METHODS.register("gradient_shap")
@dataclass(eq=False, kw_only=True)
class GradientShap(SampledGradients):
    """Integrated gradients, averaged over random baselines and noise.

    `E[(x' - b) · ∂score/∂x (b + t(x' - b))]`, with `x'` a noisy x and t uniform in [0, 1]. Each
    sample takes t from its own slice of that range, which lowers the variance. From Python,
    `baseline` may be a (B, C, H, W) tensor of background images.

    >>> maps = GradientShap(network, samples=16, baseline="noise")(images)
    """

    samples: int = setting(32, "Random points to average over.", low=1, high=10_000)
    baseline: Baseline = setting("zero", ABOUT_BASELINE)
    noise: float = setting(0.1, "The noise's standard deviation, in input units.", low=0, high=100)
    seed: int = 0

    paper = "Lundberg and Lee 2017, arXiv:1705.07874; Erion et al. 2019, arXiv:1906.10670"
    default_sign = "signed"

    def attribute_together(self, batch: Batch, variants: Sequence[Variant]) -> Tensor:
        def draw(row: int, sample: int) -> tuple[Tensor, Tensor]:
            start = baseline_for(self.baseline, batch, row, self.seed, sample)
            end = batch.inputs[row] + self.noise * batch.normal(row, self.seed, "shap", sample)
            generator = batch.generator(row, self.seed, "shap time", sample)
            time = (sample + float(torch.rand((), generator=generator))) / self.samples
            return start.lerp(end, time), end - start

        def total(row: int, samples: range) -> Tensor:
            points, paths = map(torch.stack, zip(*(draw(row, s) for s in samples), strict=True))
            return (paths * gradients_at(points, batch, variants, row)).sum(1)

        return sum_over_samples(batch, self.samples, total) / self.samples

    def passes(self, size: Sequence[int]) -> int:
        return 2 * self.samples + 1
