"""Convolutions and linear layers with fixed weights, prepared once for a CPU.

Each computes in the type of its input. Where torch has oneDNN, its weight is packed for that.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from xxhash import xxh3_128

from gradsight.explain.accelerate.replay.winograd import Winograd, suits_weight

Pair = tuple[int, int]

_FEW_CHANNELS = 4
# With fewer multiplications than this for each element that it reads or writes, as in a depthwise
# convolution, a product saves less time in 16 bits than its casts take.
_LEAST_MULTIPLICATIONS = 32
_HAS_ONEDNN: bool = torch.backends.mkldnn.is_available()
# With AVX2, oneDNN's linear layer is no faster than MKL's, but its 1 x 1 convolution is by a tenth.
_PREFERS_CONVOLUTIONS = _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX2"
# With more input channels than this, that convolution is a quarter as fast as MKL at many sizes,
# for which oneDNN makes only 8 output channels at a time.
_MOST_POINTWISE_CHANNELS = 2048


@dataclass(frozen=True, eq=False)
class Product(ABC):
    weight: Tensor
    bias: Tensor | None = None
    _by_input: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    _by_layout: dict[Hashable, Tensor] = field(default_factory=dict, init=False, repr=False)

    def __call__(self, x: Tensor, addend: Tensor | None = None, relu: bool = False) -> Tensor:
        """The product with `x`, plus any `addend` of the same shape, and then perhaps a ReLU."""
        if (key := self._kind_of(x)) not in self._by_input:
            self._by_input[key] = self._prepared_for(x)
        weight, bias = self._by_input[key]
        if weight.is_mkldnn:
            return self._by_onednn(x, weight, bias, addend, relu)
        y = self._by_torch(x, weight, bias)
        y = y if addend is None else y.add_(addend)
        return y.relu_() if relu else y

    @abstractmethod
    def transposed(self, gradient: Tensor, size: Pair) -> Tensor:
        """The input's gradient, given the output's. A convolution needs its input's `size`."""

    @property
    def repays_casts(self) -> bool:
        """Whether it is faster in 16 bits even if its input and its output are in float32."""
        channels = len(self.weight) + self.weight.shape[1] * getattr(self, "groups", 1)
        return self.weight.numel() >= _LEAST_MULTIPLICATIONS * channels

    def _kind_of(self, x: Tensor) -> Hashable:
        """What the best layout of the weight depends on."""
        return x.shape, x.dtype

    def _suits_onednn(self, dtype: torch.dtype) -> bool:
        return _HAS_ONEDNN

    def _prepared_for(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weight and bias for this input. Inputs that need the same layout share one copy."""
        weight, layout = self.weight.to(x.dtype), b""
        if self._suits_onednn(x.dtype):
            weight = self._packed(weight, x.shape)
            layout = torch.ops.mkldnn._get_mkldnn_serialized_md(weight).numpy().tobytes()
        bias = None if self.bias is None else self.bias.to(x.dtype).contiguous()
        return self._by_layout.setdefault((x.dtype, layout), weight), bias

    @abstractmethod
    def _packed(self, weight: Tensor, shape: torch.Size) -> Tensor: ...

    @abstractmethod
    def _by_onednn(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool
    ) -> Tensor: ...

    @abstractmethod
    def _by_torch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...


class Linear(Product):
    """`F.linear`. On AMD's processors, oneDNN takes under half the time of torch's usual MKL."""

    def __call__(self, x: Tensor, addend: Tensor | None = None, relu: bool = False) -> Tensor:
        if not (_PREFERS_CONVOLUTIONS and x.ndim == 2 and x.dtype == torch.float32):
            return super().__call__(x, addend, relu)
        addend = None if addend is None else _as_pixels(addend)
        return self._convolution(_as_pixels(x), addend, relu).movedim(1, 3).view(len(x), -1)

    @cached_property
    def _convolution(self) -> "Convolution":
        return Convolution(self.weight[:, :, None, None], self.bias)

    @cached_property
    def flipped(self) -> "Linear":
        return Linear(self.weight.T)

    def transposed(self, gradient: Tensor, size: Pair) -> Tensor:
        return self.flipped(gradient)

    def _kind_of(self, x: Tensor) -> Hashable:
        return x.dtype

    def _packed(self, weight: Tensor, shape: torch.Size) -> Tensor:
        rows = shape[:-1].numel()
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
        return packed

    def _by_onednn(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool
    ) -> Tensor:
        linear, x = torch.ops.mkldnn._linear_pointwise, x.contiguous()
        if addend is None:
            y: Tensor = linear.default(x, weight, bias, "relu" if relu else "none", [], "")
            return y
        total: Tensor = linear.binary(x, addend.contiguous(), weight, bias, "add")
        return total.relu_() if relu else total

    def _by_torch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)


@dataclass(frozen=True, eq=False)
class Convolution(Product):
    """`F.conv2d`, with a channels-last result."""

    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def transposed(self, gradient: Tensor, size: Pair) -> Tensor:
        """It is a forward convolution where possible, since only those can be packed."""
        channels, (down, across) = self.weight.shape[1], self.stride
        if self.stride == (1, 1) and self.flipped:
            return self.flipped(gradient)
        if self._reach == (0, 0) and self.flipped:  # The skipped pixels get a gradient of zero.
            return self._spread(self.flipped(gradient), size)
        # oneDNN's strided depthwise transpose has no fast kernel in 16 bits. It takes 10 to 50
        # times as long as this.
        if self.groups > 1 and channels == 1 and gradient.dtype != torch.float32 and self.flipped:
            return self.flipped(self._spread(gradient, self._size_at_stride_1(size)))
        is_stem = channels <= _FEW_CHANNELS and self.groups == 1 and self.dilation == (1, 1)
        if is_stem and down == across:
            return self._transposed_by_phases(gradient, size)
        return self._transposed_by_torch(gradient, size)

    @cached_property
    def flipped(self) -> "Convolution | None":
        """The transpose at stride 1. None if the padding is wider than the kernel's reach."""
        padding = self._reach[0] - self.padding[0], self._reach[1] - self.padding[1]
        if min(padding) < 0:
            return None
        weight = self.weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
        weight = weight.flip(2, 3) if any(self._reach) else weight
        return replace(self, weight=weight, bias=None, stride=(1, 1), padding=padding)

    @cached_property
    def winograd(self) -> Winograd | None:
        """The same convolution with fewer multiplications, if it has such a form."""
        is_dense = self.stride == self.padding == self.dilation == (1, 1) and self.groups == 1
        return Winograd(self.weight, self.bias) if is_dense and suits_weight(self.weight) else None

    @property
    def _reach(self) -> Pair:
        height, width = self.weight.shape[2:]
        return self.dilation[0] * (height - 1), self.dilation[1] * (width - 1)

    @property
    def _is_pointwise(self) -> bool:
        """Whether it is a linear layer on each pixel."""
        return self._reach == self.padding == (0, 0) and self.stride == (1, 1) and self.groups == 1

    def _suits_onednn(self, dtype: torch.dtype) -> bool:
        is_wide = self._is_pointwise and self.weight.shape[1] > _MOST_POINTWISE_CHANNELS
        return _HAS_ONEDNN and not (_PREFERS_CONVOLUTIONS and is_wide and dtype == torch.float32)

    def _packed(self, weight: Tensor, shape: torch.Size) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_convolution_weight(
            _channels_last(weight), self.padding, self.stride, self.dilation, self.groups, shape
        )
        return packed

    def _by_onednn(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None, relu: bool
    ) -> Tensor:
        convolve, x = torch.ops.mkldnn._convolution_pointwise, _channels_last(x)
        layer = weight, bias, self.padding, self.stride, self.dilation, self.groups
        if addend is None:
            y: Tensor = convolve.default(x, *layer, "relu" if relu else "none", [], "")
        else:
            after = "relu" if relu else None
            y = convolve.binary(x, _channels_last(addend), *layer, "add", None, after, [], None)
        return y

    def _by_torch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x = _channels_last(x)
        if self._is_pointwise:  # `F.conv2d` would go to oneDNN.
            return F.linear(x.movedim(1, 3), weight.flatten(1), bias).movedim(3, 1)
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def _size_at_stride_1(self, size: Pair) -> Pair:
        height, width = (size[i] + 2 * self.padding[i] - self._reach[i] for i in (0, 1))
        return height, width

    def _spread(self, x: Tensor, size: Pair) -> Tensor:
        """`x` with its pixels a stride apart, and zeros between them."""
        whole = x.new_zeros(len(x), *size, x.shape[1]).movedim(3, 1)
        whole[:, :, :: self.stride[0], :: self.stride[1]] = x
        return whole

    def _transposed_by_torch(self, gradient: Tensor, size: Pair) -> Tensor:
        if gradient.dtype not in self._by_layout:
            self._by_layout[gradient.dtype] = _channels_last(self.weight.to(gradient.dtype))
        weight, unstrided = self._by_layout[gradient.dtype], self._size_at_stride_1(size)
        unread = [(unstrided[i] - 1) % self.stride[i] for i in (0, 1)]
        geometry = self.stride, self.padding, unread, self.groups, self.dilation
        return F.conv_transpose2d(_channels_last(gradient), weight, None, *geometry)

    def _transposed_by_phases(self, gradient: Tensor, size: Pair) -> Tensor:
        """Transpose with a channel for each position within a stride, and then interleave them.

        The usual transpose of a network's first layer makes 3 channels, which leaves most of each
        vector register idle. At stride 2 this makes 12, and takes a third of the time.
        """
        step, (top, left) = self.stride[0], self.padding
        phases = self._to_phases(gradient).unflatten(1, (-1, step, step))
        count, channels, _, _, rows, columns = phases.shape
        # This is `pixel_shuffle`, which takes three times as long on so few channels.
        padded = phases.permute(0, 1, 4, 2, 5, 3).reshape(count, channels, rows * step, -1)
        bottom, right = top + size[0] - rows * step, left + size[1] - columns * step
        return F.pad(padded, (-left, right, -top, bottom))

    @cached_property
    def _to_phases(self) -> "Convolution":
        step, (height, width) = self.stride[0], self.weight.shape[2:]
        padded = F.pad(self.weight, (0, -width % step, 0, -height % step))
        flipped = Convolution(F.pixel_unshuffle(padded, step)).flipped
        assert flipped is not None
        return flipped


class Products:
    """A network's products, so that all its passes share one packed copy of each weight."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._digests = WeakKeyDictionary[UntypedStorage, bytes]()

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        key = self._key(weight), self._key(bias)
        linear: Linear = self._known.setdefault(key, Linear(weight, bias))
        return linear

    def convolution(
        self,
        weight: Tensor,
        bias: Tensor | None,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: int,
    ) -> Convolution:
        geometry = _pair(stride), _pair(padding), _pair(dilation), groups
        key = self._key(weight), self._key(bias), geometry
        convolution: Convolution = self._known.setdefault(key, Convolution(weight, bias, *geometry))
        return convolution

    def _key(self, tensor: Tensor | None) -> Hashable:
        """A key by content, since a standardised weight is a new tensor in each recording."""
        if tensor is None:
            return None
        if (storage := tensor.untyped_storage()) not in self._digests:
            content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            self._digests[storage] = xxh3_128(content.numpy().data).digest()
        return self._digests[storage], tensor.storage_offset(), tensor.shape, tensor.stride()


@dataclass(frozen=True)
class Arithmetic:
    """The type of a network's products in each pass, and their packed weights.

    `forward` is float32, or else the same as `backward`.
    """

    forward: torch.dtype = torch.float32
    backward: torch.dtype = torch.float32
    products: Products = field(default_factory=Products)
    #: Whether convolutions may take Winograd's form, in each pass.
    winograd_forward: bool = False
    winograd_backward: bool = False


def _pair(value: Any) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _as_pixels(rows: Tensor) -> Tensor:
    """(M, C) rows as one channels-last image of M pixels."""
    return rows.reshape(1, len(rows), 1, -1).movedim(3, 1)
