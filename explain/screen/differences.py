"""A network's input gradient against finite differences of its output, in float64."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from gradsight.explain.autodiff.class_gradients import ClassifierTape, logits_of
from gradsight.explain.autodiff.float64 import InFloat64, float64_copy
from gradsight.explain.screen.watcher import Unrounded
from gradsight.explain.state import evaluating, recording

# What rounding in float64 may add to a deep network's output, as a share of the largest one.
_ROUNDING = 1e-14
_JITTER = 1e-3  # As a share of the image's spread, which makes it far less than one gray level.


class Slopes:
    """The slopes of a seeded mixture of the outputs, at one (1, C, H, W) image.

    Building it costs a forward and a backward pass. With `unrounded`, a finite difference ignores
    the steps that rounding makes, and so sees a branch that has no gradient because of them.
    """

    def __init__(self, network: nn.Module, image: Tensor, *, unrounded: bool = False) -> None:
        # `InFloat64` widens weights as they are used, but it cannot see into TorchScript.
        scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in network.modules())
        self._network = float64_copy(network) if scripted else network
        self._image = image.detach().double()
        self._rounding = Unrounded() if unrounded else None
        self._generator = torch.Generator().manual_seed(0)
        with self._repeatably():
            tape = ClassifierTape(self._network, self._image)
        self._mixture = self._noise(tape.logits)
        with InFloat64():
            self.gradient = tape.gradient(self._mixture, last=True)
        self._value = float((tape.logits * self._mixture).sum())
        self._rounding_error = _ROUNDING * float((tape.logits * self._mixture).abs().sum())
        #: The gradient's length, which is the typical slope along a `random_direction`.
        self.size = float(self.gradient.norm())

    def random_direction(self) -> Tensor:
        return self._noise(self._image)

    def error(self, direction: Tensor, step: float) -> float:
        """A forward difference minus the gradient's slope. It costs one pass."""
        with evaluating(self._network), recording(), self._repeatably():
            moved = (self._image + step * direction).requires_grad_().clone()
            value = float((logits_of(self._network(moved)).detach() * self._mixture).sum())
        return (value - self._value) / step - float((self.gradient * direction).sum())

    def repeats(self) -> bool:
        """Whether a second pass gives the same output. Only torch's random draws are held fixed."""
        return abs(self.error(torch.zeros_like(self._image), 1.0)) <= self._rounding_error

    def noise(self, step: float) -> float:
        """How much of an `error` at this step may be rounding."""
        return self._rounding_error / abs(step)

    @contextmanager
    def _repeatably(self) -> Iterator[None]:
        rounding = self._rounding.rewound() if self._rounding else nullcontext()
        with seeded(self._image), InFloat64(), rounding:
            yield

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator, dtype=torch.float64).to(like)


@contextmanager
def seeded(like: Tensor, seed: int = 0) -> Iterator[None]:
    """Make a network's random draws the same in each block, and keep the caller's stream intact."""
    with torch.random.fork_rng(devices=[like.device] if like.is_cuda else []):
        torch.default_generator.manual_seed(seed)
        if like.is_cuda:
            torch.cuda.default_generators[like.device.index].manual_seed(seed)
        yield


def off_kinks(image: Tensor, scale: float, generator: torch.Generator) -> Tensor:
    """`image` in float64, with a little noise.

    A photo's flat areas tie in max pooling, which puts it exactly on kinks that no step is too
    small to cross.
    """
    noise = torch.randn(image.shape, generator=generator).to(image.device)
    return image.double() + _JITTER * scale * noise.double()


def missing_share(network: nn.Module, image: Tensor) -> float:
    """Roughly what share of the output's change the gradient leaves out. At most 6 passes."""
    scale = float(image.std(correction=0)) or 1.0
    image = off_kinks(image, scale, torch.Generator().manual_seed(0))
    slopes = Slopes(network, image, unrounded=True)
    small, large = 1e-8 * scale, 1e-4 * scale
    directions = [slopes.random_direction() for _ in range(3)]
    errors = [max(0.0, abs(slopes.error(d, small)) - slopes.noise(small)) for d in directions]
    if not (worst := max(errors)) > 0.01 * slopes.size:
        return 0.0
    # An operation that keeps to float32 spoils a small step, but a cut shows at any step.
    if abs(slopes.error(directions[errors.index(worst)], large)) < worst / 2:
        return 0.0
    missing = math.hypot(*errors) / math.sqrt(len(errors))
    return missing / math.hypot(missing, slopes.size)
