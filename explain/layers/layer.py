"""One layer's output, read as an (N, C, h, w) grid, or as (N, C, d, h, w) for a volume."""

import itertools
import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from gradsight.explain.autodiff.class_gradients import ClassifierTape
from gradsight.explain.backend.further import tracked
from gradsight.explain.backend.probes import FurtherGradients, Recording
from gradsight.explain.backend.runner import Runner
from gradsight.explain.eager import ThroughNoGrad
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.eval_mode import is_private, mark_private
from gradsight.explain.state import hooked


@dataclass(frozen=True)
class Grid:
    """Where the cells lie in a layer's output. `first_token` is the top left patch's position.

    The layout `frames` is (N * d, C, h, w), from a 2D layer that runs on each frame or slice.
    """

    layout: Literal["channels_first", "channels_last", "frames", "tokens", "tokens_first"]
    sides: tuple[int, ...]  #: (h, w) or (d, h, w).
    first_token: int = 0
    #: Whether a clip's tokens run through all frames of one patch first, as TimeSformer's do.
    frames_last: bool = False
    #: The size of the image on which the grid was found.
    image: tuple[int, ...] = field(default=(), compare=False)
    extra_tokens: int = field(default=0, compare=False)  #: Before the patches, or after them.

    @property
    def cells(self) -> int:
        return math.prod(self.sides)

    @property
    def cell(self) -> tuple[float, ...]:
        """A cell's sides in pixels."""
        return tuple(pixels / side for pixels, side in zip(self.image, self.sides, strict=True))

    @property
    def of_tokens(self) -> bool:
        return self.layout in ("tokens", "tokens_first")

    def at(self, inputs: Tensor, output: Tensor) -> "Grid":
        """The grid of a layer's `output` for `inputs`, which may differ in size from `image`."""
        if self.layout == "frames":
            return replace(self, sides=(inputs.shape[2], *output.shape[2:]))
        if not self.of_tokens or inputs.shape[2:] == self.image:
            return self
        token_axis = 1 if self.layout == "tokens" else 0
        patches = output.shape[token_axis] - self.extra_tokens
        for rounded in (math.ceil, math.floor):
            sides = tuple(rounded(n / c) for n, c in zip(inputs.shape[2:], self.cell, strict=True))
            if math.prod(sides) == patches:
                return replace(self, sides=sides)
        raise NotApplicableError(
            "the layer's tokens form no grid at this image's size; choose a convolutional layer, "
            "or use gradient"
        )

    def read(self, output: Tensor) -> Tensor:
        if self.layout == "channels_first":
            return output
        if self.layout == "channels_last":
            return output.movedim(-1, 1)
        if self.layout == "frames":
            return torch.unflatten(output, 0, (-1, self.sides[0])).transpose(1, 2)
        tokens = output.transpose(0, 1) if self.layout == "tokens_first" else output
        patches = tokens.narrow(1, self.first_token, self.cells)
        if self.frames_last:
            frames, height, width = self.sides
            return torch.unflatten(patches, 1, (height, width, frames)).permute(0, 4, 3, 1, 2)
        return torch.unflatten(patches, 1, self.sides).movedim(-1, 1)


@dataclass(frozen=True)
class Layer:
    """A probe at one call of a module, counted from 0. The backward pass stops there."""

    name: str
    call: int
    grid: Grid
    through_no_grad: bool = False
    #: Whether `capturing` reads what the module was given. Such a layer is not used as a probe.
    at_input: bool = False

    one_pass = True

    def record(self, runner: Runner, inputs: Tensor) -> Recording:
        calls = itertools.count()
        captured: list[Tensor] = []

        def capture(module: nn.Module, args: Any, output: Any) -> Any:
            if next(calls) != self.call or (tensor := main_tensor(output)) is None:
                return None
            # Further inputs may come in before this layer, and then their gradient passes it.
            is_passed = bool(leaves) and tensor.requires_grad
            captured.append(tensor if is_passed else tensor.detach().requires_grad_())
            with torch.enable_grad():  # Pass on a copy, because the next layer may work in place.
                return with_main_tensor(output, captured[0].clone())

        network, leaves = tracked(runner.with_layer(self.name, inputs), inputs)
        tracking = ThroughNoGrad() if self.through_no_grad else nullcontext()
        with hooked({network.get_submodule(self.name): capture}), tracking:
            tape = ClassifierTape(_OnConstants(network), inputs)
        if not captured:
            raise NotApplicableError(f"layer {self.name!r} does not run on this input")
        grid = self.grid.at(inputs, captured[0])

        def pull(cotangent: Tensor) -> Tensor:
            return grid.read(tape.gradient_at(captured[0], cotangent))

        activation = grid.read(captured[0].detach())
        recording = Recording.of(runner, tape, len(inputs), pull, activation)
        further = FurtherGradients(tape, leaves) if leaves else None
        return replace(recording, further_gradients=further)


class _OnConstants(nn.Module):
    """Detaches its input, so that the layers before a probe keep nothing for a backward pass."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.training = network, False
        if is_private(network):
            mark_private(self)

    def forward(self, images: Tensor) -> Any:
        return self.network(images.detach())


def convolves(module: nn.Module) -> bool:
    """Tell it by its kernel, since an exported network's layers have lost their classes."""
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.ndim >= 4


def main_tensor(output: Any) -> Tensor | None:
    """A module's output, or the first item where it returns more."""
    first = output[0] if type(output) in (tuple, list) and output else output
    return first if isinstance(first, Tensor) and first.is_floating_point() else None


def with_main_tensor(output: Any, tensor: Tensor) -> Any:
    return tensor if isinstance(output, Tensor) else type(output)([tensor, *output[1:]])
