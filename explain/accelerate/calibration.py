"""Measuring the candidate plans, and choosing among them."""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import geometric_mean

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.building import Build, build
from gradsight.explain.accelerate.engines import Engine
from gradsight.explain.accelerate.known_gradients import TOLERANCE, KnownGradients, relative_errors
from gradsight.explain.accelerate.plans import FOLDED, PLAIN, Precision, Recipe, recipes
from gradsight.explain.accelerate.trace import trace
from gradsight.explain.autodiff.bprop import has_bprop
from gradsight.explain.backend.devices import is_out_of_memory
from gradsight.explain.backend.runner import Runner
from gradsight.explain.state import exact_step

logger = logging.getLogger("gradsight")

_TIMING_ROUNDS = 3
# To replace the best candidate so far, another may take at most this share of its time. A smaller
# gain could be timing noise.
_WINNING_SHARE = 0.95
# On a CPU, a batch slows down once one of its activations is larger than this: it no longer fits in
# the cache, and allocating it causes page faults.
_CACHE_BYTES = 16 * 2**20
# On a CPU, a smaller network spends its time in Python, which no plan speeds up.
_MIN_PARAMETERS = 100_000
# With precision="fast", a gradient need only be closer to the truth than all zeros are.
_FAST_TOLERANCE = 1.0


@dataclass(frozen=True)
class ChosenRecipe:
    """The recipe that calibration chose.

    Without a `batch_size`, the runner derives one from free memory.
    """

    recipe: Recipe
    error: float | None
    batch_size: int | None = None


@dataclass(frozen=True)
class _Candidate:
    build: Build
    error: float


class Calibration:
    """Times and checks the candidate plans for one network.

    `samples` are on the device of `original`. It works in steps, so that a server can answer
    requests between them.
    """

    def __init__(
        self, original: nn.Module, samples: Tensor, precision: Precision, cuda_graphs: bool
    ) -> None:
        self.was_short_of_memory = False  #: If so, a plan may have lost for that reason alone.
        self._graphs = [True, False] if cuda_graphs and samples.is_cuda else [False]
        self._original, self._samples, self._precision = original, samples, precision
        self._max_batch_size = Runner(original).batch_size(samples)
        self._limit = _FAST_TOLERANCE if precision == "fast" else TOLERANCE

    def choose(self) -> tuple[ChosenRecipe, Build]:
        """The fastest plan that passes its checks. The plain network is always allowed."""
        plain, error = self._build(PLAIN), None
        with self._dropped_on_error("the comparison with float64, and so every optimisation"):
            known = KnownGradients.in_float64(self._original, self._samples)
            found = KnownGradients.of(self._original, self._samples).gradients
            error = float(relative_errors(found, known.gradients).quantile(0.5))
        if error is None:
            return ChosenRecipe(PLAIN, None), plain
        if error > TOLERANCE:
            logger.warning("The plain network's gradients are %.1f%% from float64.", 100 * error)
        if reason := _reason_to_stay_plain(self._original, self._samples):
            logger.info("Running the plain network: %s.", reason)
            return ChosenRecipe(PLAIN, error), plain
        with self._dropped_on_error("every optimisation"):
            best = self._fastest(_Candidate(plain, error), known)
            if (recipe := best.build.recipe).graphs:
                # Destroying a CUDA graph can free memory that another graph uses. So the winner is
                # built and checked again once every candidate, itself included, is gone.
                del best
                gc.collect()
                torch.cuda.empty_cache()
                best = self._checked(self._build(recipe), known)
            return ChosenRecipe(recipe, best.error, self._batch_size()), best.build
        return ChosenRecipe(PLAIN, error), plain

    def restore(self, choice: ChosenRecipe) -> Build | None:
        """Rebuild a cached choice, or return None if it no longer agrees with the plain network.

        The network's code may have changed since the choice was made.
        """
        if choice.recipe == PLAIN:
            return self._build(PLAIN)
        if _reason_to_stay_plain(self._original, self._samples):
            return None
        with exact_step(), self._dropped_on_error(f"the cached plan '{choice.recipe.name}'"):
            built = self._build(choice.recipe)
            # The gradients here are in float32, which has an error of its own, so allow for both
            # errors.
            limit = self._limit + TOLERANCE
            KnownGradients.of(self._original, self._samples[:2]).check(
                built.engine, built.sizes, limit
            )
            return built
        return None

    def _fastest(self, plain: _Candidate, known: KnownGradients) -> _Candidate:
        """The fastest correct candidate.

        Recipes are tried with the likeliest winner first, and a later one must be clearly faster,
        so that timing noise does not change the choice.
        """
        best = None
        for recipe in recipes(self._samples.device, self._precision):
            best = self._better_of(best, recipe, known)
        # Code that calls `view` on a feature map fails with channels-last, so fall back on folding
        # alone.
        if (best := best or self._better_of(None, FOLDED, known)) is None:
            return plain
        if self._samples.is_cuda and best.build.recipe.forward != "float32":
            # Compiling takes a minute, and pays off only once 16-bit types have made the matrix
            # products cheap.
            best = self._better_of(best, replace(best.build.recipe, compiled=True), known) or best
        as_fast = self._takes_at_most(1 / _WINNING_SHARE, plain.build, best.build, known)
        return plain if as_fast else best

    def _better_of(
        self, best: _Candidate | None, recipe: Recipe, known: KnownGradients
    ) -> _Candidate | None:
        """A candidate for `recipe` if it is faster than `best` and correct, or else `best`."""
        for graphs in self._graphs:
            variant = replace(recipe, graphs=graphs)
            with self._dropped_on_error(f"the plan '{variant.name}'"):
                built = self._build(variant)
                if best and not self._takes_at_most(_WINNING_SHARE, built, best.build, known):
                    return best
                return self._checked(built, known)
        return best

    def _checked(self, built: Build, known: KnownGradients) -> _Candidate:
        limit = TOLERANCE if built.recipe.backward == "float32" else self._limit
        with exact_step():
            return _Candidate(built, known.check(built.engine, built.sizes, limit))

    def _build(self, recipe: Recipe) -> Build:
        with exact_step():
            return build(recipe, self._original, self._samples, self._max_batch_size)

    def _takes_at_most(self, share: float, own: Build, rival: Build, known: KnownGradients) -> bool:
        """Whether `own` takes at most `share` of the rival's time, in every timing round.

        On a GPU one image and a full batch have different bottlenecks, so both are timed and
        weighted equally.
        """
        batches = [
            known.batch(n) for n in ([1, self._max_batch_size] if self._samples.is_cuda else [1])
        ]
        with exact_step():
            for batch in batches:
                # Warm up, because the first pass chooses kernels and packs weights.
                time_pass(own.engine, *batch)
            return all(
                geometric_mean(
                    time_pass(own.engine, *b) / time_pass(rival.engine, *b) for b in batches
                )
                <= share
                for _ in range(_TIMING_ROUNDS)
            )

    def _batch_size(self) -> int | None:
        if self._samples.is_cuda:
            return None
        with exact_step():
            largest = trace(self._original, self._samples[:1]).largest_bytes
        return max(1, min(self._max_batch_size, _CACHE_BYTES // largest))

    @contextmanager
    def _dropped_on_error(self, what: str) -> Iterator[None]:
        """Log any error in the block as the reason for dropping `what`, and carry on.

        The block runs the user's network on many kinds of kernel, so any type of error is possible.
        """
        try:
            yield
        except Exception as error:
            self.was_short_of_memory |= (short := is_out_of_memory(error))
            reason = str(error).partition("\n")[0] or type(error).__name__
            logger.log(logging.WARNING if short else logging.INFO, "Dropped %s: %s", what, reason)


def time_pass(engine: Engine, images: Tensor, cotangents: Tensor) -> float:
    """The seconds that one forward and one backward pass take."""
    start = time.perf_counter()
    logits, pull = engine.record(images)
    pull(cotangents.view_as(logits))[0, 0, 0, 0].item()  # Waits for the device.
    return time.perf_counter() - start


def _reason_to_stay_plain(network: nn.Module, samples: Tensor) -> str | None:
    if samples.dtype != torch.float32:
        return f"its weights are {samples.dtype}"
    if samples.is_cpu and sum(weight.numel() for weight in network.parameters()) < _MIN_PARAMETERS:
        return "it is too small to gain"
    for layer in network.modules():
        hooks = (layer._forward_hooks, layer._forward_pre_hooks)
        if any((*hooks, layer._backward_hooks, layer._backward_pre_hooks)) or has_bprop(layer):
            return "it has hooks or a bprop, which a rewritten copy could miss"
        if isinstance(layer, torch.jit.ScriptModule):
            return "TorchScript cannot be traced"
    return None
