"""Replacing single operations of a graph with cheaper ones that give the same result."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.accelerate.replay.nodes import Node
from gradsight.explain.accelerate.replay.products import Convolution, Pair, Products

aten = torch.ops.aten


@dataclass(frozen=True)
class Transposed:
    """The gradient at a convolution's input of this size."""

    convolution: Convolution
    size: Pair

    def __call__(self, gradient: Tensor) -> Tensor:
        return self.convolution.transposed(gradient, self.size)


def simplified(node: Node, products: Products, images: int) -> Node:
    """A cheaper node for the same result, or else `node`. The pass is of this many `images`."""
    match node.function, node.args:
        case aten.clone.default, (x,):
            return node if node.kwargs.get("memory_format") == torch.contiguous_format else x
        case aten.view.default | aten._unsafe_view.default, (x, shape):
            # A rewritten operation may lay out its result in another way than the recorded one.
            return node.computed_by(torch.reshape, x, shape)
        case aten.div.Scalar, (Node(aten.expand.default, (x, shape)), count):  # A mean's gradient.
            quotient = x.computed_by(aten.div.Scalar, x, count)
            return node.computed_by(aten.expand.default, quotient, shape)
        case _ if node.dtype != torch.float32:
            return node
        case aten.addmm.default, (Tensor(ndim=1) as bias, Node() as x, Tensor() as weight):
            is_plain = not node.kwargs and len(bias) == node.shape[1]
            if is_plain and x.shape[0] > images:
                return node.computed_by(products.linear(weight.T, bias), x)
        case aten.mm.default, (Node() as x, Tensor() as weight) if x.shape[0] > images:
            return node.computed_by(products.linear(weight.T), x)
        case aten.convolution.default, (Node() as x, Tensor(ndim=4) as weight, bias, *rest):
            stride, padding, dilation, is_transposed, _, groups = rest
            if not is_transposed and not isinstance(bias, Node):
                convolution = products.convolution(weight, bias, stride, padding, dilation, groups)
                return _convolved(node, convolution, x)
        case aten.add.Tensor | aten.sub.Tensor, (Node() as x, Tensor() as constant):
            if (x.shape, x.dtype) == (node.shape, node.dtype) and not constant.any():
                return x  # LibraGrad adds such zeros, to read their gradient.
        case aten.linalg_vector_norm.default, (x, 2, axes, keepdim) if x.dtype == node.dtype:
            return node.computed_by(_length, x, axes, keepdim)
        case aten.masked_fill.Scalar, (Node(aten.div.Tensor, (x, Node() as length)), mask, 0):
            if isinstance(mask, Node) and mask.shape == length.shape:  # That norm's gradient.
                return node.computed_by(_masked_quotient, x, length, mask)
        case aten.threshold_backward.default, (Node() as gradient, Node() as x, 0):
            return _masked_before_unpooling(gradient, x) or node
        case operator.getitem, (Node() as call, 0):
            return _input_gradient(node, call, products)
    return node


def _masked_before_unpooling(gradient: Node, x: Node) -> Node | None:
    """The gradient of a ReLU whose result `x` is max-pooled, with the mask on the pooled grid.

    Only a window's winner gets a gradient, and the pooled value has the winner's sign.
    """
    if gradient.function is not aten.max_pool2d_with_indices_backward.default:
        return None
    small, *geometry, winners = gradient.args
    pooling = winners.reads[0]
    if pooling.reads != [x]:
        return None
    pooled = small.computed_by(operator.getitem, pooling, 0)
    masked = small.computed_by(aten.threshold_backward.default, small, pooled, 0)
    return gradient.reading((masked, *geometry, winners))


def _input_gradient(node: Node, call: Node, products: Products) -> Node:
    """The first result of a backward operation, with no need for the forward pass's input."""
    match call.function, call.args:
        case aten.convolution_backward.default, (gradient, x, Tensor(ndim=4) as weight, _, *rest):
            stride, padding, dilation, is_transposed, _, groups, _ = rest
            if not is_transposed:
                convolution = products.convolution(weight, None, stride, padding, dilation, groups)
                if convolution.stride == (1, 1) and convolution.flipped:
                    return _convolved(node, convolution.flipped, gradient)
                return node.computed_by(Transposed(convolution, x.shape[2:]), gradient)
        case aten.native_batch_norm_backward.default, (gradient, _, weight, _, variance, *rest):
            *_, is_training, eps, _ = rest
            if not is_training and not isinstance(weight, Node) and isinstance(variance, Tensor):
                scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
                per_channel = scale.view(-1, *[1] * (len(node.shape) - 2))
                return node.computed_by(aten.mul.Tensor, gradient, per_channel)
    return node


def _convolved(node: Node, convolution: Convolution, x: Node) -> Node:
    """A product with one row an image is left to torch, as in a head or a squeeze-and-excitation.

    That has less overhead, and keeps it in float32: to explain one class against another subtracts
    two rows of the last layer, which needs all their digits.
    """
    sizes = *x.shape[2:], *node.shape[2:], *convolution.weight.shape[2:], convolution.groups
    if set(sizes) == {1} and convolution.padding == (0, 0):
        return node.computed_by(_on_one_pixel, x, convolution.weight.flatten(1), convolution.bias)
    return node.computed_by(convolution, x)


def _length(x: Tensor, axes: Any, keepdim: bool) -> Tensor:
    """The L2 norm. torch's kernel is not vectorised along an outer axis, as in ConvNeXt V2."""
    return x.square().sum(axes, keepdim).sqrt_()


def _masked_quotient(x: Tensor, divisor: Tensor, mask: Tensor) -> Tensor:
    return x / divisor.masked_fill(mask, torch.inf)


def _on_one_pixel(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    return F.linear(x.flatten(1), weight, bias).view(len(x), -1, 1, 1)
