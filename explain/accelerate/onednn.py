"""Running 3D convolutions by oneDNN, also on one small volume.

torch leaves oneDNN out for a batch of one whose first four axes hold at most 20,480 numbers. That
rule is meant for small images, but for a volume it ignores the width. So a scan of 64 voxels a
side is unfolded into a matrix 27 times its size, which takes over twice as long.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_ONES = (1, 1, 1)


def use_onednn(network: nn.Module) -> None:
    """Change, in place, the convolutions whose gradient is a plain convolution too."""
    for layer in network.modules():
        if type(layer) is nn.Conv3d and _is_plain(layer):
            vars(layer)["forward"] = _Convolution3d(layer)


def _is_plain(layer: nn.Conv3d) -> bool:
    if isinstance(layer.padding, str) or layer.padding_mode != "zeros":
        return False
    fits = all(pad < side for pad, side in zip(layer.padding, layer.kernel_size, strict=True))
    return fits and layer.stride == layer.dilation == _ONES and layer.groups == 1


class _Convolution3d:
    def __init__(self, layer: nn.Conv3d) -> None:
        self._weight, self._bias = layer.weight, layer.bias
        self._padding = [int(pad) for pad in layer.padding]
        turned = layer.weight.flip(2, 3, 4).transpose(0, 1)
        self._turned = turned.contiguous(memory_format=torch.channels_last_3d)
        sides = zip(layer.kernel_size, self._padding, strict=True)
        self._turned_padding = [side - 1 - pad for side, pad in sides]

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = _Differentiable.apply(x, self)
        return result

    def forward(self, x: Tensor) -> Tensor:
        return _convolved(x, self._weight, self._bias, self._padding)

    def backward(self, gradient: Tensor) -> Tensor:
        return _convolved(gradient, self._turned, None, self._turned_padding)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, convolution: _Convolution3d) -> Tensor:
        ctx.convolution = convolution
        return convolution.forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.convolution.backward(gradient), None


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, padding: list[int]) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last_3d)
    return torch.mkldnn_convolution(x, weight, bias, padding, _ONES, _ONES, 1)
