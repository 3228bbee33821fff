"""The mean and the variance of a gradient method over noisy copies of the image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsight.explain.backend import rounding
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.devices import precise
from gradsight.explain.backend.variants import Variant, input_gradients
from gradsight.explain.errors import SettingError
from gradsight.explain.methods.base import METHODS, Explainer, Remarks, Sign
from gradsight.explain.methods.completeness import RuledProbe, no_rule_for
from gradsight.explain.methods.gradient import Gradient
from gradsight.explain.methods.sampling import SampledGradients, sum_over_samples
from gradsight.explain.settings import setting
from gradsight.explain.targets import Target


@METHODS.register("smoothgrad")
@dataclass(eq=False, kw_only=True)
class SmoothGrad(SampledGradients):
    """A gradient method averaged over noisy copies, which removes its speckle.

    `E[method(x + s·ε)]`, with ε standard normal and s `noise` times the image's range of values.

    >>> maps = SmoothGrad(network, method="input_x_gradient", samples=16)(images)
    """

    method: str | Explainer = setting("gradient", "The gradient method to run on each copy.")
    method_params: dict[str, Any] | None = setting(None, "That method's own parameters.")
    samples: int = setting(32, "Noisy copies.", low=2, high=10_000)
    noise: float = setting(0.15, "The noise, as a share of the image's range.", above=0, high=10)
    seed: int = 0

    paper = "Smilkov et al. 2017, arXiv:1706.03825"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.method, Explainer):
            self.inner = self.method
            if self.inner.network is not self.network or self.method_params:
                raise SettingError("method must be on the same network, with its own parameters")
        else:
            _check_wrappable(METHODS[self.method].cls)
            self.inner = METHODS[self.method].create(
                self.method_params, network=self.network, seed=self.seed
            )
        _check_wrappable(type(self.inner))
        self.per_channel, self.is_slope = self.inner.per_channel, self.inner.is_slope

    def probe(self, batch: Batch) -> RuledProbe | None:
        """The pass that gives the logits also shows what the inner method's rules miss."""
        probe = self.inner.probe(batch)
        return probe if isinstance(probe, RuledProbe) else None

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        missed = []
        if probe := self.probe(batch):
            batch.activation(probe)  # Records the pass, if another method supplied the logits.
            missed = [no_rule_for(probe.unruled)] if probe.unruled else []
        return [Remarks(warnings=list(missed)) for _ in range(len(batch))]

    def check(self, batch: Batch) -> None:
        self.inner.check(batch)

    def sign_for(self, targets: Sequence[Target], logits: Tensor) -> Sign:
        inherited = self.inner.sign_for(targets, logits)
        return self.sign or (inherited if inherited in self.signs else self.default_sign)

    def to_maps(self, values: Tensor, sign: Sign, batch: Batch) -> Tensor:
        return self.inner.to_maps(values, sign, batch)

    def attribute_together(self, batch: Batch, variants: Sequence[Variant]) -> Tensor:
        return self._moments(batch, variants, power=1)[0].to(batch.inputs)

    @property
    def shares_with_copies(self) -> bool:
        return type(self.inner) is Gradient and super().shares_with_copies

    def _moments(
        self, batch: Batch, variants: Sequence[Variant], power: int
    ) -> tuple[Tensor, Tensor]:
        """The mean and the mean square, in float64 so that the variance keeps its digits.

        `power` says which of the two decides the map, and so how much rounding it can bear.
        """
        runner = batch.runner
        if type(self.inner) is Gradient and all(each.runner is runner for each in variants):
            runner = rounding.for_noisy_gradients(
                batch, noise=self.noise, draws=self.samples, power=power
            )
            variants = [Variant(runner, each.weights) for each in variants]

        def total(row: int, samples: range) -> Tensor:
            image = batch.inputs[row]
            noise = batch.normal_stack([(row, self.seed, "smooth", s) for s in samples])
            copies = image + self.noise * (image.max() - image.min()) * noise
            asked = [variant.for_copies(row, len(samples)) for variant in variants]
            if type(self.inner) is Gradient:
                values = precise(torch.stack(input_gradients(runner, copies, asked)))
            else:
                noisy = Batch(batch.runner, copies, [f"{batch.keys[row]} {s}" for s in samples])
                values = precise(torch.stack(self.inner.attribute_each(noisy, asked)))
            return torch.stack([values.sum(1), values.square().sum(1)])

        # SmoothGrad and VarGrad with the same plain settings share their passes.
        inner = self.inner if self.method_params else self.method
        questions = tuple((each.runner, *each.weights.flatten().tolist()) for each in variants)
        key = (inner, self.samples, self.noise, self.seed, questions)
        sums = batch.shared(key, lambda: sum_over_samples(batch, self.samples, total))
        return sums[:, 0] / self.samples, sums[:, 1] / self.samples

    def passes(self, size: Sequence[int]) -> int:
        return self.samples * self.inner.passes(size) + 1


@METHODS.register("vargrad")
class VarGrad(SmoothGrad):
    """Where a gradient method varies most over noisy copies.

    `Var[method(x + s·ε)]`. A variance has no sign, so it cannot tell "A, not B" from "B, not A".

    >>> maps = VarGrad(network, noise=0.1)(images)
    """

    paper = "Adebayo et al. 2018, arXiv:1810.03307"
    signs = ("absolute", "positive")

    def attribute_together(self, batch: Batch, variants: Sequence[Variant]) -> Tensor:
        mean, mean_square = self._moments(batch, variants, power=2)
        return (mean_square - mean.square()).clamp(min=0).to(batch.inputs)


def _check_wrappable(method: type[Explainer]) -> None:
    def wrappable(cls: type[Explainer]) -> bool:
        return cls.uses_gradients and not issubclass(cls, SmoothGrad)

    if not wrappable(method):
        names = ", ".join(name for name in METHODS if wrappable(METHODS[name].cls))
        raise SettingError(f"method must be a gradient method: one of {names}")
