"""Running one network: where its inputs go, and how many go at a time."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradsight.explain.autodiff.class_gradients import logits_of
from gradsight.explain.backend.changes import ChangeWatch
from gradsight.explain.backend.devices import is_out_of_memory
from gradsight.explain.backend.further import Further, WithInputs, further_of, rebound, rows_of
from gradsight.explain.backend.readout import Quantity, Readout, Traits
from gradsight.explain.backend.wrapper import Wrapper
from gradsight.explain.state import allow_interrupt, evaluating

_T = TypeVar("_T")

# Activations grow with the input's area, so a batch is bounded in pixels, and a voxel counts as
# one. On a CPU, larger batches leave the cache and get slower. An image of 224 px takes up to
# 300 MB on the common networks.
_IMAGE = 224 * 224
_CPU_IMAGES = 8
_MOST_IMAGES = 64
_BYTES_AN_IMAGE = 300e6
# Memory may be short only for a while, so batches try to grow again after this many have fitted.
_BATCHES_BEFORE_GROWING = 8


@dataclass(frozen=True)
class Rounded:
    """A runner with a bfloat16 forward pass, and the pictures on which to measure its errors."""

    runner: "Runner"
    samples: Tensor


class Runner:
    """Runs a network in batches that fit in memory, and caches facts about its structure.

    `original` is the network as its author wrote it, for methods that look inside. It differs from
    `network` only after `accelerate`.
    """

    def __init__(self, network: nn.Module, original: nn.Module | None = None) -> None:
        self.network = network
        self.original = network if original is None else original
        #: The values that `forward` gets beside the images, if it takes any.
        self.further = further_of(self.original)
        # The most pixels in one pass. With None, the device's free memory decides.
        self.max_pixels: int | None = 1 if self.traits.singly else None
        self._pixels_that_fit = 0
        self._pixels_while_short: int | None = None  # Set once memory has run out.
        self._batches_that_fitted = 0
        # Whether a recorded pass gives less precise logits than the `logits` method does.
        self.rounds_recordings = False
        self._facts: dict[Hashable, Any] = {}
        #: What `study` has found. Runners of one unchanged network may share it.
        self.studies: dict[Hashable, Any] = {}
        #: For a partly randomised copy, the original's layers whose outputs it can reuse.
        self.reused_layers: list[nn.Module] = []
        self._asked_of: Runner | None = None
        #: Set to False by whoever knows that the network stays as it is, to spare the checks.
        self.may_change = True
        self._watch: ChangeWatch | None = None  # It starts when the first fact is found.

    @staticmethod
    def of(network: nn.Module) -> "Runner":
        """The runner that `network` owns, or else a new one."""
        if not isinstance(network, nn.Module):
            raise TypeError(f"network must be a torch.nn.Module, not a {type(network).__name__}")
        if isinstance(network, RunnerOwner):
            return network.runner
        return Runner(network)

    @property
    def whole(self) -> "Runner":
        """The runner that this one was made from by `asking` or `given`, or else this one."""
        return self._asked_of or self

    @property
    def quantity(self) -> Quantity | None:
        """What the network's numbers are, unless they are a classifier's logits."""
        return self.original.quantity if isinstance(self.original, Readout) else None

    @property
    def traits(self) -> Traits:
        return self.original.traits if isinstance(self.original, Readout) else Traits()

    def asking(self, quantity: Quantity) -> "Runner":
        """A runner for another quantity of the same network. It shares the structure's facts."""
        asked = self._reading(quantity)
        asked._asked_of, asked.max_pixels = self.whole, self.whole.max_pixels
        asked.reused_layers = self.reused_layers
        return asked

    def given(self, further: Further) -> "Runner":
        """A runner for one image and its altered copies, with that image's further inputs."""
        if not further:
            return self
        bound = self._binding(further)
        bound._asked_of, bound.max_pixels = self.whole, self.whole.max_pixels
        bound.reused_layers = self.reused_layers
        return bound

    def for_each(self, further: Mapping[str, Any], count: int) -> list["Runner"]:
        """A runner for each of `count` images, given further inputs with a row for each."""
        rows, whole = rows_of(further, count, self.further), self
        if not self.further:  # The structure is studied with the first image's values.
            self.notice_changes()
            first = {name: values.clone() for name, values in rows[0].items()}
            key = "further", *((name, x.shape, x.dtype) for name, x in first.items())
            whole = self.remember(key, lambda: Runner(WithInputs(self.original, first)))
            whole.max_pixels = self.max_pixels
        return [whole.given(row) for row in rows]

    def moved(self, down: int, right: int, *, mirrored: bool) -> "Runner":
        """The runner for copies that are shifted and then mirrored, which moves what is asked."""
        if self.quantity is None:
            return self
        return self.asking(self.quantity.moved(down, right, mirrored=mirrored))

    def has_plan(self, inputs: Tensor) -> bool:
        """Whether an optimised form of the network runs these inputs."""
        return False

    def rounded(self, inputs: Tensor) -> Rounded | None:
        """A faster and less precise runner, if there is one. `rounding.py` says who may use it."""
        return None

    def with_layer(self, name: str, inputs: Tensor) -> nn.Module:
        """The fastest form of the network in which the named layer gives its original output."""
        return self.original

    def layered_network(self, inputs: Tensor) -> nn.Module | None:
        """The network with its optimisations and all its layers, if calling that is as fast."""
        return self.original

    def optimised_alike(self, network: nn.Module, inputs: Tensor) -> nn.Module:
        """A network of the same structure, with the optimisations of `layered_network`."""
        return network

    def place(self, inputs: Tensor) -> Tensor:
        """Move `inputs` to the network's device and type."""
        weight = self._any_weight()
        inputs = inputs.detach()
        if weight is None:
            return inputs
        if weight.is_cuda and inputs.is_cpu:
            # From pinned memory the copy does not hold up this thread. The caller may reuse theirs.
            pinned = torch.empty(inputs.shape, dtype=weight.dtype, pin_memory=True).copy_(inputs)
            return pinned.to(weight.device, non_blocking=True)
        return inputs.to(weight.device, weight.dtype)

    def notice_changes(self) -> None:
        """Forget what was found about the network, if it has changed since."""
        whole = self.whole
        if whole.may_change and whole._watch and whole._watch.has_changed(whole.original):
            whole._watch = None
            for known in (self._facts, whole._facts, whole.studies):
                known.clear()

    def remember(self, key: Hashable, find: Callable[[], _T]) -> _T:
        """Call `find` once for `key`, and cache the result. It is for facts about the network."""
        if key not in self._facts:
            self._facts[key] = find()
            self.whole._note_state()
        fact: _T = self._facts[key]
        return fact

    def study(
        self,
        key: Hashable,
        like: Tensor,
        find: Callable[["Runner", Tensor], _T],
        *,
        learnt: bool = False,
    ) -> _T:
        """Find and cache a fact about the structure, which is the same for every question.

        It is found once for each shape of input, or just once if the network has a `trial_size`.
        A `learnt` fact is one that training changes.
        """
        whole, like = self.whole, self.trial_input(like)
        if (key := (learnt, key, like.shape[1:])) not in whole.studies:
            whole.studies[key] = find(whole, like)
            whole._note_state()
        fact: _T = whole.studies[key]
        return fact

    def trial_input(self, like: Tensor) -> Tensor:
        """A tensor in the shape at which the structure is studied. Its values mean nothing."""
        size = self.traits.trial_size
        return like if size is None else like.new_zeros(1, like.shape[1], *size)

    def columns(self, output: Tensor, count: int) -> Tensor:
        """The network's output on `count` images as (N, K)."""
        return class_logits(output, count) if self.quantity is None else output

    def logits(self, inputs: Tensor) -> Tensor:
        """One forward pass, with nothing recorded."""
        allow_interrupt()
        with evaluating(self.network), torch.no_grad():
            return self.columns(logits_of(self.network(inputs.clone())), len(inputs))

    def logits_near(self, image: Tensor) -> Callable[[Tensor], Tensor]:
        """`logits`, for copies that each differ from this (C, H, W) image in one small window."""
        return self.logits

    def batch_size(self, like: Tensor) -> int:
        """How many images go in one pass, if each is as large as those of the batch `like`."""
        pixels = min(self._usual_pixels(), self._pixels_while_short or math.inf)
        return max(1, int(min(_MOST_IMAGES, pixels // math.prod(like.shape[2:]))))

    def in_chunks(
        self, total: int, like: Tensor, work: Callable[[range], _T], most: int | None = None
    ) -> Iterator[_T]:
        """Call `work` on `range(total)`, a batch at a time.

        Batches halve when memory runs out, and double again once several have fitted.
        """
        start = 0
        while start < total:
            size = min(self.batch_size(like), most or total, total - start)
            # Even out the batches (10 images as 5 and 5), because a small last batch is slow per
            # image.
            if like.is_cpu:
                size = math.ceil((total - start) / math.ceil((total - start) / size))
            try:
                result = work(range(start, start + size))
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self._pixels_while_short = size // 2 * math.prod(like.shape[2:])
                self._batches_that_fitted = 0
                continue
            self._batches_that_fitted += 1
            if self._batches_that_fitted % _BATCHES_BEFORE_GROWING == 0:
                self._grow()
            yield result
            start += size

    def _reading(self, quantity: Quantity) -> "Runner":
        assert isinstance(self.original, Readout)
        return Runner(self.original.of(quantity))

    def _binding(self, further: Further) -> "Runner":
        network = rebound(self.network, further)
        is_plain = self.network is self.original
        return Runner(network, None if is_plain else rebound(self.original, further))

    def _note_state(self) -> None:
        if self.may_change and self._watch is None:
            self._watch = ChangeWatch(self.original)

    def _usual_pixels(self) -> int:
        self._pixels_that_fit = self._pixels_that_fit or _IMAGE * self._images_that_fit()
        return self.max_pixels or self._pixels_that_fit

    def _grow(self) -> None:
        if self._pixels_that_fit < _IMAGE * _MOST_IMAGES:
            self._pixels_that_fit = max(self._pixels_that_fit, _IMAGE * self._images_that_fit())
        if self._pixels_while_short is not None:
            doubled = 2 * self._pixels_while_short
            self._pixels_while_short = doubled if doubled < self._usual_pixels() else None

    def _any_weight(self) -> Tensor | None:
        tensors = itertools.chain(self.original.parameters(), self.original.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), None)

    def _images_that_fit(self) -> int:
        weight = self._any_weight()
        if weight is None or not weight.is_cuda:
            return _CPU_IMAGES
        free, _ = torch.cuda.mem_get_info(weight.device)
        return max(1, min(_MOST_IMAGES, int(free / 2 / _BYTES_AN_IMAGE)))


class RunnerOwner(nn.Module):
    """A module that comes with the runner that its explainers must use."""

    runner: Runner


class BoundNetwork(Wrapper, RunnerOwner):
    """A runner's network as a module that owns that runner, for callers who pass only a module."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner.network)
        self.runner = runner

    def forward(self, images: Tensor) -> Any:
        return self.wrapped(images)


def structural(studies: dict[Any, Any]) -> dict[Hashable, Any]:
    """Those of a runner's `studies` that still hold after a training step."""
    return {key: fact for key, fact in studies.items() if not key[0]}


def class_logits(output: Tensor, count: int) -> Tensor:
    """One column a class. A single logit z stands for two classes, and becomes (-z, z)."""
    if output.ndim == 0 and count == 1:  # The network ends in `.squeeze()`.
        output = output.reshape(1)
    if count == 1 and output.ndim == 1:
        output = output[None]
    if output.shape[:1] != (count,) or math.prod(output.shape[2:]) != 1:
        raise ValueError(
            f"the network gave shape {tuple(output.shape)} for {count} images; "
            "a classifier gives (images, classes)"
        )
    logits = output.reshape(count, -1)
    return torch.cat([-logits, logits], dim=1) if logits.shape[1] == 1 else logits
