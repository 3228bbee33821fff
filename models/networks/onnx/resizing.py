"""Resizing in any of ONNX's ways of placing and rounding, of which torch has only a few.

Each is linear, and treats each axis alone. So its matrix for an axis is what it makes of the
identity matrix, which onnxruntime is asked for.
"""

from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn


class SeparableResize(nn.Module):
    """Multiplies a tensor by a matrix along each of some axes."""

    def __init__(self, matrices: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._axes = tuple(matrices)
        for axis, matrix in matrices.items():
            self.register_buffer(f"matrix{axis}", matrix)

    def forward(self, tensor: Tensor) -> Tensor:
        for axis in self._axes:
            tensor = (tensor.movedim(axis, -1) @ self.get_buffer(f"matrix{axis}")).movedim(-1, axis)
        return tensor


def matrix_of(node: onnx.NodeProto, opset: int, side: int, target: int | float) -> Tensor:
    """Give the node's matrix for an axis of length `side`. `target` is its new one, or a scale."""
    is_size = isinstance(target, int)
    targets = np.array([side, target], np.int64) if is_size else np.array([1, target], np.float32)
    identity, empty = np.eye(side, dtype=np.float32), np.zeros(0, np.float32)
    constants = {"identity": identity, "none": empty, "to": targets}
    unset = "none" if opset < 13 else ""  # Older versions have no optional inputs.
    inputs = ["identity", unset, unset, "to"] if is_size else ["identity", unset, "to"]
    probe = helper.make_node("Resize", inputs, ["matrix"])
    probe.attribute.extend(each for each in node.attribute if each.name != "axes")
    weights = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    graph = helper.make_graph([probe], "probe", [], [onnx.ValueInfoProto(name="matrix")], weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {})[0])
