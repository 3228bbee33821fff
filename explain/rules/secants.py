"""Backward passes that account exactly for an output's change since a baseline input.

Each gives a linear map J with `f(x) - f(x₀) = J (x - x₀)`. DeepLIFT takes x₀ from its baseline
image. LibraGrad takes x₀ = 0, where the slope of `x · gate(x)` is the gate.
"""

import torch
from torch import Tensor

from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.rules.calls import Call

# A change of under this many roundings of the output leaves too few digits to divide by.
_ROUNDINGS = 256


def elementwise(call: Call, baseline: Tensor) -> tuple[Tensor, Tensor]:
    """The call's result with the slope `Δy / Δx`, and its result at the baseline.

    Where Δx vanishes, the slope is the derivative. `baseline` need only broadcast to the input.
    """
    (x,), value = call.operands, call.value()
    baseline = baseline.detach()
    start = call.on(baseline)
    point = baseline.expand_as(start).clone().requires_grad_()
    (tangent,) = pull_back([call.on(point)], [point], [torch.ones_like(start)])
    step = x.detach() - baseline
    tangent = tangent.nan_to_num(0, 0, 0)
    # Where the function is steep, as a norm's `rsqrt` is near zero, a tiny step is a large change.
    scale = (start.abs() / tangent.abs().clamp(min=1)).clamp(max=1)
    # In half precision, so many roundings would exceed the output itself.
    rounding = min(torch.finfo(x.dtype).eps, torch.finfo(torch.float32).eps)
    vanishes = step.abs() <= _ROUNDINGS * rounding * scale
    slope = torch.where(vanishes, tangent, (value - start).div_(step))
    return call.with_backward(value, lambda gradient: [gradient * slope]), start


def softmax(call: Call, baseline: Tensor) -> Tensor | None:
    """A softmax or its logarithm. None if the call leaves its axis for torch to guess.

    With L the logarithmic mean of the two sets of probabilities, `Δp = L · Δlog p`. Since Δp sums
    to 0, `Δlog p = Δx - Σ L·Δx / Σ L`. That is the usual Jacobian, with L in the place of p.
    """
    if (axis := call.argument(1, "dim")) is None:
        return None
    x, of_logarithm = call.input.detach(), call.name == "log_softmax"

    def backward(gradient: Tensor) -> list[Tensor]:
        now, then = x.log_softmax(axis), baseline.expand_as(x).log_softmax(axis)
        distance = (now - then).abs().clamp(min=torch.finfo(x.dtype).eps)
        means = (torch.maximum(now, then).exp() * -torch.expm1(-distance) / distance).nan_to_num(0)
        gradient = gradient if of_logarithm else gradient * means
        return [gradient - means * gradient.sum(axis, True) / means.sum(axis, True)]

    return call.with_backward(call.value(), backward)
