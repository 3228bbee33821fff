"""Getting logits from a network that ends in a softmax or a sigmoid."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from gradsight.explain.interceptor import Interceptor
from gradsight.explain.screen.outputs import OutputKind, output_kind
from gradsight.models.errors import ModelError
from gradsight.models.parts import Activation, Returns
from gradsight.models.remarks import Remark

_FUNCTIONS: dict[str, Activation] = {
    "softmax": "softmax",
    "log_softmax": "softmax",
    "special_softmax": "softmax",
    "sigmoid": "sigmoid",
    "log_sigmoid": "sigmoid",
    "special_expit": "sigmoid",
}


@dataclass(frozen=True)
class _Call:
    name: str
    logits: Tensor
    result: Tensor

    def laid_out(self, output: Tensor, axes: tuple[int, ...] | None) -> "_Call":
        """Give both tensors the output's shape, after putting their `axes` in that order."""
        pair = (each.permute(axes) if axes else each for each in (self.logits, self.result))
        return _Call(self.name, *(each.reshape(output.shape) for each in pair))


class ActivationCalls(Interceptor):
    """Records each softmax and sigmoid that could be a network's last."""

    def __init__(self, *, pixels: bool = False) -> None:
        """`pixels` is for a segmenter, whose last activation has a value for each pixel."""
        super().__init__()
        self._pixels = pixels
        self.calls: list[_Call] = []

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in _FUNCTIONS and args and (self._pixels or _is_per_image(result)):
            self.calls.append(_Call(name, args[0], result))
        return result


@dataclass(frozen=True)
class InverseActivation:
    """How to get logits from an output: by taking a recorded call's input, or else by inverting."""

    activation: Activation | None = None
    call: int | None = None  #: Counted from the last, as -1.
    #: The order in which the output has that call's axes, as when its classes come last.
    axes: tuple[int, ...] | None = None
    inverse: OutputKind | None = None

    def logits(self, output: Tensor, recorded: ActivationCalls) -> Tensor:
        if self.call is not None:
            return recorded.calls[self.call].laid_out(output, self.axes).logits
        limits = torch.finfo(output.dtype)
        if self.inverse == "softmax":
            return output.clamp(min=limits.tiny).log()
        if self.inverse == "sigmoid":
            return output.clamp(limits.tiny, 1 - limits.eps / 2).logit()
        if self.inverse == "log_sigmoid":
            return output - (-output.clamp(max=-limits.tiny).expm1()).log()
        return output


def find_inverse(
    output: Tensor, recorded: ActivationCalls, returns: Returns | None, stated: Activation | None
) -> tuple[InverseActivation, list[Remark]]:
    """For a trial's (N, K) or (N, K, h, w) output. `returns` and `stated` are the user's."""
    if returns == "logits":
        return InverseActivation(), []
    if (last := _last_step(output, recorded)) is not None:
        position, axes = last
        call = recorded.calls[position].laid_out(output, axes)
        _check_axis(call)
        found = f"The network ends in a {call.name}. The logits before it are explained."
        notes = [Remark.note(found)]
        if output_kind(_rows(call.logits)) != "logits":
            notes.append(Remark.warning(f"The network's {call.name} follows another activation."))
        return InverseActivation(_FUNCTIONS[call.name], position, axes), notes
    rows = _rows(output)
    kind = output_kind(rows) if returns is None else _as_declared(rows, returns, stated)
    if kind == "logits":
        return InverseActivation(), []
    if kind == "squashed":
        doubt = (
            "The network's output is bounded, or has passed through an activation, but is read as "
            "logits, so the probabilities shown may be wrong. Say what it is with a manifest line: "
            'returns = "logits", "probabilities" or "log_probabilities".'
        )
        return InverseActivation(), [Remark.warning(doubt)]
    found = "log_probabilities" if kind.startswith("log") else "probabilities"
    note = (
        f"The network returns {found}, from which logits are worked out. Its maps fade, or are "
        "empty, where it is very sure."
    )
    advice = f'{note} Return the logits, or accept this with returns = "{found}".'
    inverse = InverseActivation("softmax" if kind.endswith("softmax") else "sigmoid", inverse=kind)
    return inverse, [Remark.note(note) if returns else Remark.warning(advice)]


def _is_per_image(values: Tensor) -> bool:
    return values.numel() == values.shape[:2].numel()


def _rows(values: Tensor) -> Tensor:
    """A row for each image, or for each pixel."""
    return values if values.ndim == 2 else values.movedim(1, -1).flatten(0, -2)


def _last_step(
    output: Tensor, recorded: ActivationCalls
) -> tuple[int, tuple[int, ...] | None] | None:
    """Find the call whose result `output` is, as it stands, in percent, or as its exponential.

    Give its position, and the order of its axes in `output` if that is not their own.
    """
    chain = []
    step = output.grad_fn
    while step is not None:
        chain.append(step)
        parents = [parent for parent, _ in step.next_functions if parent is not None]
        step = parents[0] if len(parents) == 1 else None
    for position in range(-1, -len(recorded.calls) - 1, -1):
        call = recorded.calls[position]
        # Equal values alone could be an average of two saturated calls.
        if call.result.numel() != output.numel() or (chain and call.result.grad_fn not in chain):
            continue
        for axes in (None, *_reorderings(call.result, output)):
            result = call.laid_out(output, axes).result
            forms = (result, 100 * result, result.exp())
            if any(torch.equal(form.to(output), output) for form in forms):
                return position, axes
    return None


def _reorderings(result: Tensor, output: Tensor) -> list[tuple[int, ...]]:
    """List the orders of the result's axes that give it the output's shape."""
    orders = [(0, *others) for others in permutations(range(1, result.ndim))]
    return [axes for axes in orders if result.permute(axes).shape == output.shape]


def _check_axis(call: _Call) -> None:
    if _FUNCTIONS[call.name] == "sigmoid":
        return
    logits, result = call.logits.double(), call.result.double()
    expected = logits.log_softmax(1) if call.name == "log_softmax" else logits.softmax(1)
    if result.shape[1] == 1 or not torch.allclose(result, expected, rtol=0.02, atol=1e-4):
        raise ModelError(
            f"The network ends in a {call.name} that is not taken over two or more classes, so its "
            "output says nothing about one image. Give it dim=1, or use a sigmoid for one logit."
        )


def _as_declared(output: Tensor, returns: Returns, stated: Activation | None) -> OutputKind:
    logarithmic = returns == "log_probabilities"
    values = output.detach().exp() if logarithmic else output.detach()
    is_softmax = output_kind(values) == "softmax"
    if not is_softmax and (values.min() < 0 or values.max() > 1):
        raise ModelError(
            f"The network is said to return {returns}, but gave values from "
            f"{float(output.detach().min()):.3g} to {float(output.detach().max()):.3g}. "
            "Leave returns out."
        )
    if stated == "softmax" or (is_softmax and stated is None):
        return "log_softmax" if logarithmic else "softmax"
    return "log_sigmoid" if logarithmic else "sigmoid"
