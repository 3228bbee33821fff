"""What the tasks share whose question makes a single number of the output."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gradsight.explain import Batch, Runner, Sign, Target
from gradsight.explain.backend.readout import Quantity, Readout, Traits
from gradsight.explain.geometry import Frame
from gradsight.explain.methods.base import Activation as ActivationFn
from gradsight.explain.state import allow_interrupt, evaluating
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.tasks.base import Answer, ResolvedQuestion, Subject, Task, finite

Call = Callable[[nn.Module, Tensor], Any]


class NumberTask(Task):
    """A task whose network is a `Readout`, which each question reads for another quantity."""

    traits: ClassVar[Traits] = Traits()

    @classmethod
    def usual_input(cls, network: nn.Module, known: InputSpec) -> InputSpec:
        """A crop would lose the objects at the picture's sides, so that is never the guess."""
        whole = known.guessed and known.resize == "crop" and cls.traits.located
        return replace(known, resize="squash", crop_fraction=1.0) if whole else known

    @abstractmethod
    def settle(
        self, question: ResolvedQuestion, output: Any, frame: Frame
    ) -> tuple[Quantity, Answer]:
        """The quantity that `question` means, given the image's own output. It has one column."""

    def one(self, output: Any, row: int) -> Any:
        """One image's part of a batch's output, apart from its gradient."""
        return output[row].detach()

    def scale(self, batch: Batch, sign: Sign | None) -> ActivationFn:
        """A logistic curve across the number's range, where that range counts as 1."""
        low, high = number_range(batch)
        return lambda values: torch.sigmoid(4 * (values - (low + high) / 2) / (high - low))

    def read(
        self, network: nn.Module, call: Call, overview: Quantity, *, singly: bool = False
    ) -> Readout:
        """Wrap the network. `overview` stands for all questions when its structure is studied."""
        trial_size = self.input.trial_size if self.input.varies else None
        traits = replace(self.traits, trial_size=trial_size, singly=singly)
        return Readout(network, call, overview, traits)

    def outputs(self, runner: Runner, images: Tensor) -> list[Any]:
        readout = runner.original
        assert isinstance(readout, Readout)
        allow_interrupt()
        with evaluating(readout), torch.no_grad():
            output = readout.call(readout.wrapped, images.clone())
        return [self.one(output, row) for row in range(len(images))]

    def subject(self, question: ResolvedQuestion, frame: Frame) -> "Number":
        return Number(self, question, frame)


class Number(Subject, Quantity):
    """A question that is settled by the image's own pass, so that no pass is spent on it alone."""

    target = Target(0)

    def __init__(self, task: NumberTask, question: ResolvedQuestion, frame: Frame) -> None:
        self._task, self._question, self._frame = task, question, frame
        self._settled: tuple[Quantity, Answer] | None = None

    @property
    def is_settled(self) -> bool:
        return self._settled is not None

    def __call__(self, output: Any, size: tuple[int, ...]) -> Tensor:
        if self._settled is None:
            own = self._task.one(output, 0)
            self._settled = self._task.settle(self._question, own, self._frame)
        return self._settled[0](output, size)

    def moved(self, down: int, right: int, *, mirrored: bool) -> Quantity:
        assert self._settled is not None
        return self._settled[0].moved(down, right, mirrored=mirrored)

    def untrained(self) -> Quantity:
        assert self._settled is not None
        return self._settled[0].untrained()

    def place(self, size: tuple[int, ...]) -> Tensor | None:
        assert self._settled is not None
        return self._settled[0].place(size)

    def runner(self, whole: Runner) -> Runner:
        return whole.asking(self)

    def answer(self, logits: Tensor, weights: Tensor) -> Answer:
        assert self._settled is not None
        answer = self._settled[1]
        return replace(answer, target=replace(answer.target, value=finite(logits[0])))

    def scale(self, batch: Batch, sign: Sign | None) -> ActivationFn:
        return self._task.scale(batch, sign)


class AsItIs(Quantity):
    """The overview of an output that is (N, K) already."""

    def __call__(self, output: Tensor, size: tuple[int, ...]) -> Tensor:
        return output


def number_range(batch: Batch) -> tuple[float, float]:
    """The least and the greatest number among one image, a blank one, and its four halves.

    How far the image's content can move the number is a unit that suits any model.
    """

    def measure() -> tuple[float, float]:
        image, (height, width) = batch.inputs[0], batch.inputs.shape[-2:]
        copies = image.new_zeros(5, *image.shape)
        copies[1, ..., : height // 2, :] = image[..., : height // 2, :]
        copies[2, ..., height // 2 :, :] = image[..., height // 2 :, :]
        copies[3, ..., : width // 2] = image[..., : width // 2]
        copies[4, ..., width // 2 :] = image[..., width // 2 :]
        own = batch.exact_logits()
        parts = batch.runner.in_chunks(
            len(copies), copies, lambda some: batch.runner.logits(copies[some.start : some.stop])
        )
        values = torch.cat([own, *parts])
        values = torch.where(values.isfinite(), values, own)
        low, high = float(values.min()), float(values.max())
        # A range within rounding of zero would magnify that rounding into an effect.
        return low, max(high, low + 1e-4 * abs(low) + 1e-30)

    return batch.shared("range", measure)
