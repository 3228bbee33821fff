"""A copy of a network to train, and which of its parameters lie late in it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradsight.explain.autodiff.class_gradients import logits_of
from gradsight.explain.autodiff.reverse import graph_of
from gradsight.explain.backend.runner import Runner, class_logits
from gradsight.explain.backend.wrapper import Wrapper
from gradsight.explain.copying import copy_of
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.screen.differences import seeded
from gradsight.explain.state import allow_interrupt, evaluating, plain_attention, recording

_T = TypeVar("_T")
#: Some of a network's parameters by name, on the CPU.
Weights = dict[str, Tensor]

# Batches do not follow the free memory as they do elsewhere, since their size affects the rounding.
_CPU_PIXELS, _GPU_PIXELS = 8 * 224 * 224, 32 * 224 * 224
_WEIGHTS_STEP = 1e-3  # The depth of an operation on weights alone, such as normalising them.


class Trainee:
    """A copy of a classifier on a device, in float32 at the least. The original is only read.

    It always runs in eval mode, so batch norm keeps its statistics and nothing drops out. `sample`
    is one (1, C, H, W) input. With `singly`, a pass has one image, for a network that mixes them.
    It raises `NotApplicableError` for a network that cannot be trained.
    """

    def __init__(
        self, network: nn.Module, sample: Tensor, device: torch.device, *, singly: bool = False
    ) -> None:
        self._dtypes = {key: tensor.dtype for key, tensor in _own_state(network).items()}
        try:
            with torch.inference_mode(False):
                self.network = copy_of(network).to(device)
                if {torch.float16, torch.bfloat16} & set(self._dtypes.values()):
                    self.network.float()
        except (TypeError, RuntimeError) as error:
            raise NotApplicableError(
                f"The network cannot be copied ({error}), and only a copy is trained; keep what "
                "cannot be copied, such as a lock or an open file, outside of it."
            ) from error
        self.device, self._runner = device, Runner(self.network)
        self._runner.max_pixels = (
            1 if singly else _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
        )
        named = self.network.named_parameters()
        self.parameters = {name: each for name, each in named if each.is_floating_point()}
        #: For each parameter that has a gradient, the most operations between it and the logits.
        self.depths = self._depths(sample)
        if not self.depths:
            raise NotApplicableError(
                "No gradient reaches any parameter of the network, as when it is quantised or "
                "frozen into constants; repair the checkpoint that it was made from."
            )

    def last_parameters(self, share: float) -> list[str]:
        """Name those of the last layer, and of this share of the layers before it.

        A layer is counted by its matrix or its kernel, and brings along the norms that follow it.
        """
        layers = sorted(d for name, d in self.depths.items() if self.parameters[name].ndim > 1)
        deepest = layers[math.ceil(share * (len(layers) - 1))] if layers else math.inf
        return [name for name, depth in self.depths.items() if depth <= deepest]

    @contextmanager
    def running(self, trained: Sequence[str] = ()) -> Iterator[None]:
        """Set up repeatable passes, which record gradients for the `trained` parameters alone."""
        allow_interrupt()
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(name in trained)
        with (
            evaluating(self.network),
            recording() if trained else torch.no_grad(),
            seeded(torch.empty(0, device=self.device)),
            _deterministic_kernels() if self.device.type == "cuda" else nullcontext(),
        ):
            yield

    def outputs(self, images: Tensor) -> Tensor:
        """Run (N, C, H, W) images inside `running`. A single logit stays one column."""
        parts = self._runner.place(images).split(self._runner.batch_size(images))
        rows = [logits_of(self.network(part.clone())).reshape(len(part), -1) for part in parts]
        return torch.cat(rows).float()

    def in_chunks(self, views: Tensor, work: Callable[[slice], _T]) -> list[_T]:
        """Call `work` on as many images at a time as fit in memory with all of their views."""
        count, height, width = views.shape[1], *views.shape[-2:]
        like = torch.empty(0, 0, count * height, width)
        chunks = self._runner.in_chunks(len(views), like, lambda r: work(slice(r.start, r.stop)))
        return list(chunks)

    def logits(self, views: Tensor) -> Tensor:
        """Give the (N, V, K) logits on the CPU, with nothing recorded."""

        def run(rows: slice) -> Tensor:
            with self.running():
                return self.outputs(views[rows].flatten(0, 1)).cpu()

        return as_classes(torch.cat(self.in_chunks(views, run)).unflatten(0, views.shape[:2]))

    def weights(self, names: Sequence[str]) -> Weights:
        return {name: self.parameters[name].detach().to("cpu", copy=True) for name in names}

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, values in weights.items():
            self.parameters[name].detach().copy_(values.to(self.device))

    def state_dict(self) -> dict[str, Tensor]:
        """Give the original's keys, shapes and types, in CPU tensors that share no memory."""
        return {
            key: tensor.to("cpu", self._dtypes[key], copy=True).contiguous()
            for key, tensor in _own_state(self.network).items()
        }

    def _depths(self, sample: Tensor) -> dict[str, float]:
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        with self.running(list(self.parameters)):
            image = self._runner.place(sample).clone().requires_grad_()
            nodes = list(graph_of([logits_of(self.network(image.clone()))]))
        parents = {node: [each for each, _ in node.next_functions if each] for node in nodes}
        leaves = {node: getattr(node, "variable", None) for node in nodes}
        on_image: set[Node] = set()
        for node in nodes:
            if leaves[node] is image or not on_image.isdisjoint(parents[node]):
                on_image.add(node)
        depths = dict.fromkeys(nodes, 0.0)
        for node in reversed(nodes):
            step = 1 if node in on_image else _WEIGHTS_STEP
            for parent in parents[node]:
                depths[parent] = max(depths[parent], depths[node] + step)
        found = {names[id(leaf)]: depths[n] for n, leaf in leaves.items() if id(leaf) in names}
        return {name: found[name] for name in self.parameters if name in found}


def as_classes(outputs: Tensor) -> Tensor:
    """Give (N, V, K) outputs one column a class, as `class_logits` does."""
    rows = outputs.flatten(0, 1)
    return class_logits(rows, len(rows)).reshape(*outputs.shape[:2], -1)


def _own_state(network: nn.Module) -> dict[str, Tensor]:
    """Give the state_dict of the user's own network, without any wrapper of ours."""
    while isinstance(network, Wrapper):
        network = network.wrapped
    state: dict[str, Any] = network.state_dict()
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.is_quantized:
            raise NotApplicableError(
                f"The network's {key} is quantised or is no tensor, so it can be neither trained "
                "nor saved as safetensors; repair the checkpoint that it was made from."
            )
    return state


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    """Avoid the CUDA kernels for convolutions and attention that sum in no fixed order."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        with plain_attention():
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
