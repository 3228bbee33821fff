"""The module that runs a network by its plan, and falls back on the plain network otherwise."""

import copy
import logging
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from gradsight.explain.accelerate import building
from gradsight.explain.accelerate.building import Build
from gradsight.explain.accelerate.engines import Eager
from gradsight.explain.accelerate.plans import PLAIN, Plan
from gradsight.explain.autodiff.bprop import custom_derivatives
from gradsight.explain.autodiff.class_gradients import logits_of
from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.backend.changes import are_equal, state_of
from gradsight.explain.backend.devices import is_out_of_memory
from gradsight.explain.backend.runner import Runner, RunnerOwner
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.state import (
    evaluating,
    exact_arithmetic,
    float32_as,
    plain_attention,
    recording,
)

logger = logging.getLogger("gradsight")

_T = TypeVar("_T")


class Accelerated(RunnerOwner):
    """Maps images to logits by `plan`. It is made by `accelerate`, and is fixed from then on.

    This module lists no layers or parameters. They are in `original`, the plain network on the same
    device, which must not be changed. A deep copy is a plain network that may be changed.

    Once the network that it was made from has changed, as in a training step, it refuses to run.
    """

    original: nn.Module

    def __init__(
        self,
        original: nn.Module,
        build: Build,
        plan: Plan,
        like: Tensor,
        source: nn.Module | None = None,
    ) -> None:
        super().__init__()
        # Not registered as a child module, because each pass walks the children to set their mode.
        vars(self)["original"] = original
        self.plan = plan
        self.runner = _Runner(self, original)
        self.runner.rounds_recordings = build.recipe.forward != "float32"
        self._build, self._shape, self._device = build, like.shape[1:], like.device
        self._reported: set[str] = set()
        self._source = None if source is None or source is original else weakref.ref(source)
        self._source_state = None if source is None else state_of(source)
        self.eval()

    def check_source(self) -> None:
        """Raise if the network of which `original` is a copy now differs from it."""
        source = self._source() if self._source and self.runner.may_change else None
        if source is None or (state := state_of(source)) == self._source_state:
            return
        # Moving the network, or loading the same weights again, changes its state but no value.
        if not are_equal(source, self.original):
            raise NotApplicableError(
                "the network has changed since it was accelerated, so this copy would explain the "
                "old one; call accelerate again, or accelerate(copy.deepcopy(network), ...) to "
                "keep a snapshot"
            )
        self._source_state = state

    def forward(self, images: Tensor) -> Tensor:
        self.check_source()
        images = images.to(self._device)
        if self._plan_covers(images):
            with exact_arithmetic():
                if (logits := self._logits_by_plan(images)) is not None:
                    return logits
        with evaluating(self.original), custom_derivatives(self.original):
            return logits_of(self.original(images))

    def extra_repr(self) -> str:
        return f"{type(self.original).__name__} on {self._device}: {self.plan.name}"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self.original, memo)

    def _plan_covers(self, images: Tensor) -> bool:
        return (
            self._build.recipe != PLAIN
            and images.shape[1:] == self._shape
            and images.dtype == torch.float32
            and len(images) > 0
            and not torch._C._are_functorch_transforms_active()
            and forward_ad.unpack_dual(images).tangent is None
        )

    def _logits_by_plan(self, images: Tensor) -> Tensor | None:
        engine = self._build.engine
        if images.requires_grad and torch.is_grad_enabled():
            recorded = self._attempt(engine.record, images)
            return None if recorded is None else _Planned.apply(images, self, recorded)
        # Methods such as occlusion subtract logits, and 16-bit logits have too few digits for that.
        return None if self.runner.rounds_recordings else self._attempt(engine.logits, images)

    def _attempt(self, run: Callable[[Tensor], _T], tensor: Tensor) -> _T | None:
        """Return `run(tensor)`, or None if the plan fails on this input.

        Running out of memory is raised instead, because the runner then retries a smaller batch.
        """
        try:
            result = run(tensor)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._log_fallback(type(error).__name__, error)
            return None
        values: Any = result[0] if isinstance(result, tuple) else result
        if self._build.recipe.backward == "float16" and not values.isfinite().all():
            self._log_fallback("overflow", "float16 overflowed")
            return None
        return result

    def _log_fallback(self, kind: str, cause: object) -> None:
        level = logging.DEBUG if kind in self._reported else logging.WARNING
        self._reported.add(kind)
        logger.log(level, "Ran the plain network in place of '%s': %s", self.plan.name, cause)


class _Planned(torch.autograd.Function):
    """Connects a pass that the engine recorded to autograd.

    On a GPU `backward` runs in autograd's own thread, so it must not take the lock of
    `exact_arithmetic`, which the calling thread holds.
    """

    @staticmethod
    def forward(ctx: Any, images: Tensor, network: Accelerated, recorded: Any) -> Tensor:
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


class _Runner(Runner):
    network: Accelerated

    def notice_changes(self) -> None:
        self.network.check_source()

    def with_layer(self, name: str, inputs: Tensor) -> nn.Module:
        build = self.network._build
        # A probe calls the optimised copy directly, so it gets neither the engine's casts nor its
        # guard against float16 overflow.
        needs_no_engine = build.recipe.forward == "float32" and build.recipe.backward != "float16"
        usable = needs_no_engine and name not in build.changed_layers
        return build.network if usable and self.network._plan_covers(inputs) else self.original

    def layered_network(self, inputs: Tensor) -> nn.Module | None:
        if not self.network._plan_covers(inputs):
            return self.original
        recipe = self.network._build.recipe
        is_bare = recipe.forward == "float32" and recipe.backward in ("float32", "bfloat16")
        needs_engine = not is_bare or recipe.graphs or recipe.compiled
        return None if needs_engine else self.network._build.network

    def optimised_alike(self, network: nn.Module, inputs: Tensor) -> nn.Module:
        if not self.network._plan_covers(inputs):
            return network
        return building.build(self.network._build.recipe, network, inputs, len(inputs)).network
