"""Regression: outputs in their own units, and the question of which one."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from gradsight.explain import Batch, Sign
from gradsight.explain.backend.readout import Quantity, Traits
from gradsight.explain.geometry import Frame
from gradsight.explain.methods.base import Activation as ActivationFn
from gradsight.models.labels import Labels
from gradsight.models.outputs.parts import is_rows, only_part, parts_of, wrong_output
from gradsight.models.outputs.trial import NetworkOptions, Reading, first_trial
from gradsight.models.tasks.base import Answer, Found, ImageOutput, ResolvedQuestion, finite
from gradsight.models.tasks.numbers import AsItIs, NumberTask, number_range

_OUTPUT = "A regression returns a number, or a row of numbers or points, for each image."


class Regression(NumberTask):
    name = "regression"
    asks = ("target",)
    traits = Traits(low_is_an_answer=True)
    # A pixel that lowers the output matters as much as one that raises it.
    scored_sign = "absolute"
    unused_keys = ("activation", "returns", "threshold")

    def __init__(self, network: nn.Module, stated: NetworkOptions) -> None:
        super().__init__(network, stated)
        trial, self.notes = first_trial(network, stated)
        part = only_part(trial.output, stated.output, (), _are_numbers)
        values = parts_of(trial.output)[part]
        if not _are_numbers(values):
            raise wrong_output(values, _OUTPUT)
        if not is_rows(values, 2):
            points, each = values.shape[1:]
            self.note(f"The outputs are {points} points of {each} numbers, point by point.")
        names = self.named(stated.labels, values.numel() // 2, "output")
        self.labels = Labels(names, noun="output")
        self.network = self.read(network, _Rows(replace(trial.reading, part=part)), AsItIs())

    def outcome(self, output: Tensor, frame: Frame) -> ImageOutput:
        values = output.cpu()
        found = [Found(n, label, value=finite(values[n])) for n, label in enumerate(self.labels)]
        return ImageOutput(found, bool(values.isfinite().all()))

    def settle(
        self, question: ResolvedQuestion, output: Tensor, frame: Frame
    ) -> tuple[Quantity, Answer]:
        outcome, index = self.outcome(output, frame), question.target or 0
        return _Output(index), Answer(outcome, outcome.found[index])

    def scale(self, batch: Batch, sign: Sign | None) -> ActivationFn:
        """For maps with no sign: how near the number is to the image's own, either way."""
        if sign != "absolute":
            return super().scale(batch, sign)
        (low, high), own = number_range(batch), batch.exact_logits()
        return lambda values: (1 - (values - own).abs() / (high - low)).clamp(min=0)


def _are_numbers(values: Tensor) -> bool:
    """Whether a trial's output is (2,), (2, K), or K keypoints or boxes for each image."""
    are_points = values.ndim == 3 and 0 < values.shape[2] <= 4
    return is_rows(values.flatten(1) if are_points else values, 2)


@dataclass(frozen=True)
class _Rows:
    reading: Reading

    def __call__(self, network: nn.Module, images: Tensor) -> Tensor:
        return self.reading.read(network, images).reshape(len(images), -1)


@dataclass(frozen=True)
class _Output(Quantity):
    index: int

    def __call__(self, output: Tensor, size: tuple[int, ...]) -> Tensor:
        return output[:, self.index, None]
