"""The perturbation that changes a map most, sought by projected gradient ascent."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.axes import spatial_axes, with_axes_of
from gradsight.explain.benchmarks.base import ExplainedBatch
from gradsight.explain.benchmarks.curvature import CurvedBatch
from gradsight.explain.methods.base import Activation
from gradsight.explain.methods.relu_rules import ThroughRule
from gradsight.explain.state import allow_interrupt, exact_arithmetic, recording

# The length of all steps together, in radii. That is twice across the allowed box.
_TOTAL_DISTANCE = 4
_MOMENTUM = 0.5
# A step aims to move the outputs by at most this share of the threshold, which leaves room for the
# error of the linear approximation.
_THRESHOLD_SHARE = 0.5
# Stay this far inside the threshold, because the accelerated network may round differently from the
# plain one that is differentiated here.
_MARGIN = 0.98


def why_unsearchable(explained: ExplainedBatch) -> str | None:
    """Why this method's map has no derivative to climb, if it has none."""
    probe = explained.explainer.probe(explained.batch)
    if probe is None:
        cause = "its map does not come from a single gradient"
    elif probe == ThroughRule(guided=False):
        cause = "its map does not depend on which ReLUs are active"
    else:
        return None
    return unsearchable(cause)


def unsearchable(cause: str) -> str:
    advice = "use search=random, or a method that can be, such as gradient or gradcam"
    return f"this method cannot be searched, since {cause}; {advice}"


@dataclass(frozen=True)
class Ascent:
    """Climbs `‖s(x + δ) - s(x)‖` with `‖δ‖∞ ≤ radius` and the outputs within `threshold`."""

    activation_fn: Activation
    radius: float
    threshold: float | None
    steps: int

    def worst(self, explained: ExplainedBatch, rows: list[int], start: Tensor) -> Tensor:
        """For these rows, the best admissible δ met on the way from `start`, or else zero."""
        bound = math.inf if self.threshold is None else self.threshold
        delta, velocity = start, torch.zeros_like(start)
        best, best_change = torch.zeros_like(start), start.new_zeros(len(rows))
        longest = self.radius * min(1, _TOTAL_DISTANCE / self.steps)
        stride = torch.full_like(best_change, longest)
        for step in range(self.steps + 1):
            allow_interrupt()
            point = _Point(explained, rows, delta, self.activation_fn)
            admissible = point.moved <= _MARGIN * bound
            better = admissible & (point.change > best_change)
            best[better], best_change[better] = delta[better], point.change[better].detach()
            if step < self.steps:
                velocity = _MOMENTUM * velocity + _unit_mean_magnitude(point.slope(point.change))
                # Shorten the step after breaking the threshold, so that the linear approximation
                # holds.
                stride = torch.where(admissible, (1.5 * stride).clamp(max=longest), stride / 2)
                delta = self._stepped(delta, with_axes_of(stride, delta) * velocity.sign(), point)
            del point  # Free this step's autograd graph before the next one is built.
        return best

    def _stepped(self, delta: Tensor, step: Tensor, point: "_Point") -> Tensor:
        """One step, projected in turn on the box and on the linearised bound of the outputs."""
        proposed = (delta + step).clamp(-self.radius, self.radius)
        if self.threshold is None:
            return proposed
        moved, normal = with_axes_of(point.moved.detach(), delta), point.slope(point.moved)
        for _ in range(4):
            expected = moved + _dot(normal, proposed - delta)
            excess = expected - expected.clamp(0, _THRESHOLD_SHARE * self.threshold)
            correction = (excess / _dot(normal, normal)).nan_to_num(0, 0, 0) * normal
            proposed = (proposed - correction).clamp(-self.radius, self.radius)
        return proposed


class _Point:
    """At one δ: how far each map has changed and each output has moved, with their slopes."""

    def __init__(
        self, explained: ExplainedBatch, rows: list[int], delta: Tensor, activate: Activation
    ) -> None:
        with recording():
            weights, clean = explained.weights[rows].clone(), explained.maps[rows].flatten(1)
            self._images = (explained.batch.inputs[rows] + delta).requires_grad_()
            batch = CurvedBatch(explained.batch.runner, self._images)
            outputs = activate(batch.logits(explained.explainer.probe(batch)))
            self.moved: Tensor = (outputs - activate(explained.batch.logits()[rows])).norm(dim=1)
            maps = explained.explainer.maps(batch, weights, explained.sign).flatten(1)
            self.change: Tensor = ((maps - clean) / clean.abs().amax(1, True)).norm(dim=1)

    def slope(self, values: Tensor) -> Tensor:
        with exact_arithmetic(), recording():
            (slope,) = pull_back([values], [self._images], [torch.ones_like(values)])
        return slope.nan_to_num(0, 0, 0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, *spatial_axes(a)), keepdim=True)


def _unit_mean_magnitude(values: Tensor) -> Tensor:
    magnitude = values.abs().mean((1, *spatial_axes(values)), keepdim=True)
    return (values / magnitude).nan_to_num(0, 0, 0)
