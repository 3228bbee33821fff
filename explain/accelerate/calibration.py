"""Measuring the candidate plans, and choosing among them."""

import gc
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from statistics import geometric_mean

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.building import Build, build
from gradsight.explain.accelerate.engines import Engine
from gradsight.explain.accelerate.known_gradients import (
    TOLERANCE,
    KnownGradients,
    check_further_inputs,
    relative_errors,
)
from gradsight.explain.accelerate.plans import (
    CHANNELS_LAST,
    FOLDED,
    PLAIN,
    Precision,
    Recipe,
    has_bfloat16,
    recipes,
)
from gradsight.explain.accelerate.replay.winograd import suits_weight
from gradsight.explain.accelerate.trace import trace
from gradsight.explain.autodiff.bprop import has_bprop
from gradsight.explain.axes import is_volume
from gradsight.explain.backend.devices import is_out_of_memory
from gradsight.explain.backend.further import further_of
from gradsight.explain.backend.readout import Readout
from gradsight.explain.backend.runner import Runner
from gradsight.explain.state import exact_step

logger = logging.getLogger("gradsight")

_TIMING_ROUNDS = 3
_LEAST_SECONDS = 1e-6  # A coarse clock may show no time at all.
# To replace the best candidate so far, another may take at most this share of its time. A smaller
# gain could be timing noise.
_WINNING_SHARE = 0.95
_TIED_SHARE = 1.02
_LOSING_SHARE = 1.1
# A timing round that is won by this much more is no noise, and ends the race.
_CLEAR_MARGIN = 0.8
# A bfloat16 forward pass has to save this much, to be worth its memory and its rounding.
_ROUNDED_SHARE = 0.85
#: Ends the name of a plan that has a second form, with a bfloat16 forward pass.
BY_METHOD = "; bfloat16 forward where a method allows"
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
    rounds: bool = False  #: Whether the recipe's form with a bfloat16 forward pass is faster.

    @property
    def rounded(self) -> Recipe | None:
        return _in_bfloat16(self.recipe) if self.rounds else None

    @property
    def name(self) -> str:
        return self.recipe.name + (BY_METHOD if self.rounds else "")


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
        runner = Runner(original)
        self._traits, self._max_batch_size = runner.traits, runner.batch_size(samples)
        # For each recipe, batch size and kind of pass that has run, nothing needs warming up.
        self._warm: set[tuple[Recipe, int, bool]] = set()
        self._ratios: dict[tuple[Recipe, Recipe, int, bool, int], float] = {}
        # Whether every image is asked the same, with no question or further inputs of its own.
        self._is_fixed = not (isinstance(original, Readout) or runner.further)
        self._limit = _FAST_TOLERANCE if precision == "fast" else TOLERANCE

    def choose(self) -> tuple[ChosenRecipe, Build]:
        """The fastest plan that passes its checks. The plain network is always allowed."""
        plain, error = self._build(PLAIN), None
        reason = reason_to_stay_plain(self._original, self._samples.device)
        if is_volume(self._samples) and not self._samples.is_cpu:
            reason = "on a GPU only flat images have plans"
        if reason and (isinstance(self._original, Readout) or is_volume(self._samples)):
            logger.info("Running the plain network: %s.", reason)
            return ChosenRecipe(PLAIN, None), plain
        if is_volume(self._samples):
            return self._for_volumes(plain)
        with self._dropped_on_error("the comparison with float64, and so every optimisation"):
            known = KnownGradients.in_float64(self._original, self._samples)
            found = KnownGradients.of(self._original, self._samples).gradients
            error = float(relative_errors(found, known.gradients).quantile(0.5))
        if error is None:
            return ChosenRecipe(PLAIN, None), plain
        if error > TOLERANCE:
            logger.warning("The plain network's gradients are %.1f%% from float64.", 100 * error)
        if reason:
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
            size = None if self._samples.is_cuda else self._batch_size
            rounds = self._gains_by_rounding(best.build, known)
            return ChosenRecipe(recipe, best.error, size, rounds), best.build
        return ChosenRecipe(PLAIN, error), plain

    def restore(self, choice: ChosenRecipe) -> Build | None:
        """Rebuild a cached choice, or return None if it no longer agrees with the plain network.

        The network's code or its weights may have changed since the choice was made.
        """
        is_narrow = choice.rounds or choice.recipe.backward != "float32"
        if is_narrow and self._precision == "exact":
            return None
        if choice.recipe == PLAIN:
            return self._build(PLAIN)
        if reason_to_stay_plain(self._original, self._samples.device):
            return None
        with exact_step(), self._dropped_on_error(f"the cached plan '{choice.recipe.name}'"):
            built = self._build(choice.recipe)
            # The gradients here are in float32, which has an error of its own. That is at most
            # about the plan's.
            limit = max(self._limit, 2 * (choice.error or 0))
            KnownGradients.of(self._original, self._samples[:2]).check(
                built.engine, built.sizes, limit, singly=self._traits.singly
            )
            return built
        return None

    def _for_volumes(self, plain: Build) -> tuple[ChosenRecipe, Build]:
        """Try the one recipe that 3D convolutions have, against the plain network in float32.

        In float64, torch would unfold each layer's input into a matrix of many gigabytes.
        """
        with self._dropped_on_error("every optimisation"):
            known = KnownGradients.of(self._original, self._samples[:2])
            best = self._better_of(None, CHANNELS_LAST, known)
            if best and self._beats_plain(best.build, plain, known):
                return ChosenRecipe(CHANNELS_LAST, None, self._batch_size), best.build
        return ChosenRecipe(PLAIN, None), plain

    def _fastest(self, plain: _Candidate, known: KnownGradients) -> _Candidate:
        """The fastest correct candidate.

        Recipes are tried with the likeliest winner first, and a later one must be clearly faster,
        so that timing noise does not change the choice.
        """
        best = None
        for recipe in filter(self._suits, recipes(self._samples.device, self._precision)):
            best = self._better_of(best, recipe, known)
        # Code that calls `view` on a feature map fails with channels-last, so fall back on folding
        # alone.
        if (best := best or self._better_of(None, FOLDED, known)) is None:
            return plain
        if self._samples.is_cuda and best.build.recipe.forward != "float32":
            # Compiling takes a minute, and pays off only once 16-bit types have made the matrix
            # products cheap.
            best = self._better_of(best, replace(best.build.recipe, compiled=True), known) or best
        return best if self._beats_plain(best.build, plain.build, known) else plain

    def _suits(self, recipe: Recipe) -> bool:
        """Whether the recipe can serve this network's task, and has layers to work on.

        Another task's question is put to the optimised copy itself, which must then give float32.
        """
        if recipe.winograd:
            sizes_vary = self._traits.trial_size is not None  # Such a network is not replayed.
            return not sizes_vary and any(map(suits_weight, self._original.parameters()))
        return recipe.forward == "float32" or self._is_fixed

    def _beats_leader(self, own: Build, leader: Build, known: KnownGradients) -> bool:
        """On a CPU a full batch is slow to time, so a clear loser on one image is spared that."""
        is_screened = self._samples.is_cpu and len(self._sizes) > 1
        # Winograd's form gains least on one image, so a rival has to win there too.
        share = _WINNING_SHARE if leader.recipe.winograd else _LOSING_SHARE
        if is_screened and not self._takes_at_most(share, own, leader, known, [1]):
            return False
        return self._takes_at_most(_WINNING_SHARE, own, leader, known, self._sizes)

    def _beats_plain(self, own: Build, plain: Build, known: KnownGradients) -> bool:
        """Whether `own` wins over all, and on a CPU loses at no batch size or kind of pass."""
        if self._samples.is_cuda:
            return not self._takes_at_most(1 / _WINNING_SHARE, plain, own, known, self._sizes)
        races = partial(self._takes_at_most, own=own, rival=plain, known=known, rounds_to_lose=2)
        # Passes with no gradient do not use a 16-bit forward pass.
        kinds = [True, False] if own.recipe.forward == "float32" else [True]
        return races(_WINNING_SHARE, sizes=self._sizes) and all(
            races(_TIED_SHARE, sizes=[size], gradient=gradient)
            for gradient, size in product(kinds, self._sizes)
        )

    def _gains_by_rounding(self, best: Build, known: KnownGradients) -> bool:
        """Whether a bfloat16 forward pass is faster. Each method's limit is checked separately."""
        is_wanted = self._is_fixed and self._samples.is_cpu and self._precision != "exact"
        if best.recipe == PLAIN or not (is_wanted and has_bfloat16(self._samples.device)):
            return False
        with self._dropped_on_error("the bfloat16 forward pass"):
            own, sizes = self._build(_in_bfloat16(best.recipe)), [self._batch_size]
            return own.recipe == best.recipe or self._takes_at_most(
                _ROUNDED_SHARE, own, best, known, sizes, gradient=False, rounds_to_lose=2
            )
        return False

    def _better_of(
        self, best: _Candidate | None, recipe: Recipe, known: KnownGradients
    ) -> _Candidate | None:
        """A candidate for `recipe` if it is faster than `best` and correct, or else `best`."""
        for graphs in self._graphs:
            variant = replace(recipe, graphs=graphs)
            with self._dropped_on_error(f"the plan '{variant.name}'"):
                built = self._build(variant)
                if best and not self._beats_leader(built, best.build, known):
                    return best
                return self._checked(built, known)
        return best

    def _checked(self, built: Build, known: KnownGradients) -> _Candidate:
        limit = TOLERANCE if built.recipe.backward == "float32" else self._limit
        with exact_step():
            error = known.check(built.engine, built.sizes, limit, singly=self._traits.singly)
        return _Candidate(built, error)

    def _build(self, recipe: Recipe) -> Build:
        with exact_step():
            built = build(recipe, self._original, self._samples, self._max_batch_size)
            if recipe != PLAIN and further_of(self._original):
                check_further_inputs(built.network, self._original, self._samples[:1])
            return built

    def _takes_at_most(
        self,
        share: float,
        own: Build,
        rival: Build,
        known: KnownGradients,
        sizes: Sequence[int],
        *,
        gradient: bool = True,
        rounds_to_lose: int = 1,
    ) -> bool:
        """Whether `own` takes at most `share` of the rival's time, on batches of these sizes.

        The two are timed in turns, and each size has the same weight. `own` fails once it has lost
        `rounds_to_lose` rounds.
        """
        lost = 0
        for number in range(_TIMING_ROUNDS):
            ratio = geometric_mean(
                self._ratio(own, rival, known.batch(size), gradient, number) for size in sizes
            )
            lost += ratio > share
            if lost == rounds_to_lose or ratio <= _CLEAR_MARGIN * share:
                break
        return lost < rounds_to_lose

    def _ratio(
        self, own: Build, rival: Build, batch: tuple[Tensor, Tensor], gradient: bool, number: int
    ) -> float:
        """`own`'s time over the rival's in the round of this number. No round is timed twice."""
        images, cotangents = batch[0], batch[1] if gradient else None
        if (key := (own.recipe, rival.recipe, len(images), gradient, number)) not in self._ratios:
            with exact_step():
                for built in (own, rival):
                    # Warm up, because the first pass chooses kernels and packs weights.
                    if (case := (built.recipe, len(images), gradient)) not in self._warm:
                        self._warm.add(case)
                        time_pass(built.engine, images, cotangents)
                seconds = time_pass(own.engine, images, cotangents)
                self._ratios[key] = seconds / time_pass(rival.engine, images, cotangents)
        return self._ratios[key]

    @property
    def _sizes(self) -> list[int]:
        """One image and a full batch. They have different bottlenecks."""
        return sorted({1, self._batch_size})

    @cached_property
    def _batch_size(self) -> int:
        if self._samples.is_cuda:
            return self._max_batch_size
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


def time_pass(engine: Engine, images: Tensor, cotangents: Tensor | None) -> float:
    """The seconds that a forward pass takes, and with `cotangents` a backward pass too.

    On a CPU it is this thread's time, which other work on the machine does not lengthen.
    """
    clock = time.thread_time if images.is_cpu else time.perf_counter
    start = clock()
    if cotangents is None:
        engine.logits(images)
    else:
        logits, pull = engine.record(images)
        pull(cotangents.view_as(logits)).flatten()[0].item()  # Waits for the device.
    return max(clock() - start, _LEAST_SECONDS)


def _in_bfloat16(recipe: Recipe) -> Recipe:
    return replace(recipe, forward="bfloat16", backward="bfloat16", compiled=False)


def reason_to_stay_plain(network: nn.Module, device: torch.device) -> str | None:
    """Say why no plan is worth trying, as far as that shows without running the network."""
    dtype = Runner(network).place(torch.empty(0)).dtype
    if dtype != torch.float32:
        return f"its weights are {dtype}"
    if further_of(network) and device.type != "cpu":
        return "on a GPU a plan would fix the values of its further inputs"
    if isinstance(network, Readout) and device.type != "cpu":
        return "on a GPU only classifiers have plans"
    size = sum(weight.numel() for weight in network.parameters())
    if device.type == "cpu" and size < _MIN_PARAMETERS:
        return "it is too small to gain"
    for layer in network.modules():
        hooks = (layer._forward_hooks, layer._forward_pre_hooks)
        if any((*hooks, layer._backward_hooks, layer._backward_pre_hooks)) or has_bprop(layer):
            return "it has hooks or a bprop, which a rewritten copy could miss"
        if isinstance(layer, torch.jit.ScriptModule):
            return "TorchScript cannot be traced"
    return None
