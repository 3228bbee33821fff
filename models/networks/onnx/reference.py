"""What a model's own runtime gives on noise, which the converted network has to give too."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gradsight.models.errors import ModelError, as_model_error
from gradsight.models.inputs.further import VIEW, numbers_in
from gradsight.models.networks.graph import GraphNetwork
from gradsight.models.networks.onnx.reading import DeclaredInput

_IMAGES = 3
# As shares of an output's largest value.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 2e-4, 3e-2
_ADVICE = "Export it again, or save the torch network with Model.save."


@dataclass(frozen=True)
class ReferenceRun:
    runtime: str
    images: Tensor
    #: A row for each image, of each output in order and then of each TopK node's indices.
    results: Mapping[str, Tensor]
    tolerance: float = _TOLERANCE
    further: Mapping[str, Tensor] = field(default_factory=dict)  #: With a row for each image.

    def checked(self, network: GraphNetwork) -> GraphNetwork:
        """Return the network if it gives the same outputs, for one image and for a batch."""
        for count in (1, len(self.images)):
            with as_model_error(f"It cannot be run on {count} images", _ADVICE):
                for name, values in self._outputs_of(network, count).items():
                    self._compare(name, values.reshape(count, -1).float())
        return network

    def _compare(self, name: str, values: Tensor) -> None:
        expected = self.results[name][: len(values)].reshape(values.shape).float()
        scale = float(expected.nan_to_num(0, 0, 0).abs().max())
        if not values.allclose(expected, rtol=0, atol=self.tolerance * scale, equal_nan=True):
            error = float((values - expected).abs().max())
            raise ModelError(
                f"In torch, its output {name!r} differs from {self.runtime}'s by {error:.3g}, "
                f"where the values reach {scale:.3g}, so its maps would be wrong. {_ADVICE}"
            )

    @torch.no_grad()
    def _outputs_of(self, network: GraphNetwork, count: int) -> dict[str, Tensor]:
        """Run the network with the reference's rankings, since rounding reorders close scores."""
        with ExitStack() as hooks:
            for layer in network.modules():
                if (ranking := getattr(layer, "ranking", None)) in self.results:
                    ranks = partial(_with_ranks, self.results[str(ranking)][:count])
                    hooks.enter_context(layer.register_forward_hook(ranks))
            further = {name: values[:count] for name, values in self.further.items()}
            outputs = network(self.images[:count], **further)
        return outputs if isinstance(outputs, dict) else {network.output_names[0]: outputs}


def examples_of(declared: DeclaredInput, default: Any, image: tuple[int, ...]) -> NDArray[Any]:
    """Give a further input different values for the reference's images, near its default."""
    values = np.zeros(image) if default == VIEW else numbers_in(default)
    shape = [side or -1 for side in declared.shape]
    with as_model_error(
        f"The default of {declared.name} does not fit its shape {shape}", "Correct it in [inputs]."
    ):
        assert values is not None, "it is no number"
        values = values if values.ndim == len(shape) else values.reshape(shape)
    rows = np.stack([values] * _IMAGES)
    if declared.dtype.kind == "f":
        rows += np.random.default_rng(1).uniform(size=rows.shape)
    else:
        rows[1] = 0  # No other number is known to be a valid index.
    return rows.astype(declared.dtype)


def run_onnxruntime(
    model: onnx.ModelProto,
    declared: DeclaredInput,
    shape: tuple[int, ...],
    further: Mapping[str, NDArray[Any]],
) -> ReferenceRun:
    """Run images of this shape singly, or in batches of the size that the graph demands."""
    generator, size = np.random.default_rng(0), (_IMAGES, *shape)
    noise = (
        generator.normal(size=size)
        if declared.dtype.kind == "f"
        else generator.integers(0, 128, size)
    )
    noise = noise.astype(declared.dtype)
    batch = declared.batch or 1
    fed = {declared.name: noise, **further}
    batches = [
        {name: values.take(range(n, n + batch), 0, mode="wrap") for name, values in fed.items()}
        for n in range(0, _IMAGES, batch)
    ]
    with as_model_error("onnxruntime cannot run it", _ADVICE):
        session = _session(model)
        runs = [session.run(None, inputs) for inputs in batches]
        results = {
            output.name: torch.from_numpy(np.stack(values)).reshape(len(runs) * batch, -1)
            for output, *values in zip(session.get_outputs(), *runs, strict=True)
        }
    is_half = any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer)
    tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE
    types = {"f": torch.float32, "b": torch.bool}
    tensors = {
        name: torch.from_numpy(values).to(types.get(values.dtype.kind, torch.int64))
        for name, values in further.items()
    }
    return ReferenceRun("onnxruntime", torch.from_numpy(noise).float(), results, tolerance, tensors)


def _session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """Start a session that runs the graph as it is written, and also returns its rankings."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    outputs = [output.name for output in model.graph.output]
    rankings = {node.output[1] for node in model.graph.node if node.op_type == "TopK"}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in rankings - {*outputs})
    content = model.SerializeToString()
    del model.graph.output[len(outputs) :]
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _with_ranks(
    ranks: Tensor, layer: nn.Module, inputs: object, output: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    return output[0], ranks.reshape(output[1].shape)
