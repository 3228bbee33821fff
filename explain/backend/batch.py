"""A few images and the passes run on them so far, so that no pass is run twice."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradsight.explain.backend.further import Further
from gradsight.explain.backend.probes import AT_INPUT, Probe, Recording
from gradsight.explain.backend.runner import Runner
from gradsight.explain.state import allow_interrupt

_T = TypeVar("_T")
#: One image's worth of noise: the image's row, followed by the noise's purpose.
Draw = tuple[int, *tuple[object, ...]]


class Batch:
    """Images that fit in one pass. Methods and benchmarks given the same batch share its passes.

    `keys` name the images for seeding, and default to a hash of each one's content. A perturbed
    copy that is given the clean image's key draws the same noise as the clean image.

    A method or a benchmark runs the network only through these members:

    - `inputs` are the normalised images, `logits()` their (N, K) logits, and `gradient(weights)`
      the input gradient of `(weights * logits).sum(1)`.
    - `normal(row, seed, ...)` and `uniform(row, seed, ...)` give noise that depends on that image
      and those arguments alone, so no result depends on the batch or the worker.
    - `Batch(batch.runner, altered)` is a batch of altered images, and `batch.runner.in_chunks`
      keeps many of those within memory.
    """

    def __init__(self, runner: Runner, inputs: Tensor, keys: Sequence[str] | None = None) -> None:
        self.runner = runner
        self.inputs = runner.place(inputs)
        self._given, self._keys = inputs, keys
        self._logits: Tensor | None = None
        # Only the latest recording is kept, because each holds all of a pass's activations.
        self._recorded: tuple[Probe, Recording] | None = None
        self._activations: dict[Probe, Tensor | None] = {}
        self._gradients: list[tuple[Probe, Tensor, Tensor]] = []
        self._shared: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.inputs)

    def logits(self, probe: Probe | None = None) -> Tensor:
        """The (N, K) logits. If a pass must be run for them, it is recorded for `probe`."""
        if self._logits is None:
            quantity = self.runner.quantity
            if quantity and not quantity.is_settled and not getattr(probe, "one_pass", False):
                probe = None  # It might run other images first, as DeepLIFT runs its baseline.
            self._logits = self._record(probe).logits if probe else self.runner.logits(self.inputs)
        return self._logits

    def exact_logits(self) -> Tensor:
        """Logits with the same rounding as `runner.logits`, so that the two can be subtracted."""
        if not self.runner.rounds_recordings:
            return self.logits()
        return self.shared("exact logits", lambda: self.runner.logits(self.inputs))

    def gradient(self, weights: Tensor, probe: Probe = AT_INPUT) -> Tensor:
        for known_probe, known_weights, gradient in self._gradients:
            if known_probe == probe and torch.equal(known_weights, weights):
                return gradient
        gradient = self._record(probe).gradient(weights)
        self._gradients.append((probe, weights, gradient))
        return gradient

    def further_gradients(self, weights: Tensor) -> Further | None:
        """The gradient at each further input, if the latest recording can give it."""
        pull = self._recorded[1].further_gradients if self._recorded else None
        return pull(weights) if pull else None

    def activation(self, probe: Probe) -> Tensor:
        """The tensor at which `probe` reads its gradient."""
        if probe not in self._activations:
            self._record(probe)
        activation = self._activations[probe]
        return self.inputs if activation is None else activation

    def shared(self, key: Hashable, compute: Callable[[], _T]) -> _T:
        """Compute a small result once for `key`, for every method or benchmark that needs it."""
        if key not in self._shared:
            self._shared[key] = compute()
        result: _T = self._shared[key]
        return result

    def release(self) -> None:
        """Free the recorded pass, and keep the results."""
        self._recorded = None

    def subset(self, rows: list[int]) -> "Batch":
        """A batch of these rows. It reuses the recording if that is cheaper than a new pass."""
        if rows == list(range(len(self))):
            return self
        part = Batch(self.runner, self.inputs[rows], [self.keys[row] for row in rows])
        part._logits = None if self._logits is None else self._logits[rows]
        if self._recorded is not None and 2 * len(rows) >= len(self):
            part._keep(self._recorded[0], _rows_of(self._recorded[1], rows))
        return part

    @cached_property
    def keys(self) -> Sequence[str]:
        if self._keys is not None:
            return self._keys
        images = self._given.detach().cpu().float().contiguous().numpy()
        return [hashlib.sha256(image.data).hexdigest() for image in images]

    def generator(self, row: int, *purpose: object) -> torch.Generator:
        """A random generator whose seed depends only on the image's key and on `purpose`.

        It is on the CPU, because each kind of device has its own stream of numbers.
        """
        digest = hashlib.sha256(repr((self.keys[row], *purpose)).encode()).digest()
        return torch.Generator("cpu").manual_seed(int.from_bytes(digest[:7]))

    def normal(self, row: int, *purpose: object) -> Tensor:
        """Standard normal noise in the shape of one image."""
        return self.normal_stack([(row, *purpose)])[0]

    def uniform(self, row: int, *purpose: object) -> Tensor:
        """Noise between -1 and 1 in the shape of one image."""
        return self.uniform_stack([(row, *purpose)])[0]

    def normal_stack(self, draws: Sequence[Draw]) -> Tensor:
        """`normal` for each of `draws`, stacked."""
        return self._noise(draws, lambda blank, source: blank.normal_(generator=source))

    def uniform_stack(self, draws: Sequence[Draw]) -> Tensor:
        """`uniform` for each of `draws`, stacked."""
        return self._noise(draws, lambda blank, source: blank.uniform_(-1, 1, generator=source))

    def _noise(
        self, draws: Sequence[Draw], fill: Callable[[Tensor, torch.Generator], Tensor]
    ) -> Tensor:
        """Noise is drawn on the CPU, so that a map does not depend on the device that made it."""
        like, sources = self.inputs, [self.generator(*draw) for draw in draws]
        # Contiguous, so that the input's memory layout does not change which pixel gets which draw.
        shape = (len(draws), *like.shape[1:])
        with torch.inference_mode(False):  # Other threads could not write to an inference tensor.
            noise = torch.empty(shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
        if like.is_cpu or len(draws) == 1:
            list(map(fill, noise, sources))
        else:  # One core draws more slowly than a GPU runs the network.
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(fill, noise, sources))
        return noise.to(like.device, non_blocking=like.is_cuda)

    def _record(self, probe: Probe) -> Recording:
        if self._recorded is not None and self._recorded[0] == probe:
            return self._recorded[1]
        self.release()
        allow_interrupt()
        return self._keep(probe, probe.record(self.runner, self.inputs))

    def _keep(self, probe: Probe, recording: Recording) -> Recording:
        self._recorded = probe, recording
        self._activations[probe] = recording.activation
        if self._logits is None:
            self._logits = recording.logits
        return recording


def _rows_of(whole: Recording, rows: list[int]) -> Recording:
    def gradient(weights: Tensor) -> Tensor:
        padded = torch.zeros_like(whole.logits)
        padded[rows] = weights
        return whole.gradient(padded)[rows]

    activation = None if whole.activation is None else whole.activation[rows]
    return Recording(whole.logits[rows], gradient, activation)


def check_images(inputs: Tensor) -> None:
    if not isinstance(inputs, Tensor):
        raise TypeError(f"inputs must be a torch.Tensor, not a {type(inputs).__name__}")
    if inputs.ndim not in (4, 5) or not inputs.numel():
        raise ValueError(
            "inputs must have shape (N, C, H, W), or (N, C, D, H, W) for volumes and clips, not "
            f"{tuple(inputs.shape)}"
        )
    if not inputs.is_floating_point():
        raise TypeError(f"inputs must be normalised floating-point images, not {inputs.dtype}")
