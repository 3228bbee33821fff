"""The attribution of a network's further inputs. Each is measured against zero."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradsight.explain.autodiff.bprop import custom_derivatives
from gradsight.explain.autodiff.class_gradients import logits_of
from gradsight.explain.autodiff.reverse import depend_on, pull_back
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.further import Further, beside, tracked
from gradsight.explain.backend.runner import Runner
from gradsight.explain.state import allow_interrupt, evaluating, recording

_MOST_OCCLUSIONS = 1024  # Of one input. A larger one is hidden in parts.
_PATCHES = {2: 16, 3: 8}  # Along each side of a large input that is a picture, or a volume.


@dataclass(frozen=True)
class InputAttribution:
    """One further input's attribution, (N, ...) and signed, and the method that gave it."""

    method: Literal["gradient", "input_x_gradient", "integrated_gradients", "occlusion"]
    values: Tensor


class InputRunner(Runner):
    """Runs one image with many values of one further input, as if those were the images."""

    def __init__(self, runner: Runner, image: Tensor, name: str) -> None:
        super().__init__(runner.network, runner.original)
        self._runner, self._image, self._name = runner, image, name

    def logits(self, inputs: Tensor) -> Tensor:
        images = self._image.expand(len(inputs), *self._image.shape)
        return self._runner.given({self._name: inputs}).logits(images)

    def batch_size(self, like: Tensor) -> int:
        return self._runner.batch_size(self._image[None])


def differentiable(batch: Batch) -> list[str]:
    """List the further inputs that have a gradient. An index has none, even if it is a float."""

    def find(whole: Runner, like: Tensor) -> list[str]:
        logits, leaves = _recorded(whole, whole.original, torch.zeros_like(like[:1]))
        return [name for name, leaf in leaves.items() if depend_on([logits], leaf)]

    return batch.runner.study("differentiable inputs", batch.inputs, find)


def joint_gradients(
    runner: Runner, images: Tensor, weights: Tensor, *, at_images: bool
) -> tuple[Tensor, Further]:
    """Give the score's gradient at the images, if wanted, and at the runner's further inputs."""
    with recording():
        source = images.clone().requires_grad_(at_images)
    layered = runner.layered_network(images)
    network = runner.original if layered is None else layered
    logits, leaves = _recorded(runner, network, source)
    with evaluating(network), recording():
        first, *others = pull_back([logits], [source, *leaves.values()], [weights])
    return first, dict(zip(leaves, others, strict=True))


def input_slopes(batch: Batch, weights: Tensor) -> Further:
    """Give the score's gradient at each further input that has one."""
    if not (names := differentiable(batch)):
        return {}
    if (slopes := batch.further_gradients(weights)) is None:
        batch.release()
        _, slopes = joint_gradients(batch.runner, batch.inputs, weights, at_images=False)
    return {name: slopes[name] for name in names}


def _recorded(runner: Runner, network: nn.Module, images: Tensor) -> tuple[Tensor, Further]:
    allow_interrupt()
    network, leaves = tracked(network, images)
    with evaluating(network), custom_derivatives(network), recording():
        return runner.columns(logits_of(network(images.clone())), len(images)), leaves


def occluded(
    batch: Batch, weights: Tensor, names: Collection[str], activation: Callable[[Tensor], Tensor]
) -> dict[str, InputAttribution]:
    """Give the fall of the activated score as each number of these inputs is set to zero.

    Numbers that are hidden together share their fall, so that an input's sum counts it once.
    """

    def drops(name: str, row: int) -> Tensor:
        runner = InputRunner(batch.runner, batch.inputs[row], name)
        value = beside(batch.runner.further[name], batch.inputs[:1])
        parts = _parts(value.shape[1:]).to(value.device)

        def scores(some: range) -> Tensor:
            copies = torch.cat([value.masked_fill(parts == part, 0) for part in some])
            return (activation(runner.logits(copies)) * weights[row]).sum(1)

        clean = (activation(batch.exact_logits()[row : row + 1]) * weights[row]).sum()
        hidden = torch.cat(list(runner.in_chunks(int(parts.max()) + 1, batch.inputs, scores)))
        return ((clean - hidden) / parts.flatten().bincount())[parts]

    rows = range(len(batch))
    return {
        name: InputAttribution("occlusion", torch.stack([drops(name, row) for row in rows]))
        for name in names
    }


def _parts(shape: torch.Size) -> Tensor:
    """Number the parts that are hidden together: single numbers, or else patches or runs."""
    count, sides = shape.numel(), shape[1:]
    if count > _MOST_OCCLUSIONS and len(sides) in _PATCHES:
        grid = torch.Size(min(side, _PATCHES[len(sides)]) for side in sides)
        patches = torch.arange(grid.numel()).view(1, 1, *grid).float()
        return F.interpolate(patches, sides)[0, 0].long().expand(shape)
    return (torch.arange(count) * min(count, _MOST_OCCLUSIONS) // count).view(shape)
