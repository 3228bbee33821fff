"""Fitting an update of the last layer to features that were computed once."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.state import allow_interrupt, exact_arithmetic, recording
from gradsight.explain.training.last_layer import LastLayer
from gradsight.explain.training.objective import Objective, change_effects
from gradsight.explain.training.trainee import as_classes

# The weights of the penalty on a change's effect, and of the one on the update's size.
_STRENGTHS, _RESTRAINTS = (0.1, 0.5, 3.0), (2.0, 0.2, 0.02, 0.002)
# No image shows what a larger update would do to the classes that are kept.
_RESTRAINTS_WITH_KEPT = (2.0, 0.3, 0.05)
_MOST_LENGTHENING = 1.75
_MOST_ITERATIONS = 40
_SAMPLE_IMAGES = 192
# An effect that all images share is a pull toward some class, and can be measured well. So it
# weighs this much more than those on single images, which are mostly noise.
_SHARED = 10.0
_CURVATURE = 0.1  # A cross-entropy's usual second derivative by a logit.
_BIAS_SCALE = 30.0  # So large a feature leaves the bias all but unrestrained.
_HOLD = 1.0  # The weight of the penalty on moving the logits of classes that are kept.
_PLAIN = 1  # The view that stands for a plain image: a control, which lacks even a real cue.


@dataclass(frozen=True)
class FeatureBlock:
    """Some images at the last layer of the original network."""

    features: Tensor  #: (N, V, D).
    outputs: Tensor  #: (N, V, K).
    targets: Tensor  #: (N, K), with one column a class.

    def logits(self, update: Tensor) -> Tensor:
        """Give the (N, V, K) logits that the network has after this update."""
        return as_classes(self.outputs + self.features @ update.T)

    def to(self, device: torch.device) -> "FeatureBlock":
        return FeatureBlock(
            self.features.to(device), self.outputs.to(device), self.targets.to(device)
        )


@dataclass(frozen=True)
class Fit:
    update: Tensor
    strength: float
    restraint: float


class Fitter:
    """Minimises the objective and the update's size. The problem is convex.

    `blocks` reads the training images anew at each call, in a random order that stays the same.
    Only one block is held at a time, so memory does not grow with their number.
    """

    def __init__(
        self, layer: LastLayer, objective: Objective, blocks: Callable[[], Iterable[FeatureBlock]]
    ) -> None:
        self._objective, self._blocks, self._device = objective, blocks, layer.trainee.device
        sample, rows = _first_features(blocks()), layer.rows()
        variances = sample[:, _PLAIN].var(0)
        #: What brings the features to a spread of about 1, so that a restraint suits any network.
        self._scales = (variances + (float(variances.mean()) or 1.0) / 4).rsqrt()
        if layer.bias is not None:
            self._scales[-1] = _BIAS_SCALE / float(sample[..., -1].abs().mean())
        self._sample, self._shape = sample * self._scales, rows.shape
        self._kept = ~objective.taught[: len(rows)]
        self._restraints = _RESTRAINTS_WITH_KEPT if self._kept.any() else _RESTRAINTS
        self.count = len(_STRENGTHS) * len(self._restraints)  #: Of its `fits`.
        if layer.bias is not None:
            rows[:, -1] = 0
        self._stand_ins = _stand_ins(rows * self._scales, self._kept, self._sample[:, _PLAIN])

    def fits(self, held_out: Callable[[], Iterable[FeatureBlock]]) -> Iterator[Fit]:
        """Fit with each strength and restraint. A lighter restraint starts from the last fit."""
        for strength in _STRENGTHS:
            directions, curvatures = self._hessian(strength)
            update = torch.zeros(self._shape, device=self._device)
            for restraint in self._restraints:
                loss = partial(self._loss, strength=strength, restraint=restraint)
                update = _minimised(loss, update, directions, curvatures, 2 * restraint)
                unscaled = update.cpu() * self._scales
                if self._kept.all():
                    unscaled *= self._length(unscaled, held_out)
                yield Fit(unscaled, strength, restraint)

    def _length(self, update: Tensor, held_out: Callable[[], Iterable[FeatureBlock]]) -> float:
        """Find the multiple of an update that cancels the shared effect on held-out images too.

        An update that teaches no class only cancels. It falls short on new images, since it is
        restrained, and since part of what it cancels in a few images is noise.
        """

        def shared_effect(blocks: Iterable[FeatureBlock], update: Tensor) -> Tensor:
            sums = [change_effects(block.logits(update)).sum((0, 1)) for block in blocks]
            effect = torch.stack(sums).sum(0)
            return effect if self._objective.independent else effect - effect.mean()

        direction = shared_effect(self._blocks(), 0 * update)
        before, after = (float(shared_effect(held_out(), n * update) @ direction) for n in (0, 1))
        if not 0 < after < before:
            return 1.0
        return min(before / (before - after), _MOST_LENGTHENING)

    def _hessian(self, strength: float) -> tuple[Tensor, Tensor]:
        """Estimate the eigenvectors and eigenvalues of the loss's Hessian by one row."""
        parts = [
            (self._sample[:, _PLAIN], _CURVATURE + 2 * _HOLD * bool(self._kept.any())),
            (change_effects(self._sample).flatten(0, 1), 2 * strength),
            (change_effects(self._sample).mean(0), 2 * strength * _SHARED),
        ]
        rows = torch.cat([part * (weight / len(part)) ** 0.5 for part, weight in parts])
        _, values, directions = torch.linalg.svd(rows, full_matrices=False)
        return directions.to(self._device), values.square().to(self._device)

    def _loss(self, update: Tensor, strength: float, restraint: float) -> tuple[float, Tensor]:
        """Give the loss over all images and its gradient, for an update of scaled features."""
        scales = self._scales.to(self._device)
        total, gradient, count = 0.0, torch.zeros_like(update), 0
        for stored in self._blocks():
            allow_interrupt()
            block = stored.to(self._device)
            with exact_arithmetic(), recording():
                unscaled = (update * scales).requires_grad_()
                loss = self._block_loss(block, unscaled, strength)
                (part,) = pull_back([loss], [unscaled], [torch.ones_like(loss)])
            total, count = total + float(loss.detach()), count + len(block.features)
            gradient += part * scales
        stand_ins = self._stand_ins.to(self._device)
        moved = update @ stand_ins.T
        penalty = restraint * update.square().sum() + _HOLD * moved.square().sum()
        slope = 2 * (restraint * update + _HOLD * moved @ stand_ins)
        return total / count + float(penalty), gradient / count + slope

    def _block_loss(self, block: FeatureBlock, update: Tensor, strength: float) -> Tensor:
        logits = block.logits(update)
        shared = _SHARED * strength * self._objective.penalties(logits.mean(0, keepdim=True))
        losses = self._objective.losses(logits, block.targets, strength) + shared
        if self._kept.any():
            moved = block.features[:, _PLAIN] @ update.T * self._kept.to(self._device)
            losses = losses + _HOLD * moved.square().sum(1)
        return losses.sum()


def _minimised(
    loss: Callable[[Tensor], tuple[float, Tensor]],
    start: Tensor,
    directions: Tensor,
    curvatures: Tensor,
    ridge: float,
) -> Tensor:
    """Run L-BFGS in coordinates in which the curvature is about 1, so that it needs few steps."""
    gains = (1 + curvatures / ridge).rsqrt() - 1

    def stretched(rows: Tensor) -> Tensor:
        return (rows + (rows @ directions.T * gains) @ directions) / math.sqrt(ridge)

    def evaluate() -> float:
        value, gradient = loss(start + stretched(step))
        step.grad = stretched(gradient)
        return value

    step = torch.zeros_like(start)
    optimiser = torch.optim.LBFGS(
        [step],
        max_iter=_MOST_ITERATIONS,
        tolerance_change=1e-4,
        history_size=10,
        line_search_fn="strong_wolfe",
    )
    optimiser.step(evaluate)
    return start + stretched(step)


def _first_features(blocks: Iterable[FeatureBlock]) -> Tensor:
    found: list[Tensor] = []
    for block in blocks:
        found.append(block.features)
        if sum(map(len, found)) >= _SAMPLE_IMAGES:
            break
    return torch.cat(found)


def _stand_ins(rows: Tensor, kept: Tensor, features: Tensor) -> Tensor:
    """Make up features for the images of the kept classes, on which no output may move.

    A trained layer's row points toward its class's features. They come as a matrix whose square is
    their mean square, with no more rows than columns.
    """
    mean = features.mean(0)
    radius = (features - mean).norm(dim=1).mean()
    centre = rows.mean(0) if kept.all() else rows[~kept].mean(0)
    made = mean + radius * F.normalize((rows - centre)[kept], dim=1)
    triangle: Tensor = torch.linalg.qr(made / max(len(made), 1) ** 0.5, mode="r").R
    return triangle
