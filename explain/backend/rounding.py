"""Precision by method: whether some work may use a plan's bfloat16 forward pass.

That pass is about twice as fast, but moves logits and gradients too far for a prediction or a
single gradient. Work that averages over many altered copies of an image can bear it. Each `for_`
function returns the runner to use. It is the rounded one only if, on the plan's sample pictures,
rounding stays within that work's limit. A NaN fails every comparison here, and so keeps float32.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.runner import Rounded, Runner

_Activation = Callable[[Tensor], Tensor]

_MOST_SHARE_OF_NOISE = 0.5  # Of the distance between a sampling method's maps for two seeds.
_MOST_SCORE_SHIFT = 0.005
# Saturated probabilities hide rounding on the samples that would show on other pictures.
_MOST_LOGIT_ERROR = 0.03

# The share of the errors' variance that depends linearly on the mask, on a ResNet at most.
_SHARE_FOLLOWING_MASKS = 0.3
_CELLS = 8
_HALF_HIDDEN_COPIES = 5
_VISIBLE_SHARES = (0.5,) * _HALF_HIDDEN_COPIES + (0.95, 0.85, 0.7)
_NOISY_COPIES = 4

_MAPS_MAY_ROUND = ContextVar("maps may be rounded", default=False)


@contextmanager
def allowed_in_maps() -> Iterator[None]:
    """Let methods round in this block.

    Benchmarks make their maps outside it, since robustness would count rounding as sensitivity.
    """
    token = _MAPS_MAY_ROUND.set(True)
    try:
        yield
    finally:
        _MAPS_MAY_ROUND.reset(token)


def for_benchmark(batch: Batch, activation: _Activation) -> Runner:
    """Give the runner for a score that is a mean of activated outputs on masked copies."""
    if (rounded := batch.runner.rounded(batch.inputs)) is None:
        return batch.runner
    _, errors = _masked_copies(batch.runner, rounded).scores_and_errors(activation)
    return rounded.runner if errors.abs().mean() <= _MOST_SCORE_SHIFT else batch.runner


def for_random_masks(batch: Batch, activation: _Activation, *, draws: int, parts: int) -> Runner:
    """Give the runner for a map that is estimated from `draws` random masks over `parts` regions.

    The map's noise is `√(parts / draws)` of the spread of the scores. Rounding errors add such
    noise too, and some of them follow the masks, which no averaging removes. An error that all
    copies share is not counted, so the method must not depend on the scores' mean.
    """
    if (rounded := _rounded_for_map(batch)) is None:
        return batch.runner
    exact, errors = _masked_copies(batch.runner, rounded).scores_and_errors(activation)
    exact, errors = exact[:, :_HALF_HIDDEN_COPIES], errors[:, :_HALF_HIDDEN_COPIES]
    growth = 1 + _SHARE_FOLLOWING_MASKS * draws / parts
    share = (growth * errors.var(1) / exact.var(1)).mean().sqrt()
    return rounded.runner if share <= _MOST_SHARE_OF_NOISE else batch.runner


def for_checked_work(batch: Batch) -> Runner:
    """Give the runner for a map whose method measures the rounding itself, and corrects it."""
    rounded = _rounded_for_map(batch)
    return batch.runner if rounded is None else rounded.runner


def for_noisy_gradients(batch: Batch, *, noise: float, draws: int, power: int = 1) -> Runner:
    """Give the runner for the mean of a `power` of the gradient, over `draws` noisy copies.

    `noise` is their standard deviation, as a share of the image's range.
    """
    if (rounded := _rounded_for_map(batch)) is None:
        return batch.runner

    def measure() -> list[dict[int, _Spread]]:
        return [_spreads(batch.runner, rounded.runner, x, noise) for x in rounded.samples]

    pictures = batch.runner.remember(("noisy copies", noise), measure)
    shares = [spreads[power].share_of_noise(draws) for spreads in pictures]
    is_precise = all(share <= _MOST_SHARE_OF_NOISE for share in shares)
    return rounded.runner if is_precise else batch.runner


def _rounded_for_map(batch: Batch) -> Rounded | None:
    return batch.runner.rounded(batch.inputs) if _MAPS_MAY_ROUND.get() else None


@dataclass(frozen=True)
class _MaskedCopies:
    """The logits of masked copies of the samples, (samples, copies, classes), in both types."""

    exact: Tensor
    rounded: Tensor
    classes: Tensor  #: Each whole sample's prediction.

    def scores_and_errors(self, activation: _Activation) -> tuple[Tensor, Tensor]:
        """The predicted class's activated output, and its rounding error: (samples, copies)."""
        exact, rounded = (
            torch.stack([activation(x)[:, n] for x, n in zip(logits, self.classes, strict=True)])
            for logits in (self.exact, self.rounded)
        )
        is_close = (self.rounded - self.exact).norm() <= _MOST_LOGIT_ERROR * self.exact.norm()
        return exact, torch.where(is_close, rounded - exact, torch.nan)


def _masked_copies(runner: Runner, rounded: Rounded) -> _MaskedCopies:
    def measure() -> _MaskedCopies:
        samples, generator = rounded.samples, torch.Generator().manual_seed(0)
        shares = torch.tensor(_VISIBLE_SHARES)[:, None, None]
        chances = torch.rand(len(samples), len(shares), _CELLS, _CELLS, generator=generator)
        masks = F.interpolate((chances < shares).to(samples), samples.shape[2:])
        copies = (samples[:, None] * masks[:, :, None]).flatten(0, 1)
        exact, narrow = (
            _logits(each, copies).unflatten(0, masks.shape[:2]) for each in (runner, rounded.runner)
        )
        return _MaskedCopies(exact, narrow, _logits(runner, samples).argmax(1))

    return runner.remember("masked copies", measure)


def _logits(runner: Runner, images: Tensor) -> Tensor:
    parts = runner.in_chunks(len(images), images, lambda n: runner.logits(images[n.start : n.stop]))
    return torch.cat(list(parts))


@dataclass(frozen=True)
class _Spread:
    """Squared L2 norms for one picture's noisy copies."""

    variance: float  #: Of the values, between copies.
    error_variance: float  #: Of their rounding errors.
    squared_bias: float  #: The part of those errors that all copies have in common.

    @classmethod
    def of(cls, exact: Tensor, rounded: Tensor) -> "_Spread":
        errors = rounded - exact
        error_variance = float(errors.var(0).sum())
        bias = float(errors.mean(0).square().sum()) - error_variance / len(errors)
        return cls(float(exact.var(0).sum()), error_variance, max(bias, 0))

    def share_of_noise(self, draws: int) -> float:
        """The rounding error of a mean of `draws`, over the distance between two such means."""
        if not self.variance > 0:
            return math.inf
        return math.sqrt((self.error_variance + draws * self.squared_bias) / (2 * self.variance))


def _spreads(runner: Runner, rounded: Runner, image: Tensor, noise: float) -> dict[int, _Spread]:
    """Compare one picture's noisy gradients in both types, and likewise their squares."""
    clean = Batch(runner, image[None])
    weights = F.one_hot(clean.logits().argmax(1), clean.logits().shape[1]).to(image)
    draws = clean.normal_stack([(0, "rounding", n) for n in range(_NOISY_COPIES)])
    copies = image + noise * (image.max() - image.min()) * draws

    def gradients(own: Runner) -> Tensor:
        def of(rows: range) -> Tensor:
            return Batch(own, copies[rows.start : rows.stop]).gradient(weights.repeat(len(rows), 1))

        return torch.cat(list(runner.in_chunks(len(copies), copies, of))).double()

    exact, narrow = gradients(runner), gradients(rounded)
    return {power: _Spread.of(exact**power, narrow**power) for power in (1, 2)}
