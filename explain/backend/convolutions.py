"""A convolution with fixed weights, and its transpose, each prepared once for its device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]

_FEW_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Convolution:
    """`shape` is a typical input's, for which oneDNN lays the weight out. Any other works too."""

    weight: Tensor
    bias: Tensor | None
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    shape: tuple[int, ...]

    def __call__(self, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        """`relu(convolution(x) + residual)`, in one sweep over memory on a CPU."""
        x = x.contiguous(memory_format=torch.channels_last)
        y: Tensor
        if self._packed is None:
            y = F.conv2d(x, self.weight, self.bias, self.stride, self.padding, *self._rest)
            y = y if residual is None else y.add_(residual)
            return y.relu_() if relu else y
        fused = torch.ops.mkldnn._convolution_pointwise
        common = (self._packed, self.bias, self.padding, self.stride, *self._rest)
        if residual is None:
            y = fused(x, *common, "relu" if relu else "none", [], "")
        else:
            y = fused.binary(x, residual, *common, "add", None, "relu" if relu else None, [], None)
        return y

    def transposed(self, dtype: torch.dtype) -> Callable[[Tensor, Pair], Tensor]:
        """From the output's gradient and the input's size to the input's gradient, in `dtype`."""
        narrow = replace(self, weight=_channels_last(self.weight.to(dtype)), bias=None)
        if self.weight.is_cpu and self.groups == 1 and self.dilation == (1, 1):
            if self.stride == (1, 1) and min(self._padding_of_transpose) >= 0:
                return narrow._flipped()
            if self.weight.shape[1] <= _FEW_CHANNELS and self.stride[0] == self.stride[1]:
                return narrow._by_phases()
        return narrow._transpose

    @property
    def _rest(self) -> tuple[Pair, int]:
        return self.dilation, self.groups

    @property
    def _padding_of_transpose(self) -> Pair:
        height, width = self.weight.shape[2:]
        return height - 1 - self.padding[0], width - 1 - self.padding[1]

    @cached_property
    def _packed(self) -> Tensor | None:
        if not (self.weight.is_cpu and torch.backends.mkldnn.is_available()):
            return None
        packed: Tensor = torch.ops.mkldnn._reorder_convolution_weight(
            self.weight, self.padding, self.stride, *self._rest, self.shape
        )
        return packed

    def _transpose(self, gradient: Tensor, size: Pair) -> Tensor:
        reach = [d * (k - 1) + 1 for d, k in zip(self.dilation, self.weight.shape[2:], strict=True)]
        unread = [(size[i] + 2 * self.padding[i] - reach[i]) % self.stride[i] for i in (0, 1)]
        return F.conv_transpose2d(
            gradient,
            self.weight,
            None,
            self.stride,
            self.padding,
            unread,
            self.groups,
            self.dilation,
        )

    def _flipped(self) -> Callable[[Tensor, Pair], Tensor]:
        """At stride 1 the transpose is itself a convolution, so its weight can be packed."""
        flipped = self._on_output(self.weight.transpose(0, 1), self._padding_of_transpose)
        return lambda gradient, size: flipped(gradient)

    def _by_phases(self) -> Callable[[Tensor, Pair], Tensor]:
        """One output channel for each position within a stride, interleaved afterwards.

        The usual transpose of a network's first layer makes 3 channels, which leaves most of each
        vector register idle. At stride 2 this makes 12, and takes a third of the time.
        """
        step, (top, left) = self.stride[0], self.padding
        height, width = self.weight.shape[2:]
        whole = F.pad(self.weight, (0, -width % step, 0, -height % step))
        phases = F.pixel_unshuffle(whole, step).transpose(0, 1)
        convolve = self._on_output(phases, (phases.shape[2] - 1, phases.shape[3] - 1))

        def transpose(gradient: Tensor, size: Pair) -> Tensor:
            padded = F.pixel_shuffle(convolve(gradient), step)
            bottom, right = top + size[0] - padded.shape[2], left + size[1] - padded.shape[3]
            return F.pad(padded, (-left, right, -top, bottom))

        return transpose

    def _on_output(self, weight: Tensor, padding: Pair) -> "Convolution":
        size = [-(-side // step) for side, step in zip(self.shape[2:], self.stride, strict=True)]
        shape = (self.shape[0], weight.shape[1], *size)
        return Convolution(
            _channels_last(weight.flip(2, 3)), None, (1, 1), padding, (1, 1), 1, shape
        )


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)
