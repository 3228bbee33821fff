"""A probe says how to record a forward pass, and where its gradient is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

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

    def tracking(self, tape: ClassifierTape, leaves: Further) -> Self:
        """This recording, with the gradients at the `leaves` that `tracked` gave for its pass."""

        def gradients(weights: Tensor) -> Further:
            found = tape.gradients_at(list(leaves.values()), _cotangent(weights, tape))
            return dict(zip(leaves, found, strict=True))

        return replace(self, further_gradients=gradients) if leaves else self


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
        network, leaves = tracked(runner.network, inputs)
        tape = ClassifierTape(network, inputs)
        return Recording.of(runner, tape, len(inputs), tape.gradient).tracking(tape, leaves)


AT_INPUT = AtInput()
