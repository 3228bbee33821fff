"""Choosing a type for each operation of a graph: 16 bits for products, and few casts around them.

Rounding in the forward pass flips ReLUs and pooling winners, which moves the gradient a long way.
The backward pass is linear once those are fixed, so rounding there moves it very little.
"""

from operator import getitem
from typing import Any

import torch
from torch import Tensor

from gradsight.explain.accelerate.replay.nodes import Node, mapped
from gradsight.explain.accelerate.replay.products import Product
from gradsight.explain.accelerate.replay.simplifying import Transposed
from gradsight.explain.rules.operations import names

aten = torch.ops.aten

# Like views and elementwise operations, these stay in 16 bits if all their inputs are.
_FOLLOWERS = names(
    "reshape cat roll constant_pad_nd slice_backward select_backward max_pool2d_with_indices "
    "avg_pool2d avg_pool2d_backward hardswish hardswish_backward hardtanh_backward"
)

# These lose little if the input that they keep is rounded. A hard activation's slope would jump.
_FOLLOW_THE_GRADIENT = (aten.max_pool2d_with_indices_backward.default, aten.gelu_backward.default)


class Narrowing:
    """Rewrites nodes to compute in `dtype`: those of the backward pass, and if `forward`, all."""

    def __init__(self, dtype: torch.dtype, *, forward: bool) -> None:
        self._dtype, self._forward = dtype, forward
        self._casts: dict[Node, Node] = {}

    def __call__(self, node: Node) -> Node:
        if node.function is getitem:
            node.is_narrow = node.reads[0].is_narrow and node.dtype == torch.float32
            return node
        is_narrow = (self._forward or node.is_backward) and self._gains(node)
        new = node.reading(mapped(self._narrow if is_narrow else self.wide, node.args))
        new.is_narrow = is_narrow
        return new

    def wide(self, value: Any) -> Any:
        """`value` in the type in which it was recorded."""
        return self._cast(value) if isinstance(value, Node) and value.is_narrow else value

    def _narrow(self, value: Any) -> Any:
        if not isinstance(value, Node | Tensor) or value.dtype != torch.float32:
            return value
        if isinstance(value, Tensor):
            return value.to(self._dtype)
        return value if value.is_narrow else self._cast(value)

    def _cast(self, node: Node) -> Node:
        """`node` in the other of the two types."""
        if node not in self._casts:
            if node.function is aten.expand.default:  # Cast it while it is small.
                cast = node.reading((self._cast(node.reads[0]), *node.args[1:]))
            else:
                dtype = torch.float32 if node.is_narrow else self._dtype
                cast = node.computed_by(Tensor.type, node, dtype)
            cast.is_narrow = not node.is_narrow
            self._casts[node] = cast
        return self._casts[node]

    def _gains(self, node: Node) -> bool:
        """Whether the operation is faster in 16 bits, with its casts, and loses little by it."""
        function: Any = node.function
        floats = [each for each in node.reads if each.dtype and each.dtype.is_floating_point]
        if not floats or any(each.dtype != torch.float32 for each in floats):
            return False
        if node.dtype not in (torch.float32, None):
            return False
        match function, node.args:
            case (Product() as product) | Transposed(product), (Node() as x,):
                return x.is_narrow or product.repays_casts
            case aten.bmm.default, _:
                return True
            case aten.threshold_backward.default, (_, _, 0):  # Rounding changes no sign.
                return True
            case _, (Node() as gradient, *_) if function in _FOLLOW_THE_GRADIENT:
                return gradient.is_narrow
            case aten.mul.Tensor, _ if node.is_backward:
                return all(each.is_narrow for each in floats if each.is_backward)
        follows = (
            getattr(function, "is_view", False)
            or torch.Tag.pointwise in getattr(function, "tags", ())
            or function.__name__.partition(".")[0] in _FOLLOWERS
        )
        return follows and all(each.is_narrow for each in floats)
