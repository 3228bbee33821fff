"""An exported program as an ordinary module.

The module that torch makes of one refuses `eval()`, other batch sizes, and often other devices and
precisions, all of which explaining needs.
"""

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from gradsight.models.errors import ModelError


class ExportedLayer(nn.Module):
    """Holds one original layer's weights, and is called on its output so that hooks fire."""

    def forward(self, output: Tensor) -> Tensor:
        return output


class ExportedNetwork(nn.Module):
    """Runs `graph` on the program's weights, `chunk` images at a time if it has to."""

    def __init__(self, program: ExportedProgram, graph: fx.Graph, chunk: int | None = None) -> None:
        super().__init__()
        self._program = _SharedGraph(graph, chunk)
        tensors: dict[str, Any] = {**program.constants, **program.state_dict}
        for node in graph.nodes:
            if "relu_in_place" in node.meta:
                parent, name = self._parent_of(node.target)
                parent.add_module(name, nn.ReLU(node.meta["relu_in_place"]))
            elif node.op == "call_module":
                self._parent_of(f"{node.target}.")
            elif node.op == "get_attr":
                parent, name = self._parent_of(node.target)
                value = tensors.get(node.target)
                # Not a tensor but a subgraph: the body of a branch or of a no_grad block.
                if value is None:
                    parent.add_module(name, copy.deepcopy(getattr(program.graph_module, name)))
                elif node.target in program.graph_signature.parameters:
                    parent.register_parameter(name, nn.Parameter(_float32(value)))
                else:
                    parent.register_buffer(name, _float32(value))

    @property
    def graph(self) -> fx.Graph:
        return self._program.graph

    def forward(self, images: Tensor) -> Tensor:
        chunk = self._program.chunk
        if chunk is None:
            return self._run(images)
        padding = images.new_zeros(-len(images) % chunk, *images.shape[1:])
        parts = [self._run(part) for part in torch.cat([images, padding]).split(chunk)]
        return torch.cat([part.reshape(chunk, -1) for part in parts])[: len(images)]

    def _run(self, images: Tensor) -> Tensor:
        match _Interpreter(self, self.graph, images).run(images):
            case [Tensor() as logits]:
                return logits
        raise ModelError("The program has several outputs. Export one that returns logits alone.")

    def _parent_of(self, path: str) -> tuple[nn.Module, str]:
        """The layer that holds the dotted `path`, made if need be, and the path's last level."""
        *levels, name = path.split(".")
        layer: nn.Module = self
        for level in levels:
            if level not in dict(layer.named_children()):
                layer.add_module(level, ExportedLayer())
            layer = layer.get_submodule(level)
        return layer, name


class _SharedGraph:
    """Lets deep copies of the network share one graph, whose shape metadata cannot be copied."""

    def __init__(self, graph: fx.Graph, chunk: int | None) -> None:
        self.graph = graph
        self.chunk = chunk

    def __deepcopy__(self, memo: object) -> "_SharedGraph":
        return self


class _Interpreter(fx.Interpreter):
    """Runs the graph with the images' device and float type in place of the exported ones."""

    def __init__(self, network: nn.Module, graph: fx.Graph, images: Tensor) -> None:
        super().__init__(network, graph=graph)
        self.extra_traceback = False
        self.images = images

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return target(*map(self._moved, args), **{k: self._moved(v) for k, v in kwargs.items()})

    def _moved(self, argument: object) -> object:
        if isinstance(argument, torch.device):
            return self.images.device
        if isinstance(argument, torch.dtype) and argument.is_floating_point:
            return self.images.dtype
        if isinstance(argument, fx.GraphModule):
            return _Interpreter(argument, argument.graph, self.images).run
        return argument


def _float32(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
