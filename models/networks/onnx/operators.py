"""One ONNX node as a torch layer.

onnx2pytorch makes most layers. Those here are the ones that it gets wrong, that it ties to float32
or to a batch size, or that the backward rules and the optimiser have to recognise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from onnx2pytorch.convert.operations import convert_operations
from torch import Tensor, nn

from gradsight.models.errors import ModelError
from gradsight.models.networks.graph import Function
from gradsight.models.networks.onnx.resizing import SeparableResize, matrix_of

_QUANTISED = "Export the model before it is quantised."
_IN_TRAINING = "Call network.eval() and export it again."
_CANNOT = {
    "NonMaxSuppression": "Export the detector without it (nms=False): Gradsight suppresses boxes.",
    **dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv"), _QUANTISED),
    **dict.fromkeys(("QLinearMatMul", "ConvInteger", "MatMulInteger"), _QUANTISED),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform"), _IN_TRAINING),
    **dict.fromkeys(("RandomUniformLike", "Bernoulli", "Multinomial"), _IN_TRAINING),
}
#: Operators whose inputs after the first are settings, such as axes, and not data.
_TAKE_SETTINGS = {"Pad", "Split", "Tile", "Unsqueeze"}


@dataclass(frozen=True)
class Operation:
    """A node, with an example of each input. `live` tells which of them depend on the image."""

    node: onnx.NodeProto
    opset: int
    inputs: Sequence[Any]  #: A tensor, or None for an input that is left out.
    live: Sequence[bool]

    def attribute(self, name: str, default: Any = None) -> Any:
        for each in self.node.attribute:
            if each.name == name:
                value = onnx.helper.get_attribute_value(each)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def constant(self, position: int) -> Any:
        if position >= len(self.inputs):
            return None
        if self.live[position]:
            raise NotImplementedError(f"its input {position} depends on the image")
        return self.inputs[position]

    def setting(self, position: int, name: str, default: Any = None) -> Any:
        """Read numbers that older versions of ONNX hold as an attribute, and newer as an input."""
        given = self.constant(position)
        return self.attribute(name, default) if given is None else given.tolist()


def refuse_unsupported(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        if node.domain not in ("", "ai.onnx"):
            raise ModelError(
                f"Its operator {node.op_type} is from {node.domain} and not standard ONNX, so it "
                "cannot be differentiated. Give the model as it was before a runtime optimised it."
            )
        if node.op_type in _CANNOT:
            raise ModelError(
                f"Its operator {node.op_type} cannot be differentiated. {_CANNOT[node.op_type]}"
            )


def layer_for(operation: Operation) -> nn.Module:
    """Make a layer that takes the operation's live inputs, and holds the others."""
    kind = operation.node.op_type
    if kind in _OWN and (layer := _OWN[kind](operation)) is not None:
        return layer
    layer = _from_library(operation)
    if list(layer.parameters()):  # It has taken the constants as its weights.
        return layer
    if kind in _TAKE_SETTINGS or kind.startswith("Reduce"):
        settings = [operation.setting(n, "") for n in range(1, len(operation.inputs))]
        return WithConstants(layer, [operation.inputs[0], *settings], operation.live)
    return _bound(layer, operation)


class WithConstants(nn.Module):
    """Calls a layer with the constants that it holds in their places among the live inputs."""

    def __init__(self, layer: nn.Module, inputs: Sequence[Any], live: Sequence[bool]) -> None:
        super().__init__()
        self.layer, self._live = layer, tuple(live)
        for position, value in enumerate(inputs):
            if isinstance(value, Tensor) and not live[position]:
                self.register_buffer(f"constant{position}", value.clone())
            elif not live[position]:
                setattr(self, f"constant{position}", value)

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        inputs = [
            next(given) if live else getattr(self, f"constant{position}")
            for position, live in enumerate(self._live)
        ]
        return self.layer.forward(*inputs)  # Hooks see this layer, and need not see both.


def _bound(layer: nn.Module, operation: Operation) -> nn.Module:
    return layer if all(operation.live) else WithConstants(layer, operation.inputs, operation.live)


def _from_library(operation: Operation) -> nn.Module:
    node = operation.node
    weights = [
        numpy_helper.from_array(value.numpy(), name)
        for name, value, live in zip(node.input, operation.inputs, operation.live, strict=True)
        if value is not None and not live
    ]
    graph = onnx.helper.make_graph([node], "node", [], [], weights)
    ((_, _, layer),) = convert_operations(graph, operation.opset, enable_pruning=False)
    return layer if isinstance(layer, nn.Module) else Function(layer)


def _matmul(operation: Operation) -> nn.Module:
    weight = operation.inputs[1]
    if operation.live[1] or weight.ndim != 2:
        return _bound(Function(torch.matmul), operation)
    layer = nn.Linear(weight.shape[0], weight.shape[1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.T.contiguous())
    return layer


def _layer_norm(operation: Operation) -> nn.Module:
    shape = operation.inputs[0].shape[operation.attribute("axis", -1) :]
    bias = operation.constant(2)
    layer = nn.LayerNorm(shape, operation.attribute("epsilon", 1e-5), bias=bias is not None)
    layer.weight.data.copy_(operation.constant(1))
    if bias is not None:
        layer.bias.data.copy_(bias)
    return layer


def _batch_norm(operation: Operation) -> nn.Module:
    if operation.attribute("training_mode") or len(operation.node.output) > 1:
        raise ModelError(f"Its batch norm was exported in training mode. {_IN_TRAINING}")
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(operation.inputs[0].ndim, nn.BatchNorm1d)
    layer = kind(operation.inputs[0].shape[1], operation.attribute("epsilon", 1e-5))
    for position, name in enumerate(("weight", "bias", "running_mean", "running_var"), 1):
        getattr(layer, name).data.copy_(operation.constant(position))
    return layer.eval()


def _dropout(operation: Operation) -> nn.Module:
    if operation.setting(2, "") and operation.setting(1, "ratio", 0.5):
        raise ModelError(f"Its dropout was exported in training mode. {_IN_TRAINING}")
    return nn.Identity()


def _clip(operation: Operation) -> nn.Module | None:
    if any(operation.live[1:]):
        return None
    low, high = operation.setting(1, "min"), operation.setting(2, "max")
    if (low, high) == (None, None):
        return nn.Identity()
    return nn.ReLU6() if (low, high) == (0, 6) else Function(torch.clamp, min=low, max=high)


def _cast(operation: Operation) -> nn.Module | None:
    """Floats keep the network's own precision, whichever the file names."""
    name = onnx.TensorProto.DataType.Name(operation.attribute("to"))
    to_float = "FLOAT" in name or name == "DOUBLE"
    return nn.Identity() if to_float and operation.inputs[0].is_floating_point() else None


def _reshape(operation: Operation) -> nn.Module:
    sides = enumerate(operation.setting(1, "shape"))
    return Reshape([side or operation.inputs[0].shape[axis] for axis, side in sides])


def _flatten(operation: Operation) -> nn.Module:
    return Reshape([operation.inputs[0].shape[: operation.attribute("axis", 1)].numel(), -1])


def _squeeze(operation: Operation) -> nn.Module:
    """As a reshaping it takes a whole batch, even where it drops the axis of a batch of one."""
    shape = operation.inputs[0].shape
    dropped = [axis % len(shape) for axis in operation.setting(1, "axes", range(len(shape)))]
    return Reshape([side for axis, side in enumerate(shape) if side != 1 or axis not in dropped])


class Reshape(nn.Module):
    def __init__(self, shape: list[int]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.shape)


def _concat(operation: Operation) -> nn.Module:
    if all(operation.live):
        return Function(lambda *parts, dim: torch.cat(parts, dim), dim=operation.attribute("axis"))
    like = list(operation.live).index(True)
    return _bound(Function(_joined, axis=operation.attribute("axis"), like=like), operation)


def _joined(*parts: Tensor, axis: int, like: int) -> Tensor:
    """Concatenate, with a constant such as a class token repeated for each image."""
    shape = list(parts[like].shape)
    shape[axis] = -1
    return torch.cat([part.expand(shape) for part in parts], axis)


def _expand(operation: Operation) -> nn.Module:
    def expanded(tensor: Tensor, shape: list[int]) -> Tensor:
        return tensor.expand(torch.broadcast_shapes(tensor.shape, shape))

    return Function(expanded, shape=operation.setting(1, "shape"))


def _gather(operation: Operation) -> nn.Module:
    def gathered(tensor: Tensor, indices: Tensor, axis: int) -> Tensor:
        index: list[slice | Tensor] = [slice(None)] * axis
        return tensor[(*index, indices)]

    axis = operation.attribute("axis", 0) % operation.inputs[0].ndim
    if not operation.live[1] and operation.inputs[1].ndim == 0:
        return Function(torch.select, dim=axis, index=int(operation.inputs[1]))
    return _bound(Function(gathered, axis=axis), operation)


def _slice(operation: Operation) -> nn.Module:
    starts, ends = operation.setting(1, "starts"), operation.setting(2, "ends")
    axes = operation.setting(3, "axes", range(len(starts)))
    steps = operation.setting(4, "steps", [1] * len(starts))
    index, reversed_axes = [slice(None)] * operation.inputs[0].ndim, []
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        taken = range(operation.inputs[0].shape[axis])[slice(*bounds)]
        if taken.step < 0:  # torch slices only forward.
            taken = taken[::-1]
            reversed_axes.append(axis)
        index[axis] = slice(taken.start, taken.stop, taken.step)
    return Function(_sliced, index=tuple(index), reversed_axes=reversed_axes)


def _sliced(tensor: Tensor, index: tuple[slice, ...], reversed_axes: list[int]) -> Tensor:
    return tensor[index].flip(reversed_axes) if reversed_axes else tensor[index]


def _reduce(function: Callable[..., Tensor], operation: Operation) -> nn.Module | None:
    """The library makes a tensor of the axes at each call, which `Model.save` cannot record."""
    axes, keeps = operation.setting(1, "axes"), bool(operation.attribute("keepdims", 1))
    is_plain = axes and operation.inputs[0].is_floating_point()
    return Function(function, dim=tuple(axes), keepdim=keeps) if is_plain else None


def _softmax(kind: Callable[[int], nn.Module], operation: Operation) -> nn.Module | None:
    """For old opsets the library flattens the tensor, which hides a segmenter's logits."""
    is_last = operation.attribute("axis") in (-1, operation.inputs[0].ndim - 1)
    return kind(-1) if is_last else None


def _top_k(operation: Operation) -> nn.Module:
    count = int(np.asarray(operation.setting(1, "k")).item())
    axis, largest = operation.attribute("axis", -1), bool(operation.attribute("largest", 1))
    return Function(torch.topk, k=count, dim=axis, largest=largest)


def _resize(operation: Operation) -> nn.Module | None:
    """Use torch's own resizing where it does the same, and otherwise a matrix for each axis."""
    if operation.opset < 11:
        return None
    shape, sizes = operation.inputs[0].shape, operation.setting(3, "")
    targets = sizes or operation.setting(2, "")
    axes = [axis % len(shape) for axis in operation.attribute("axes", range(len(shape)))]
    changed = {
        axis: to
        for axis, to in zip(axes, targets, strict=True)
        if axis != 0 and to != (shape[axis] if sizes else 1)
    }
    if len(axes) == len(shape) and 1 not in changed:
        target = {"size" if sizes else "scale_factor": targets[2:]}
        if layer := _interpolation(operation, target):
            return layer
    node, opset = operation.node, operation.opset
    return SeparableResize({n: matrix_of(node, opset, shape[n], to) for n, to in changed.items()})


def _interpolation(operation: Operation, target: dict[str, Any]) -> nn.Module | None:
    """Use the mode of torch's `interpolate` that puts the samples where the node does, if any."""
    placing = operation.attribute("coordinate_transformation_mode", "half_pixel")
    mode = operation.attribute("mode", "nearest")
    if mode == "nearest":
        is_torchs = (placing, operation.attribute("nearest_mode")) == ("asymmetric", "floor")
        return Function(F.interpolate, **target, mode=mode) if is_torchs else None
    if placing not in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        return None
    if mode == "cubic" and operation.attribute("cubic_coeff_a", -0.75) != -0.75:
        return None
    return Function(
        F.interpolate,
        **target,
        mode={3: "", 4: "bi", 5: "tri"}[operation.inputs[0].ndim] + mode,
        align_corners=placing == "align_corners",
        antialias=bool(operation.attribute("antialias")),
    )


# A function that returns None leaves the node to the library.
_OWN: dict[str, Callable[[Operation], nn.Module | None]] = {
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "Dropout": _dropout,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": partial(_softmax, nn.LogSoftmax),
    "MatMul": _matmul,
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceMin": partial(_reduce, torch.amin),
    "ReduceSum": partial(_reduce, torch.sum),
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Softmax": partial(_softmax, nn.Softmax),
    "Squeeze": _squeeze,
    "TopK": _top_k,
}
