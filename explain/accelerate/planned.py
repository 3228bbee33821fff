"""The module that runs a network by its plan, and falls back on the plain network otherwise."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from gradsight.explain.accelerate.building import Build
from gradsight.explain.accelerate.engines import Eager
from gradsight.explain.accelerate.plans import PLAIN
from gradsight.explain.autodiff.bprop import custom_derivatives
from gradsight.explain.autodiff.class_gradients import logits_of
from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.backend.devices import is_out_of_memory
from gradsight.explain.backend.further import Further, rebound
from gradsight.explain.backend.readout import Quantity, Readout
from gradsight.explain.eval_mode import mark_private
from gradsight.explain.state import (
    evaluating,
    exact_arithmetic,
    float32_as,
    plain_attention,
    recording,
)

logger = logging.getLogger("gradsight")

_T = TypeVar("_T")


class PlannedNetwork(nn.Module):
    """Runs `build` on images like `samples`, and `original` on any others.

    Methods such as occlusion subtract logits, and 16-bit logits have too few digits for that. So a
    16-bit build serves a pass that needs no gradient only with `rounds_logits`.
    """

    original: nn.Module

    def __init__(
        self, original: nn.Module, build: Build, samples: Tensor, *, rounds_logits: bool = False
    ) -> None:
        super().__init__()
        # Not registered as a child module, because each pass walks the children to set their mode.
        vars(self)["original"] = original
        self.build = build
        self._shape, self._device = samples.shape[1:], samples.device
        self._gives_logits = rounds_logits or build.recipe.forward == "float32"
        self._takes_any_size = isinstance(original, Readout) and bool(original.traits.trial_size)
        self._reported: set[str] = set()
        self.eval()
        self._mark_private()

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self._device)
        if self.covers(images):
            with exact_arithmetic():
                if (logits := self._logits_by_plan(images)) is not None:
                    return logits
        with evaluating(self.original), custom_derivatives(self.original):
            return logits_of(self.original(images))

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self.original, memo)

    def covers(self, images: Tensor) -> bool:
        """Whether the plan runs these images."""
        return (
            self.build.recipe != PLAIN
            and (self._takes_any_size or images.shape[1:] == self._shape)
            and images.dtype == torch.float32
            and len(images) > 0
            and not torch._C._are_functorch_transforms_active()
            and forward_ad.unpack_dual(images).tangent is None
        )

    def of(self, quantity: Quantity) -> "PlannedNetwork":
        """The same plan of a `Readout`, read for another quantity."""
        assert isinstance(self.original, Readout)
        assert isinstance(self.build.network, Readout)
        return self._on(self.original.of(quantity), self.build.network.of(quantity))

    def given(self, further: Further) -> "PlannedNetwork":
        """The same plan, with other values of the further inputs."""
        return self._on(rebound(self.original, further), rebound(self.build.network, further))

    def _on(self, original: nn.Module, network: nn.Module) -> "PlannedNetwork":
        build, asked = self.build, copy.copy(self)
        assert isinstance(build.engine, Eager)
        vars(asked)["original"] = original
        asked.build = replace(build, network=network, engine=replace(build.engine, network=network))
        asked._mark_private()
        return asked

    def _mark_private(self) -> None:
        mark_private(self)
        if self.build.recipe != PLAIN:  # The plain one is the caller's own, if it cannot be copied.
            mark_private(self.build.network)

    def _logits_by_plan(self, images: Tensor) -> Tensor | None:
        engine = self.build.engine
        if images.requires_grad and torch.is_grad_enabled():
            recorded = self._attempt(engine.record, images)
            return None if recorded is None else _Planned.apply(images, self, recorded)
        return self._attempt(engine.logits, images) if self._gives_logits else None

    def _attempt(self, run: Callable[[Tensor], _T], tensor: Tensor) -> _T | None:
        """Return `run(tensor)`, or None if the plan fails on this input.

        Running out of memory is raised instead, because the runner then retries a smaller batch.
        So is the error of a question that has no answer on its image.
        """
        try:
            result = run(tensor)
        except Exception as error:
            is_unanswered = (
                isinstance(error, ValueError)
                and isinstance(self.original, Readout)
                and not self.original.quantity.is_settled
            )
            if is_out_of_memory(error) or is_unanswered:
                raise
            self._log_fallback(type(error).__name__, error)
            return None
        values: Any = result[0] if isinstance(result, tuple) else result
        if self.build.recipe.backward == "float16" and not values.isfinite().all():
            self._log_fallback("overflow", "float16 overflowed")
            return None
        return result

    def _log_fallback(self, kind: str, cause: object) -> None:
        level = logging.DEBUG if kind in self._reported else logging.WARNING
        self._reported.add(kind)
        name = self.build.recipe.name
        logger.log(level, "Ran the plain network in place of '%s': %s", name, cause)


class _Planned(torch.autograd.Function):
    """Connects a pass that the engine recorded to autograd.

    On a GPU `backward` runs in autograd's own thread, so it must not take the lock of
    `exact_arithmetic`, which the calling thread holds.
    """

    @staticmethod
    def forward(ctx: Any, images: Tensor, network: PlannedNetwork, recorded: Any) -> Tensor:
        logits, ctx.pull = recorded
        ctx.network = network
        ctx.save_for_backward(images)
        own: Tensor = logits.detach()
        return own

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        (images,), network = ctx.saved_tensors, ctx.network
        with float32_as("ieee"):
            if torch.is_grad_enabled():  # The caller will differentiate this gradient again.
                with recording(), plain_attention():
                    logits = logits_of(network.original(images.clone()))
                (gradient,) = pull_back([logits], [images], [cotangent], create_graph=True)
            elif (gradient := network._attempt(ctx.pull, cotangent)) is None:
                gradient = Eager(network.original).record(images)[1](cotangent)
        return gradient, None, None
