"""The operations of a fused block: each runs forward in float32, and backward in a type of choice.

Rounding in the forward pass flips ReLUs and pooling winners, which moves the gradient a long way.
The backward pass is linear once those are fixed, so rounding there moves it very little. No step
keeps an activation, since only the weights' gradients would need one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.backend.convolutions import Convolution, Pair


class Step(Protocol):
    def forward(self, inputs: list[Tensor], keep: bool) -> tuple[Tensor, Tensor | None]:
        """The output, and if `keep`, what `backward` needs. No input is written to."""

    def backward(self, gradient: Tensor, kept: Any, shape: torch.Size) -> tuple[Tensor, ...]:
        """A gradient for each input. `shape` is the first input's."""


@dataclass(frozen=True)
class Convolve:
    """A convolution, plus a second input if there is one, and then perhaps a ReLU."""

    convolution: Convolution
    dtype: torch.dtype
    relu: bool = False

    def forward(self, inputs: list[Tensor], keep: bool) -> tuple[Tensor, Tensor | None]:
        output = self.convolution(inputs[0], inputs[1] if inputs[1:] else None, self.relu)
        return output, _mask(output, self.dtype) if keep and self.relu else None

    def backward(self, gradient: Tensor, kept: Any, shape: torch.Size) -> tuple[Tensor, ...]:
        gradient = _masked(gradient, kept) if self.relu else gradient
        return self._transposed(gradient, (shape[2], shape[3])), gradient

    @cached_property
    def _transposed(self) -> Any:
        return self.convolution.transposed(self.dtype)


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None
    narrow_weight: Tensor

    def forward(self, inputs: list[Tensor], keep: bool) -> tuple[Tensor, Tensor | None]:
        return F.linear(inputs[0], self.weight, self.bias), None

    def backward(self, gradient: Tensor, kept: Any, shape: torch.Size) -> tuple[Tensor, ...]:
        return (gradient @ self.narrow_weight,)


@dataclass(frozen=True)
class Relu:
    dtype: torch.dtype

    def forward(self, inputs: list[Tensor], keep: bool) -> tuple[Tensor, Tensor | None]:
        output = inputs[0].relu()
        return output, _mask(output, self.dtype) if keep else None

    def backward(self, gradient: Tensor, kept: Any, shape: torch.Size) -> tuple[Tensor, ...]:
        return (_masked(gradient, kept),)


class Add:
    """Of two tensors in one shape."""

    def forward(self, inputs: list[Tensor], keep: bool) -> tuple[Tensor, Tensor | None]:
        return inputs[0] + inputs[1], None

    def backward(self, gradient: Tensor, kept: Any, shape: torch.Size) -> tuple[Tensor, ...]:
        return gradient, gradient


@dataclass(frozen=True)
class MaxPool:
    window: tuple[Pair, Pair, Pair, Pair, bool]  # Size, stride, padding, dilation and ceil_mode.

    def forward(self, inputs: list[Tensor], keep: bool) -> tuple[Tensor, Tensor | None]:
        output, winners = torch.ops.aten.max_pool2d_with_indices(inputs[0], *self.window)
        return output, winners if keep else None

    def backward(self, gradient: Tensor, kept: Any, shape: torch.Size) -> tuple[Tensor, ...]:
        layout = torch.channels_last
        like = torch.empty(
            shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout
        )
        return (
            torch.ops.aten.max_pool2d_with_indices_backward(gradient, like, *self.window, kept),
        )


def _mask(output: Tensor, dtype: torch.dtype) -> Tensor:
    """Where a ReLU was active. A CPU's kernels for booleans are slower than those for floats."""
    return output.to(dtype) if output.is_cpu and dtype != torch.float16 else output > 0


def _masked(gradient: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return gradient * mask
    masked: Tensor = torch.ops.aten.threshold_backward(gradient, mask, 0)
    return masked
