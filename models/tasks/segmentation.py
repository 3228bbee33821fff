"""Segmentation: logits for each pixel, and the question of a class over some of them."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradsight.explain.axes import at_size, spatial_axes, with_axes_of
from gradsight.explain.backend.readout import Quantity, Traits
from gradsight.explain.geometry import Frame, PixelBox, clipped
from gradsight.explain.state import recording
from gradsight.models.errors import QuestionError, some
from gradsight.models.labels import Labels, fold
from gradsight.models.outputs.final_activation import find_inverse
from gradsight.models.outputs.parts import only_part, parts_of, wrong_output
from gradsight.models.outputs.trial import NetworkOptions, Reading, first_trial
from gradsight.models.tasks.base import Answer, Found, ImageOutput, ResolvedQuestion, finite
from gradsight.models.tasks.classification import activation_for, labels_for
from gradsight.models.tasks.grids import covers, has_channels_last
from gradsight.models.tasks.numbers import NumberTask

_BACKGROUNDS = ("background", "bg", "unlabeled", "unlabelled", "void", "class 0")
_OUTPUT = (
    "A segmenter returns logits or probabilities as (images, classes, height, width), with a "
    "volume's depth before the height."
)
_NO_BOX = "box is a rectangle, so it does not apply to a volume; name the class with target."
_LIKE_FRACTIONS = "box is in pixels, not fractions, so it is only the image's top left pixel"
_STRETCHED = (
    "The network gives {} logits for {} pixels, and they are stretched over the whole "
    "input. If it leaves out a border, as unpadded convolutions do, masks and boxes are misplaced: "
    "pad its output to the input's size."
)


class Segmentation(NumberTask):
    name = "segmentation"
    asks = ("target", "box")
    traits = Traits(located=True)
    unused_keys = ("threshold",)

    def __init__(self, network: nn.Module, stated: NetworkOptions) -> None:
        super().__init__(network, stated)
        trial, self.notes = first_trial(network, stated, pixels=True)
        parts, size = parts_of(trial.output), stated.input.trial_size
        has_places = partial(_has_places, axes=len(size))
        usual = [name for name in ("logits", "out") if name in parts and has_places(parts[name])]
        part = only_part(trial.output, stated.output, usual, has_places, largest=True)
        given = parts[part]
        if not has_places(given) or len(given) != 2:
            raise wrong_output(given, _OUTPUT)
        if len(parts) > 1:
            self.note(f"The classes are those of the network's output {part}.")
        classes_last = given.ndim == len(size) + 2 and has_channels_last(
            given.shape, size, usually=trial.reading.channels_last
        )
        with recording():
            logits = _classes_first(given, len(size), classes_last)
            if not _has_proportions(logits.shape[2:], size):
                raise wrong_output(given, _OUTPUT)
            inverse, notes = find_inverse(logits, trial.calls, stated.returns, stated.activation)
        self.notes += notes
        if not covers(logits.shape[2:], size):
            self.warn(
                _STRETCHED.format(*(" by ".join(map(str, s)) for s in (logits.shape[2:], size)))
            )
        channels = logits.shape[1]
        self.activation = activation_for(stated.activation, inverse.activation, channels)
        self._overlapping = self.activation == "sigmoid" and channels > 1
        labels = stated.labels
        if labels is None and channels == 1:
            labels = Labels(["background", "foreground"])
        self.labels = labels_for(labels or self.named(None, channels, "class"), channels)
        reading = replace(trial.reading, part=part, axes=given.ndim, inverse=inverse)
        self.network = self.read(network, _PixelLogits(reading, classes_last), _ClassMeans())
        named_as_one = fold(self.labels[0]) in _BACKGROUNDS and not self._overlapping
        self.has_background = named_as_one or channels == 1

    @property
    def usable_asks(self) -> tuple[str, ...]:
        return ("target",) if self.input.is_volume else self.asks

    def outcome(self, output: Tensor, frame: Frame) -> ImageOutput:
        return self._segment(output, frame)[0]

    def outcome_within(self, box: PixelBox, output: Tensor, frame: Frame) -> ImageOutput:
        """Lists only the classes in the box, with their areas there. The mask stays whole."""
        return self._segment(output, frame, _within_view(box, frame))[0]

    def settle(
        self, question: ResolvedQuestion, output: Tensor, frame: Frame
    ) -> tuple[Quantity, Answer]:
        (outcome, predicted), box = self._segment(output, frame), question.box
        pixels = torch.ones(frame.size, dtype=torch.bool)
        if box is not None:
            box, pixels = _within_view(box, frame), torch.zeros_like(pixels)
            pixels[frame.cells(box)] = True
        index = (
            self._commonest(output, predicted, pixels)
            if question.target is None
            else question.target
        )
        if box is None and not (pixels := predicted[index].clone()).any():
            present = some(repr(each.label) for each in outcome.found) or "nothing"
            advice = "" if self.input.is_volume else "; give a box to explain it there"
            raise QuestionError(
                f"No pixel is predicted as {self.labels[index]!r}{advice}. "
                f"The model finds {present}."
            )
        area = math.prod([int(pixels.sum()), *frame.pixel])
        target = Found(index, self.labels[index], box=box, area=area)
        doubts = (_LIKE_FRACTIONS,) if question.box and max(question.box) <= 1 else ()
        answer = Answer(outcome, target, pixels=pixels.numpy(), warnings=doubts)
        return _MeanLogit(index, pixels.to(output.device)), answer

    def _segment(
        self, output: Tensor, frame: Frame, box: PixelBox | None = None
    ) -> tuple[ImageOutput, Tensor]:
        """Also gives each class's predicted pixels, as (K, H, W). Padding belongs to no class."""
        logits = at_size(output[None], frame.size)[0].cpu()
        best, classes = logits.max(0)
        seen = torch.zeros(frame.size, dtype=torch.bool)
        seen[frame.cells(frame.seen)] = True
        classes[~(seen & (best > 0) if self._overlapping else seen)] = -1
        if self._overlapping:
            predicted = (logits > 0) & seen
        else:
            predicted = classes == with_axes_of(torch.arange(len(logits)), logits)
        pixel = math.prod(frame.pixel)
        inside = torch.full_like(seen, box is None)
        if box is not None:
            inside[frame.cells(box)] = True
            predicted &= inside
            # The input's pixels do not fit the box exactly, so they share its area between them.
            pixel = (box[2] - box[0]) * (box[3] - box[1]) / int(inside.sum())
        counts = predicted.flatten(1).count_nonzero(1)
        found = [
            Found(n, self.labels[n], value=finite(logits[n][predicted[n]].mean()), area=area)
            for n in counts.argsort(descending=True, stable=True).tolist()
            if (area := int(counts[n]) * pixel)
        ]
        outcome = ImageOutput(
            found,
            bool(output.isfinite().all()),
            classes=classes.numpy(),
            default_target=self._commonest(output, predicted, inside),
        )
        return outcome, predicted

    def _commonest(self, output: Tensor, predicted: Tensor, pixels: Tensor) -> int:
        """The class with most of these pixels. The background counts only if it is alone."""
        counts = (predicted & pixels).flatten(1).count_nonzero(1)
        if not counts.any():  # Where classes may overlap, a pixel may also have none.
            return int(at_size(output[None], pixels.shape)[0].cpu()[:, pixels].mean(1).argmax())
        if self.has_background and counts[1:].any():
            counts[0] = 0
        return int(counts.argmax())


@dataclass(frozen=True)
class _PixelLogits:
    """Gives (N, K, h, w). A single logit z stands for two classes, and becomes (-z, z)."""

    reading: Reading
    classes_last: bool

    def __call__(self, network: nn.Module, images: Tensor) -> Tensor:
        logits = self.reading.logits(
            network, images, lambda t: _classes_first(t, images.ndim - 2, self.classes_last)
        )
        return torch.cat([-logits, logits], 1) if logits.shape[1] == 1 else logits


class _ClassMeans(Quantity):
    def __call__(self, output: Tensor, size: tuple[int, ...]) -> Tensor:
        return output.mean(spatial_axes(output))


@dataclass(frozen=True)
class _MeanLogit(Quantity):
    """The pixels are those of the original image, whatever a perturbed copy's prediction is."""

    index: int
    pixels: Tensor  #: (H, W) booleans.

    def __call__(self, output: Tensor, size: tuple[int, ...]) -> Tensor:
        logits = at_size(output[:, self.index, None], size)
        return (logits * self.pixels).sum(spatial_axes(logits)) / self.pixels.sum().clamp(min=1)

    def moved(self, down: int, right: int, *, mirrored: bool) -> Quantity:
        height, width = self.pixels.shape[-2:]
        pixels = F.pad(self.pixels, (right, 0, down, 0))[..., :height, :width]
        return replace(self, pixels=pixels.flip(-1) if mirrored else pixels)

    def place(self, size: tuple[int, ...]) -> Tensor:
        return self.pixels


def _has_places(values: Tensor, axes: int) -> bool:
    return values.is_floating_point() and values.ndim - axes in (1, 2) and values.shape[-2] > 1


def _has_proportions(grid: torch.Size, size: tuple[int, ...]) -> bool:
    """Whether a grid has roughly the input's shape, as a table of classes by pixels does not."""
    return covers(grid, size) or 0.25 < (grid[-2] / size[-2]) / (grid[-1] / size[-1]) < 4


def _classes_first(values: Tensor, axes: int, classes_last: bool) -> Tensor:
    """(N, K, h, w), also from a network that squeezes its one class or puts the classes last."""
    if values.ndim == axes + 1:
        return values[:, None]
    return values.movedim(-1, 1) if classes_last else values


def _within_view(box: PixelBox, frame: Frame) -> PixelBox:
    if len(frame.size) == 3:
        raise QuestionError(_NO_BOX)
    left, top, right, bottom = inside = clipped(box, frame.seen)
    if not (left < right and top < bottom):
        raise QuestionError(
            f"box lies outside what the model sees, which is {[round(n) for n in frame.seen]}; "
            "give [left, top, right, bottom] in the upright image's pixels."
        )
    return inside
