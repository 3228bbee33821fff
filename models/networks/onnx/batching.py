"""Making the layers of a graph for one image take any number of images.

A batch's tensor is its images' tensors, joined along one axis. Each layer is tried on two images
that are joined so. One that then gives anything but its two results, joined, is run on one image
at a time. So no layer can mix images unnoticed.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.models.networks.graph import as_tuple
from gradsight.models.networks.onnx.operators import Operation, Reshape


@dataclass(frozen=True)
class TensorPair:
    """A tensor's value for each of two images, and the axis along which a batch joins them."""

    first: Tensor
    second: Tensor
    axis: int = 0

    def joined(self) -> Tensor:
        return _joined([self.first, self.second], self.axis)


def batched(
    layer: nn.Module, inputs: Sequence[TensorPair], count: int
) -> tuple[nn.Module, list[TensorPair]]:
    """Give a layer that does to each image what `layer` does to one, and its `count` outputs."""
    firsts = as_tuple(layer(*(pair.first for pair in inputs)))[:count]
    seconds = as_tuple(layer(*(pair.second for pair in inputs)))[:count]
    outputs = [TensorPair(a, b, _usual_axis(a)) for a, b in zip(firsts, seconds, strict=True)]
    for whole in _for_a_batch(layer, outputs[0]):
        with suppress(RuntimeError, IndexError, ValueError):
            found = as_tuple(whole(*(pair.joined() for pair in inputs)))
            observed = list(map(_as_found, outputs, found))
            if all(map(_agree, found, (pair.joined() for pair in observed))):
                return whole, observed
    if isinstance(layer, Reshape) and inputs[0].first.ndim and firsts[0].ndim:
        return ReshapeEach(inputs[0], outputs[0]), outputs
    return EachImage(layer, inputs, outputs), outputs


def _for_a_batch(layer: nn.Module, result: TensorPair) -> list[nn.Module]:
    """List the layers that may do its work on a batch. A reshaping has one for each axis.

    The last axis is left out, since the layers after it mix the values along that.
    """
    shape = list(result.first.shape)
    if not isinstance(layer, Reshape) or not shape:
        return [layer]
    axes = dict.fromkeys([result.axis, *range(len(shape) - 1)])
    return [Reshape([*shape[:axis], -1, *shape[axis + 1 :]]) for axis in axes]


class ReshapeEach(nn.Module):
    """Reshapes each image's part of a tensor with no loop, which `Model.save` cannot record."""

    def __init__(self, given: TensorPair, result: TensorPair) -> None:
        super().__init__()
        self._from_axis, self._side = given.axis, given.first.shape[given.axis]
        self._to_axis, self._shape = result.axis, tuple(result.first.shape)

    def forward(self, tensor: Tensor) -> Tensor:
        rows = tensor.unflatten(self._from_axis, (-1, self._side)).movedim(self._from_axis, 0)
        reshaped: Tensor = rows.reshape(-1, *self._shape)
        return reshaped.movedim(0, self._to_axis).flatten(self._to_axis, self._to_axis + 1)


class EachImage(nn.Module):
    """Runs a layer on each image's part of its inputs."""

    def __init__(
        self, layer: nn.Module, inputs: Sequence[TensorPair], outputs: Sequence[TensorPair]
    ) -> None:
        super().__init__()
        self.layer = layer
        self._inputs = [(tuple(pair.first.shape), pair.axis) for pair in inputs]
        self._output_axes = [pair.axis for pair in outputs]

    def forward(self, *tensors: Tensor) -> Any:
        parts = [
            torch.split(tensor, shape[axis], axis) if shape else tensor.unbind()
            for tensor, (shape, axis) in zip(tensors, self._inputs, strict=True)
        ]
        # Calling `forward` keeps hooks from taking one image's result for the batch's.
        results = [as_tuple(self.layer.forward(*each)) for each in zip(*parts, strict=True)]
        joined = tuple(map(_joined, zip(*results, strict=True), self._output_axes))
        return joined[0] if len(joined) == 1 else joined


@dataclass(frozen=True)
class FixedBatch:
    """A way to read a graph that was exported for `size` images as one for a single image.

    Its constants do not say which axis is the batch's, so onnxruntime has to confirm a reading.
    """

    size: int = 1
    leads: bool = (
        True  #: Whether the batch is always in the first axis. In attention, it may not be.
    )

    def for_one_image(self, operation: Operation) -> Operation:
        kind, inputs = operation.node.op_type, list(operation.inputs)
        if self.size == 1 or kind == "Conv":
            return operation
        if kind in ("Reshape", "Expand") and not operation.live[1]:
            sides = inputs[1].tolist()
            if kind == "Expand" or math.prod(sides) != inputs[0].numel():
                inputs[1] = torch.tensor(self._shape_for_one(sides))
        elif kind == "Gather" and not operation.live[1] and inputs[1].ndim > 2:
            inputs[1] = inputs[1][:1]  # A view of the whole batch, as `as_strided` exports one.
        else:
            inputs = [
                value[:1] if not live and self._is_repeated(value) else value
                for value, live in zip(inputs, operation.live, strict=True)
            ]
        return replace(operation, inputs=inputs)

    def _shape_for_one(self, sides: list[int]) -> list[int]:
        candidates = sides[:1] if self.leads else sides[:2]
        axes = [axis for axis, side in enumerate(candidates) if side == self.size]
        if self.leads or -1 not in sides:
            axes += [axis for axis, side in enumerate(candidates) if side % self.size == 0]
        return [
            side // self.size if [axis] == axes[:1] else side for axis, side in enumerate(sides)
        ]

    def _is_repeated(self, value: Tensor | None) -> bool:
        if value is None or value.ndim < 3 or len(value) != self.size:
            return False
        return bool((value == value[:1]).all())


def _usual_axis(tensor: Tensor) -> int:
    return tensor.shape.index(1) if 1 in tensor.shape else 0


def _as_found(pair: TensorPair, found: Tensor) -> TensorPair:
    """Join the pair along the axis that has grown in `found`."""
    sides = enumerate(zip(pair.first.shape, found.shape, strict=False))
    return replace(pair, axis=next((axis for axis, (one, two) in sides if one != two), 0))


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(parts), axis) if parts[0].ndim else torch.stack(list(parts))


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    if torch.equal(found, expected) or not expected.is_floating_point():
        return torch.equal(found, expected)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.allclose(expected, rtol=0, atol=1e-4 * scale, equal_nan=True)
