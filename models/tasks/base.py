"""A task turns an output into a prediction, and a question into the number that is explained."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from gradsight.explain import Batch, Runner, Sign, Target
from gradsight.explain.geometry import Frame, PixelBox
from gradsight.explain.methods.base import Activation as ActivationFn
from gradsight.models.errors import LabelError, ModelError, QuestionError, some
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.labels import Labels
from gradsight.models.outputs.trial import NetworkOptions
from gradsight.models.parts import Activation, TaskName
from gradsight.models.remarks import Remark
from gradsight.models.tasks.configured import configured_labels


@dataclass(frozen=True)
class ResolvedQuestion:
    """A question whose names have been resolved. A task reads only its own `asks` of it."""

    target: int | None = None
    versus: int | None = None
    weights: Mapping[int, float] | None = None
    box: PixelBox | None = None  #: In the picture's pixels.
    detection: int | None = None
    reference: Tensor | None = None  #: A vector.


@dataclass(frozen=True)
class Found:
    """A class, an output or an object. Boxes and areas are in the picture's pixels."""

    index: int
    label: str
    probability: float | None = None
    value: float | None = None
    box: PixelBox | None = None
    area: float | None = None


@dataclass(frozen=True)
class ImageOutput:
    """What a network says of one image."""

    found: list[Found]
    finite: bool
    vector: list[float] | None = None
    classes: NDArray[np.int64] | None = None  #: Each input pixel's class, or -1 for none.
    default_target: int | None = None  #: A segmenter's class for a question that names none.


@dataclass(frozen=True)
class Answer:
    """An output, and what in it was explained. The target's `value` is the explained number."""

    outcome: ImageOutput
    target: Found
    versus: Found | None = None
    pixels: NDArray[np.bool_] | None = None  #: The input's pixels that were asked about.
    warnings: tuple[str, ...] = ()  #: Why the question may not be the one that was meant.


class Subject(ABC):
    """One question about one image."""

    target: Target  #: Picks the number out of the columns that `runner` gives.

    @abstractmethod
    def runner(self, whole: Runner) -> Runner:
        """The runner for this question, given the model's own. Its first pass is of the image."""

    @abstractmethod
    def answer(self, logits: Tensor, weights: Tensor) -> Answer:
        """From the image's row of that runner's columns, and of the weights that were explained."""

    @abstractmethod
    def scale(self, batch: Batch, sign: Sign | None) -> ActivationFn:
        """Brings those columns to the range from 0 to 1, in which benchmarks have their limits."""


class Task(ABC):
    """A network and the meaning of its output. Making one runs the network on trial images."""

    name: ClassVar[TaskName]
    #: The keywords that make a question of this task.
    asks: ClassVar[tuple[str, ...]]
    #: The fields of `NetworkOptions` that it refuses.
    unused_keys: ClassVar[tuple[str, ...]]
    #: Whether the questions about several images can be put in one batch.
    shares_batches: ClassVar[bool] = False
    #: The sign of the maps that benchmarks score, where it is not each method's own.
    scored_sign: ClassVar[Sign | None] = None

    network: nn.Module  #: Maps images to (N, K) numbers.
    labels: Labels
    activation: Activation | None = None
    threshold: float | None = None  #: The probability that a detection has to exceed.
    #: Why the gradient is known to differ from finite differences, if it is.
    detached_part: str | None = None

    def __init__(self, network: nn.Module, stated: NetworkOptions) -> None:
        self.refuse_keys(stated, *self.unused_keys)
        self.input = stated.input
        self.notes: list[Remark] = []
        self._configured = configured_labels(network)

    @classmethod
    def usual_input(cls, network: nn.Module, known: InputSpec) -> InputSpec:
        """The preprocessing that the source suggests, amended by what this task knows."""
        return known

    @abstractmethod
    def outputs(self, runner: Runner, images: Tensor) -> list[Any]:
        """One pass with nothing recorded. Gives what `outcome` takes, for each image."""

    @abstractmethod
    def outcome(self, output: Any, frame: Frame) -> ImageOutput: ...

    @abstractmethod
    def subject(self, question: ResolvedQuestion, frame: Frame) -> Subject: ...

    def activate(self, columns: Tensor) -> Tensor:
        """What the methods that need no gradient explain: a probability, or the number itself."""
        return columns

    def label(self, index: int) -> str:
        """A detector may name a class that nothing but its detections tells of."""
        return self.labels[index] if 0 <= index < len(self.labels) else f"class {index}"

    @property
    def usable_asks(self) -> tuple[str, ...]:
        """Those of the task's `asks` that this model can answer."""
        return self.asks

    def check_asks(self, given: Iterable[str]) -> None:
        """Raise if a question has a field that belongs to another task."""
        if foreign := [name for name in given if name not in self.asks]:
            raise QuestionError(
                f"{foreign[0]} does not apply to this model, whose task is {self.name}; leave it "
                f"out. Ask with {' or '.join(self.asks)}."
            )

    def check(self, question: ResolvedQuestion) -> None:
        """Raise for a question that no image could answer."""
        self.check_asks(name for name, value in vars(question).items() if value is not None)

    def refuse_keys(self, stated: NetworkOptions, *keys: str) -> None:
        if given := [key for key in keys if getattr(stated, key) is not None]:
            raise ModelError(f"{given[0]} does not apply to the task {self.name}. Leave it out.")

    def note(self, text: str) -> None:
        self.notes.append(Remark.note(text))

    def warn(self, text: str) -> None:
        self.notes.append(Remark.warning(text))

    def configured(self, count: int) -> Labels | None:
        """Give the network's own labels, unless they are of a head that it no longer has."""
        return self._configured if self._configured and len(self._configured) == count else None

    def named(self, given: Labels | None, count: int, noun: str) -> Labels:
        """Check that `count` labels are given, or else take the network's own or numbered ones."""
        if given is None:
            return self.configured(count) or Labels(f"{noun} {index}" for index in range(count))
        if len(given) != count:
            raise LabelError(
                f"There are {len(given)} labels ({some(map(repr, given), 3)}) for a network with "
                f"{count} outputs. Give one name for each, in their order."
            )
        return given


def finite(value: Tensor) -> float | None:
    return float(value) if value.isfinite() else None


def checked_box(given: Any) -> PixelBox:
    try:
        left, top, right, bottom = map(float, () if isinstance(given, str) else given)
    except (TypeError, ValueError, OverflowError):
        raise QuestionError("box must be four numbers: [left, top, right, bottom].") from None
    if not (math.isfinite(left + top + right + bottom) and left < right and top < bottom):
        raise QuestionError(
            f"box is [{left:g}, {top:g}, {right:g}, {bottom:g}], which has no area; give [left, "
            "top, right, bottom], not a width and a height."
        )
    return PixelBox(left, top, right, bottom)
