"""Known logits and gradients for the sample pictures, against which an engine is checked."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradsight.explain.accelerate.engines import Engine
from gradsight.explain.autodiff.class_gradients import ClassifierTape
from gradsight.explain.autodiff.float64 import InFloat64, float64_copy
from gradsight.explain.backend.further import further_of
from gradsight.explain.backend.runner import Runner
from gradsight.explain.state import exact_arithmetic, exact_step

TOLERANCE = 0.02  #: The largest relative L2 error allowed in the median sample's gradient.
_WORST_TO_MEDIAN = 2.5
_LOGIT_TOLERANCE = 0.003


class RejectedPlanError(Exception):
    """An optimisation that does not apply to a network, or that changes its answers."""


@dataclass(frozen=True)
class KnownGradients:
    """The sample images with their logits, and the input gradient of each predicted class."""

    images: Tensor
    logits: Tensor
    cotangents: Tensor
    gradients: Tensor

    @classmethod
    def of(
        cls,
        network: nn.Module,
        images: Tensor,
        mode: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> "KnownGradients":
        """Compute them in the network's own dtype, one image at a time to bound memory."""
        rows = []
        for image in images.split(1):
            with exact_step(), mode():
                tape = ClassifierTape(network, image)
                logits = tape.logits.reshape(1, -1)
                cotangent = F.one_hot(logits.argmax(1), logits.shape[1]).to(logits)
                gradient = tape.gradient(cotangent.view_as(tape.logits), last=True)
            rows.append((logits, cotangent, gradient))
        logits, cotangents, gradients = map(torch.cat, zip(*rows, strict=True))
        if not (gradients.any() and gradients.isfinite().all()):
            raise RejectedPlanError("the samples' gradients are all zero, or not finite")
        return cls(images, logits, cotangents, gradients)

    @classmethod
    def in_float64(cls, network: nn.Module, images: Tensor) -> "KnownGradients":
        with exact_arithmetic():
            wide = float64_copy(network).requires_grad_(False)
        exact = cls.of(wide, images.double(), InFloat64)
        return cls(images, exact.logits, exact.cotangents, exact.gradients)

    def batch(self, size: int, first: int = 0) -> tuple[Tensor, Tensor]:
        """A batch of `size` images, made by cycling through the samples, and its cotangents."""
        rows = self._rows(size, first)
        return self.images[rows], self.cotangents[rows].to(self.images)

    def check(
        self,
        engine: Engine,
        sizes: Iterable[int] = (),
        limit: float = TOLERANCE,
        *,
        singly: bool = False,
    ) -> float:
        """The median error over the samples. Raises `RejectedPlanError` if it is past `limit`.

        It also raises if any one sample is far past the limit, at any of the batch `sizes`. The
        limit for the logits scales with `limit`. With `singly`, no pass gets more than one image.
        """
        count = len(self.images)
        if singly:
            errors = torch.cat([self.errors(engine, 1, limit, first) for first in range(count)])
        else:
            errors = self.errors(engine, count, limit)
        median = float(errors.quantile(0.5))
        if not median <= limit:
            raise RejectedPlanError(
                f"its gradients are {median:.1%} off, and the limit is {limit:.0%}"
            )
        for size in dict.fromkeys([count, 1, *sizes]):
            found = errors if size == count else self.errors(engine, size, limit)
            if not (worst := float(found.max())) <= _WORST_TO_MEDIAN * limit:
                raise RejectedPlanError(f"in a batch of {size}, a gradient is {worst:.1%} off")
        return median

    def errors(self, engine: Engine, size: int, limit: float = math.inf, first: int = 0) -> Tensor:
        """Each gradient's error in one batch, which begins with the sample `first`."""
        images, cotangents = self.batch(size, first)
        rows = self._rows(size, first)
        logits, pull = engine.record(images)
        check_logits(logits, self.logits[rows], _LOGIT_TOLERANCE * limit / TOLERANCE)
        # Judge the second backward pass, to catch an engine whose first one overwrites the
        # recording.
        if self.images.is_cuda:
            pull(torch.ones_like(logits))
        return relative_errors(pull(cotangents.view_as(logits)), self.gradients[rows])

    def _rows(self, size: int, first: int) -> list[int]:
        return [row % len(self.images) for row in range(first, first + size)]


def check_logits(found: Tensor, true: Tensor, limit: float = _LOGIT_TOLERANCE) -> None:
    error = float(relative_errors(found.reshape(1, -1), true.reshape(1, -1)))
    if not error <= limit:
        raise RejectedPlanError(f"its logits are {error:.2%} off")


def check_further_inputs(optimised: nn.Module, original: nn.Module, image: Tensor) -> None:
    """Raise unless a change of each further input moves both networks' logits alike.

    A replay sees only a layer's arguments, and would keep a value that reaches it in another way.
    """
    own, true = Runner(optimised), Runner(original)
    own_start, true_start = own.logits(image), true.logits(image)
    for name, values in further_of(original).items():
        # Of all indices, 0 and 1 are the likeliest to exist.
        other = 2 * values + 1 if values.is_floating_point() else (values == 0).to(values.dtype)
        try:
            true_move = true.given({name: other}).logits(image) - true_start
        except IndexError as error:
            raise RejectedPlanError(f"it cannot be checked for another {name}") from error
        miss = own.given({name: other}).logits(image) - own_start - true_move
        if not miss.norm() <= 0.01 * true_move.norm() + 1e-5 * true_start.norm():
            raise RejectedPlanError(f"its logits do not follow the input {name}")


def relative_errors(found: Tensor, true: Tensor) -> Tensor:
    """For each row, the L2 distance as a share of the true norm. Two rows of zeros agree."""
    found, true = found.flatten(1).double(), true.flatten(1).double()
    distances = (found - true).norm(dim=1)
    return torch.where(distances == 0, 0, distances / true.norm(dim=1))
