"""A network's features at a few depths, and how much each cell pushes a class."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradsight.explain.autodiff.class_gradients import ClassifierTape
from gradsight.explain.backend.probes import Recording
from gradsight.explain.backend.runner import Runner
from gradsight.explain.eager import ThroughNoGrad
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.layers.layer import Layer, main_tensor, with_main_tensor
from gradsight.explain.layers.survey import find_layer, survey
from gradsight.explain.state import allow_interrupt, evaluating, hooked

_DEPTHS = 3
_FEWEST_CELLS = 16
_LARGEST_SIDE = 28  # A finer grid is pooled to this, which bounds memory.


@dataclass(frozen=True)
class Depths:
    """A probe at several layers, from shallow to deep. Its "gradient" is each cell's push."""

    layers: tuple[Layer, ...]

    @classmethod
    def of(cls, runner: Runner, like: Tensor) -> "Depths":
        return runner.remember(("depths", like.shape[1:]), lambda: cls(_choose(runner, like)))

    @property
    def grids(self) -> list[tuple[int, int]]:
        return [_grid(layer) for layer in self.layers]

    def features(self, runner: Runner, inputs: Tensor) -> list[Tensor]:
        """One (N, C, h, w) tensor on the CPU for each depth, from one forward pass."""
        allow_interrupt()
        with (
            self._captured(runner, inputs) as (network, outputs),
            evaluating(network),
            torch.no_grad(),
        ):
            network(inputs.clone())
        return [
            F.adaptive_avg_pool2d(
                layer.grid.read(outputs[layer].detach()).float(), _grid(layer)
            ).cpu()
            for layer in self.layers
        ]

    def record(self, runner: Runner, inputs: Tensor) -> Recording:
        tracking = ThroughNoGrad() if self.layers[0].through_no_grad else nullcontext()
        with self._captured(runner, inputs) as (network, outputs), tracking:
            tape = ClassifierTape(network, inputs)

        def pushes(cotangent: Tensor) -> Tensor:
            gradients = tape.gradients_at([outputs[layer] for layer in self.layers], cotangent)
            pairs = zip(self.layers, gradients, strict=True)
            return torch.cat([_push(layer, outputs[layer], g).flatten(1) for layer, g in pairs], 1)

        return Recording.of(runner, tape, len(inputs), pushes)

    def split(self, pushes: Tensor) -> list[Tensor]:
        """The (N, cells) that a recording gives, as one (N, h, w) map for each depth."""
        parts = pushes.split([height * width for height, width in self.grids], dim=1)
        return [part.unflatten(1, grid) for part, grid in zip(parts, self.grids, strict=True)]

    @contextmanager
    def _captured(
        self, runner: Runner, inputs: Tensor
    ) -> Iterator[tuple[nn.Module, dict[Layer, Tensor]]]:
        forms = {runner.with_layer(layer.name, inputs) for layer in self.layers}
        network = forms.pop() if len(forms) == 1 else runner.original
        outputs: dict[Layer, Tensor] = {}
        calls: Counter[str] = Counter()

        def capture(layer: Layer, module: nn.Module, args: Any, output: Any) -> Any:
            calls[layer.name] += 1
            if calls[layer.name] - 1 != layer.call or (tensor := main_tensor(output)) is None:
                return None
            # The backward pass ends at the shallowest layer.
            outputs[layer] = tensor if outputs else tensor.detach().requires_grad_()
            return with_main_tensor(output, outputs[layer].clone())

        hooks = {network.get_submodule(each.name): partial(capture, each) for each in self.layers}
        with hooked(hooks):
            yield network, outputs


def _choose(runner: Runner, like: Tensor) -> tuple[Layer, ...]:
    """The last layer at each of the coarsest grids. A transformer's one grid is sampled."""
    found = survey(runner, like)
    found.find(None)
    main = [each for each in found.main if each.grid.cells >= _FEWEST_CELLS]
    places = list({_grid(layer): place for place, layer in enumerate(main)}.values())[-_DEPTHS:]
    for share in (0.35, 0.65):
        if main and len(set(places)) < _DEPTHS:
            places.append(int(share * len(main)))
    chosen = {}
    for layer in (main[place] for place in sorted(set(places))):
        with suppress(NotApplicableError):  # Its tokens are not in the image's order.
            find_layer(runner, like, layer.name)
            chosen[layer.name] = layer
    if not chosen:
        raise NotApplicableError("no layer that the whole gradient passes has a grid of 16 cells")
    return tuple(chosen.values())


def _grid(layer: Layer) -> tuple[int, int]:
    height, width = layer.grid.sides
    return min(height, _LARGEST_SIDE), min(width, _LARGEST_SIDE)


def _push(layer: Layer, output: Tensor, gradient: Tensor) -> Tensor:
    """To first order, what the score would lose if a cell held the image's mean features."""
    features, gradient = layer.grid.read(output.detach()), layer.grid.read(gradient)
    cells = ((features - features.mean((2, 3), keepdim=True)) * gradient).sum(1).float()
    pooled = F.adaptive_avg_pool2d(cells, _grid(layer))
    return pooled * cells[0].numel() / pooled[0].numel()
