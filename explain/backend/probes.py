"""A probe says how to record a forward pass, and where its gradient is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from gradsight.explain.autodiff.class_gradients import ClassifierTape
from gradsight.explain.backend.further import Further, tracked
from gradsight.explain.backend.runner import Runner


class HasLogits(Protocol):
    @property
    def logits(self) -> Tensor: ...


@dataclass(frozen=True)
class Recording:
    """A forward pass: its (N, K) logits, and the gradient for any (N, K) weighting of them."""

    logits: Tensor
    gradient: Callable[[Tensor], Tensor]
    activation: Tensor | None = None
    #: The gradient at each further input, if the pass has tracked those.
    further_gradients: Callable[[Tensor], Further] | None = None

    @classmethod
    def of(
        cls,
        runner: Runner,
        tape: HasLogits,
        count: int,
        pull: Callable[[Tensor], Tensor],
        activation: Tensor | None = None,
    ) -> "Recording":
        """`pull` takes a cotangent in the shape of the network's own output."""
        logits = runner.columns(tape.logits, count)

        return cls(logits, lambda weights: pull(_cotangent(weights, tape)), activation)


class FurtherGradients:
    """The gradients at the `leaves` that `tracked` gave for a pass."""

    def __init__(self, tape: ClassifierTape, leaves: Further) -> None:
        self._tape, self._leaves = tape, leaves
        self._last: tuple[Tensor, Sequence[Tensor]] | None = None

    def at_images(self, cotangent: Tensor) -> Tensor:
        """Give the images' gradient, and keep the leaves' from the same backward pass."""
        first, *others = self._tape.gradients(list(self._leaves.values()), cotangent)
        self._last = cotangent, others
        return first

    def __call__(self, weights: Tensor) -> Further:
        cotangent = _cotangent(weights, self._tape)
        if self._last is None or not torch.equal(self._last[0], cotangent):
            self._last = cotangent, self._tape.gradients_at(list(self._leaves.values()), cotangent)
        return dict(zip(self._leaves, self._last[1], strict=True))


def _cotangent(weights: Tensor, tape: HasLogits) -> Tensor:
    if weights.numel() > tape.logits.numel():  # A single logit, read as (-z, z).
        weights = weights[:, 1] - weights[:, 0]
    return weights.reshape(tape.logits.shape)


class Probe(Protocol):
    """Records a forward pass.

    A probe must be hashable, and equal to any other that would record the same thing, because
    `Batch` caches by probe. `one_pass = True` on it says that it runs nothing but its inputs, which
    saves a pass where a question depends on the prediction.
    """

    def record(self, runner: Runner, inputs: Tensor) -> Recording: ...


@dataclass(frozen=True)
class AtInput:
    """The probe for the ordinary gradient at the input, as `compute_gradients` gives it."""

    one_pass = True

    def record(self, runner: Runner, inputs: Tensor) -> Recording:
        # A plan's engine differentiates only the images, so its layers are called directly.
        layered = runner.layered_network(inputs) if runner.further else None
        network, leaves = tracked(runner.network if layered is None else layered, inputs)
        tape = ClassifierTape(network, inputs)
        if not leaves:
            return Recording.of(runner, tape, len(inputs), tape.gradient)
        further = FurtherGradients(tape, leaves)
        recording = Recording.of(runner, tape, len(inputs), further.at_images)
        return replace(recording, further_gradients=further)


AT_INPUT = AtInput()
