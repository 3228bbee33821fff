"""Measuring the candidate plans, and choosing among them."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gradsight.explain.autodiff.bprop import has_bprop
from gradsight.explain.backend.building import Build, build
from gradsight.explain.backend.engines import Engine
from gradsight.explain.backend.plans import FOLDED, PLAIN, Precision, Recipe, recipes
from gradsight.explain.backend.runner import Runner
from gradsight.explain.backend.yardstick import TOLERANCE, Yardstick, relative_errors

logger = logging.getLogger("gradsight")

_CLEAR_GAIN = 0.95  # A later candidate has to beat an earlier one by more than timing noise.
_TINY = 100_000  # Parameters. On a CPU, a smaller network spends its time in Python.
_BETTER_THAN_NOTHING = 1.0  # A map of zeros is 100% off.


@dataclass(frozen=True)
class Choice:
    """What calibration found. With no `batch_size`, the runner works one out from free memory."""

    recipe: Recipe
    error: float | None
    batch_size: int | None = None


@dataclass(frozen=True)
class _Trial:
    build: Build
    error: float
    cost: float


class Calibration:
    """Call within `exact_arithmetic`. `samples` are on the device of `original`."""

    def __init__(self, original: nn.Module, samples: Tensor, precision: Precision) -> None:
        self._original, self._samples, self._precision = original, samples, precision
        self._largest = Runner(original).batch_size(samples)
        self._limit = _BETTER_THAN_NOTHING if precision == "fast" else TOLERANCE

    def choose(self) -> tuple[Choice, Build]:
        """The fastest plan that passes its checks. The plain network needs to pass none."""
        plain, error = self._build(PLAIN), None
        with _dropping("the comparison with float64, and so every optimisation"):
            yardstick = Yardstick.in_float64(self._original, self._samples)
            found = Yardstick.of(self._original, self._samples).gradients
            error = float(relative_errors(found, yardstick.gradients).quantile(0.5))
        if error is None:
            return Choice(PLAIN, None), plain
        if error > TOLERANCE:
            logger.warning("The plain network's gradients are %.1f%% from float64.", 100 * error)
        if reason := _reason_to_stay_plain(self._original, self._samples):
            logger.info("Running the plain network: %s.", reason)
            return Choice(PLAIN, error), plain
        with _dropping("every optimisation"):
            best = self._race(_Trial(plain, error, self._cost(plain.engine, yardstick)), yardstick)
            size = self._best_batch_size(best.build.engine, yardstick)
            return Choice(best.build.recipe, best.error, size), best.build
        return Choice(PLAIN, error), plain

    def restore(self, choice: Choice) -> Build | None:
        """An earlier choice, if it still agrees with the plain network: its code may be new."""
        if choice.recipe == PLAIN:
            return self._build(PLAIN)
        if _reason_to_stay_plain(self._original, self._samples):
            return None
        with _dropping(f"the cached plan '{choice.recipe.name}'"):
            built = self._build(choice.recipe)
            # Float32 may be as far from float64 as the plan is, in another direction.
            limit = self._limit + TOLERANCE
            Yardstick.of(self._original, self._samples[:2]).check(built.engine, built.sizes, limit)
            return built
        return None

    def _race(self, plain: _Trial, yardstick: Yardstick) -> _Trial:
        best = plain
        for recipe in recipes(self._samples.device, self._precision):
            best = _faster(best, self._try_with_graphs(recipe, yardstick))
        if best is plain:  # Code that calls `view` on a feature map refuses channels-last.
            best = _faster(best, self._try_with_graphs(FOLDED, yardstick))
        if self._samples.is_cuda and best.build.recipe.forward != "float32":
            # Compiling takes a minute, and pays only where the products are already cheap.
            best = _faster(best, self._try(replace(best.build.recipe, compiled=True), yardstick))
        return best

    def _try_with_graphs(self, recipe: Recipe, yardstick: Yardstick) -> _Trial | None:
        trial = self._try(recipe, yardstick)
        if trial is None or not self._samples.is_cuda:
            return trial
        return _faster(trial, self._try(replace(recipe, graphs=True), yardstick))

    def _try(self, recipe: Recipe, yardstick: Yardstick) -> _Trial | None:
        with _dropping(f"the plan '{recipe.name}'"):
            built = self._build(recipe)
            limit = TOLERANCE if recipe.backward == "float32" else self._limit
            error = yardstick.check(built.engine, built.sizes, limit)
            return _Trial(built, error, self._cost(built.engine, yardstick))
        return None

    def _build(self, recipe: Recipe) -> Build:
        return build(recipe, self._original, self._samples, self._largest)

    def _cost(self, engine: Engine, yardstick: Yardstick) -> float:
        """On a GPU, one image and a full batch have different bottlenecks, and count equally."""
        sizes = [1, self._largest] if self._samples.is_cuda else [1]
        return math.prod(seconds(engine, *yardstick.batch(size), repeats=3) for size in sizes)

    def _best_batch_size(self, engine: Engine, yardstick: Yardstick) -> int | None:
        """On a CPU, batches gain until their activations leave the cache. Ties go to the larger."""
        if self._samples.is_cuda:
            return None
        sizes = {max(1, self._largest // share) for share in (1, 2, 4)}
        each = {n: seconds(engine, *yardstick.batch(n), repeats=2) / n for n in sorted(sizes)}
        return max(size for size in sizes if _CLEAR_GAIN * each[size] <= min(each.values()))


def seconds(engine: Engine, images: Tensor, cotangents: Tensor, repeats: int) -> float:
    """The quickest of some gradients, since other work on the machine only ever adds time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        logits, pull = engine.record(images)
        pull(cotangents.view_as(logits))[0, 0, 0, 0].item()  # Waits for the device.
        times.append(time.perf_counter() - start)
        del pull
    return min(times)


def _faster(best: _Trial, other: _Trial | None) -> _Trial:
    return other if other is not None and other.cost < _CLEAR_GAIN * best.cost else best


def _reason_to_stay_plain(network: nn.Module, samples: Tensor) -> str | None:
    if samples.dtype != torch.float32:
        return f"its weights are {samples.dtype}"
    if samples.is_cpu and sum(weight.numel() for weight in network.parameters()) < _TINY:
        return "it is too small to gain"
    for layer in network.modules():
        hooks = (layer._forward_hooks, layer._forward_pre_hooks)
        if any((*hooks, layer._backward_hooks, layer._backward_pre_hooks)) or has_bprop(layer):
            return "it has hooks or a bprop, which a rewritten copy could miss"
        if isinstance(layer, torch.jit.ScriptModule):
            return "TorchScript cannot be traced"
    return None


@contextmanager
def _dropping(what: str) -> Iterator[None]:
    """The network is anyone's code and the kernels are any torch's, so any error is possible."""
    try:
        yield
    except Exception as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        logger.info("Dropped %s: %s", what, reason)
