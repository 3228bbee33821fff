"""The gradient of a classifier's chosen outputs with respect to its input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradsight.explain.autodiff.integers import is_integer
from gradsight.explain.autodiff.tape import Tape, as_tensor
from gradsight.explain.eval_mode import is_private, mark_private
from gradsight.explain.state import evaluating


def compute_gradients(
    model: Callable[..., Any],
    inputs: Tensor | Sequence[Tensor],
    targets: Any = None,
    weights: Any = None,
) -> Tensor:
    """The signed gradient of the raw outputs for the first input, in that input's shape.

    The cotangent is `weights` if given, and otherwise one-hot `targets` over the last output axis.
    The model runs in eval mode and true float32, and is left as it was.

    >>> compute_gradients(network, images, targets=3).shape == images.shape
    True
    """
    if targets is None and weights is None:
        raise ValueError("give targets or weights, to say which output to differentiate")
    several = inputs if isinstance(inputs, Sequence) else [inputs]
    tape = ClassifierTape(model, *several, watched=True)
    logits = tape.logits
    if weights is None:
        weights = one_hot(targets, logits.shape[-1])
    weights = torch.as_tensor(weights).to(logits)
    if weights.shape not in {logits.shape, logits.shape[-1:], (1, *logits.shape[1:])}:
        raise ValueError(
            f"the targets or weights give shape {tuple(weights.shape)}, but the output has "
            f"{tuple(logits.shape)}; give one for each input, or one for all"
        )
    return tape.gradient(weights.expand_as(logits), last=True)


class ClassifierTape:
    """Records a classifier's forward pass once, then gives the input gradient for any cotangent."""

    def __init__(self, model: Callable[..., Any], *inputs: Tensor, watched: bool = False) -> None:
        if not as_tensor(inputs[0]).is_floating_point():
            raise TypeError(f"inputs must be floating point, not {inputs[0].dtype}")
        with evaluating(model) as was_training:
            # A saliency map needs the true derivative, which is zero through a cast to an integer.
            self._tape = Tape(
                _Logits(model), inputs, variables=1, through_integers=False, watched=watched
            )
        # Checkpointed layers run again on the way back, and must then be in eval mode again.
        self._to_switch = model if was_training else None
        self.logits: Tensor = self._tape.output

    def gradient(self, cotangent: Tensor, *, last: bool = False) -> Tensor:
        with evaluating(self._to_switch):
            gradient: Tensor = self._tape.pull(cotangent, last=last)[0][0]
        return gradient

    def gradient_at(self, activation: Tensor, cotangent: Tensor) -> Tensor:
        """The gradient at an activation that a hook captured. The backward pass stops there."""
        return self.gradients_at([activation], cotangent)[0]

    def gradients_at(self, activations: Sequence[Tensor], cotangent: Tensor) -> tuple[Tensor, ...]:
        with evaluating(self._to_switch):
            return self._tape.pull(cotangent, activations, arguments=False)[1]

    def gradients(self, tensors: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
        """The gradient at the input and then at each of `tensors`, from one backward pass."""
        with evaluating(self._to_switch):
            (at_input,), at_tensors = self._tape.pull(cotangent, tensors)
        return [at_input, *at_tensors]


class _Logits(nn.Module):
    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        if isinstance(model, nn.Module) and is_private(model):
            mark_private(self)

    def forward(self, *inputs: Tensor) -> Tensor:
        return logits_of(self.model(*inputs))


def logits_of(output: Any) -> Tensor:
    """Find the logits in a classifier's output: a tensor, its `logits`, or a tuple's first item."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and "logits" in output:
        return logits_of(output["logits"])
    if hasattr(output, "logits"):
        return logits_of(output.logits)
    if isinstance(output, tuple | list) and output:
        return logits_of(output[0])
    raise TypeError(
        f"the network returned a {type(output).__name__}; it must return logits, as "
        "Model(network, input=...).network does"
    )


def class_indices(targets: Any) -> Tensor:
    indices = torch.as_tensor(targets)
    if not is_integer(indices) and indices.numel():
        raise TypeError(f"targets must be whole class indices, not {indices.dtype}")
    return indices.long()


def one_hot(targets: Any, classes: int) -> Tensor:
    indices = class_indices(targets)
    outside = indices[(indices < 0) | (indices >= classes)]
    if outside.numel():
        raise ValueError(f"target {int(outside[0])} is not a class; use 0 to {classes - 1}")
    return F.one_hot(indices, classes)
