"""DeepLIFT's rescale rule (Shrikumar et al. 2017, arXiv:1704.02685), extended past activations.

Each operation passes the gradient back through a linear map that turns its operands' change since
the baseline into exactly its result's change. So `(x - baseline) · gradient` sums to the score's.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.rules import composites, coverage, operations, secants
from gradsight.explain.rules.calls import Call, is_live, with_gradient_of
from gradsight.explain.rules.table import Rule, Rules, table_of

#: A rule that is also given the operands that the same call had on the baseline.
_FromBaseline = Callable[[Call, list[Tensor]], Any]
_NUDGE = 1e-9


def _compared(rule: _FromBaseline, when: Callable[[Call], bool] = lambda call: True) -> Rule:
    """`when` says which calls are not linear, so that only their operands are kept."""

    def compare(rules: "RescaleRules", call: Call) -> Any:
        if not when(call) or (baselines := rules.baselines_for(call)) is None:
            return None
        return rule(call, baselines)

    return compare


def _rescaled(call: Call, baselines: list[Tensor]) -> Tensor:
    return secants.elementwise(call, baselines[0])[0]


def _softmax(call: Call, baselines: list[Tensor]) -> Tensor | None:
    return secants.softmax(call, baselines[0])


def _product(call: Call, baselines: list[Tensor]) -> Tensor:
    """A quadratic's change is exactly its derivative halfway to the baseline, times the step."""
    halfway = (x + (x0 - x.detach()) / 2 for x, x0 in zip(call.operands, baselines, strict=True))
    result = with_gradient_of(call.on(*halfway), call.value())
    return result if len(baselines) == 2 else coverage.mark_unruled(result, call.name)


def _spread(call: Call, baselines: list[Tensor]) -> Tensor:
    """A variance is a quadratic. For the root of one, `Δy = Δ(y²) / (y + y₀)`."""
    value = call.value()
    halfway = ((call.input.detach() + baselines[0]) / 2).requires_grad_()
    quadratic = call.on(halfway)
    if call.name != "var":
        total = (value + call.on(*baselines)).clamp(min=torch.finfo(value.dtype).tiny)
        quadratic = quadratic.square() / total
    return call.with_backward(value, lambda gradient: pull_back([quadratic], [halfway], [gradient]))


def _quotient(call: Call, baselines: list[Tensor]) -> Tensor:
    """`a / b` as the product of a and `1 / b`."""
    if len(baselines) == 1:
        return _rescaled(call, baselines)
    (a, b), (a0, b0) = (x.detach() for x in call.operands), baselines
    slopes = (1 / b + 1 / b0) / 2, -(a + a0) / (2 * b * b0)
    return call.with_backward(call.value(), lambda gradient: [gradient * s for s in slopes])


def _extremum(call: Call, baselines: list[Tensor]) -> Any:
    """A rise of a maximum goes to the image's winner, and a fall to the baseline's.

    The winner has changed at least as much as the maximum has, so each share is between 0 and 1.
    """
    points = [x.detach().clone().requires_grad_() for x in call.operands]
    steps = [x.detach() - x0 for x, x0 in zip(points, baselines, strict=True)]
    # A flat baseline is full of ties. A tiny move toward the image lets its winner win those.
    wide = torch.float32 if points[0].is_mps else torch.float64
    nudged = [
        (x0.to(wide) + _NUDGE * step.to(wide)).requires_grad_()
        for x0, step in zip(baselines, steps, strict=True)
    ]
    whole = call.on(*points)
    now, then = _values(whole), _values(call.on(*nudged))
    change = now.detach() - _values(call.on(*baselines))
    of_image = change <= 0 if call.name in operations.MINIMA else change >= 0

    def backward(gradient: Tensor) -> list[Tensor]:
        rises = pull_back([now], points, [gradient * change * of_image])
        falls = pull_back([then], nudged, [(gradient * change * ~of_image).to(then)])
        plain = pull_back([now], points, [gradient])
        return [
            torch.where(step == 0, unmoved, (rise + fall.to(rise)) / step)
            for step, rise, fall, unmoved in zip(steps, rises, falls, plain, strict=True)
        ]

    result = call.with_backward(now.detach().clone(), backward)
    return result if isinstance(whole, Tensor) else type(whole)((result, *whole[1:]))


def _values(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Some maxima come with their winners' indices."""
    return result if isinstance(result, Tensor) else result[0]


def _batch_norm(rules: "RescaleRules", call: Call) -> Tensor | None:
    if call.argument(5, "training") or len(call.operands) > 1:
        return coverage.mark_unruled(call.run(), "batch_norm without fixed statistics")
    return None


def _one_operand(call: Call) -> bool:
    return len(call.operands) == 1


def _is_euclidean(call: Call) -> bool:
    return call.argument(1, "p", call.kwargs.get("ord")) in (None, 2, "fro")


_ELEMENTWISE = (
    operations.HOMOGENEOUS | operations.SATURATING | operations.ACTIVATIONS | operations.SINGULAR
)


_TABLE = composites.COMPOSITES | composites.norms(spread=lambda centred: centred)
_TABLE |= table_of(
    (_ELEMENTWISE | operations.SIGNS, _compared(_rescaled, _one_operand)),
    (operations.MAXIMA | operations.MINIMA, _compared(_extremum)),
    (operations.SOFTMAXES, _compared(_softmax)),
    (
        operations.PRODUCTS | operations.WEIGHTED,
        _compared(_product, lambda call: len(call.operands) > 1),
    ),
    (operations.QUOTIENTS, _compared(_quotient, lambda c: is_live(c.argument(1, "other")))),
    (["var", "std"], _compared(_spread)),
    (operations.LENGTHS, _compared(_spread, _is_euclidean)),
    (["batch_norm"], _batch_norm),
)


class RescaleRules(Rules):
    """These rules record two passes: first the baseline's, and then the image's.

    Calls are paired by their order, so an activation may be a function, or one layer used twice.
    """

    table = _TABLE

    def __init__(self) -> None:
        super().__init__()
        self.unruled: list[str] = []
        self._on_baseline = True
        self._kept: deque[tuple[str, list[Tensor]]] = deque()

    def baselines_for(self, call: Call) -> list[Tensor] | None:
        """The call's operands on the baseline. In the baseline's own pass, keep them instead."""
        if self._on_baseline:
            self._kept.append((call.name, [x.detach().clone() for x in call.operands]))
            return None
        name, baselines = self._kept.popleft() if self._kept else ("", [])
        if (name, [x.shape for x in baselines]) != (call.name, [x.shape for x in call.operands]):
            raise _diverged()
        return baselines

    def finish(self, logits: Tensor) -> None:
        if not self._on_baseline:
            if self._kept:
                raise _diverged()
            self.unruled = coverage.unruled(logits, coverage.LINEAR)
        self._on_baseline = False


def _diverged() -> NotApplicableError:
    return NotApplicableError(
        "the network runs other operations on the baseline than on the image, so the two cannot "
        "be compared step by step; use integrated_gradients"
    )
