"""How a network that is no classifier comes to return the numbers that methods explain."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gradsight.explain.backend.wrapper import Wrapper


class Quantity(ABC):
    """A function from a network's output to numbers, such as one detection's score."""

    @property
    def is_settled(self) -> bool:
        """False while it has yet to learn from the first pass, which must then be of its image."""
        return True

    @abstractmethod
    def __call__(self, output: Any, size: tuple[int, ...]) -> Tensor:
        """(N, K) numbers for the output on N images of this (H, W) or (D, H, W)."""

    def moved(self, down: int, right: int, *, mirrored: bool) -> "Quantity":
        """The same quantity in a copy that is shifted by this many pixels, and then mirrored.

        A volume's slices all move alike, each within its own plane.
        """
        return self

    def untrained(self) -> "Quantity":
        """What stands for this quantity on a network with random weights."""
        return self

    def place(self, size: tuple[int, ...]) -> Tensor | None:
        """Give the pixels of an input of this size that it is about, if it is about some."""
        return None


@dataclass(frozen=True)
class Traits:
    """What methods have to know about a network's numbers, beyond their values."""

    #: Whether a low number is as much an answer as a high one, as a regression's is.
    low_is_an_answer: bool = False
    #: Whether the output has places. Such a network has a decoder or heads after its encoder.
    located: bool = False
    #: Whether the number compares this image with another, as a similarity does.
    compares: bool = False
    #: For a network whose inputs vary in size, the one size at which its structure is studied.
    trial_size: tuple[int, ...] | None = None
    singly: bool = False  #: Whether a pass takes one image only, whatever its size.


class Readout(Wrapper):
    """Maps images to a `Quantity` of what `call(network, images)` gives.

    Each column is a number in its own right, so a single one does not stand for two classes.
    """

    returns_logits = True  # The screen would otherwise take a detection's score for a mistake.

    def __init__(
        self,
        network: nn.Module,
        call: Callable[[nn.Module, Tensor], Any],
        quantity: Quantity,
        traits: Traits,
    ) -> None:
        super().__init__(network)
        self.call, self.quantity, self.traits = call, quantity, traits

    def forward(self, images: Tensor) -> Tensor:
        return self.quantity(self.call(self.wrapped, images), tuple(images.shape[2:]))

    def of(self, quantity: Quantity) -> "Readout":
        """The same network, read for another quantity."""
        return Readout(self.wrapped, self.call, quantity, self.traits)
