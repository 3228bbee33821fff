"""The report's pictures. The few maps that it shows are made again, so that none is stored."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gradsight.app.analyses.audit.class_means import ClassMean
from gradsight.app.analyses.audit.options import GAIN, RANDOMISATION
from gradsight.app.analyses.audit.tally import Tally
from gradsight.app.analyses.drawing import fitted, input_picture
from gradsight.app.analyses.scorer import Scorer, answers_of
from gradsight.app.analyses.subjects import subject_of
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import file_digest
from gradsight.app.errors import AbandonedError
from gradsight.app.imaging.draw import Canvas
from gradsight.app.runs.analysis import Case
from gradsight.explain import Randomisation
from gradsight.explain.backend.batch import Batch
from gradsight.explain.benchmarks.base import ExplainedBatch
from gradsight.explain.benchmarks.randomisation import randomised_maps
from gradsight.explain.geometry import Region
from gradsight.explain.targets import Target

log = logging.getLogger("gradsight")

_T = TypeVar("_T")
_SIDE = 168
_EXTREMES = 2
_MISTAKES = 6


@dataclass(frozen=True)
class Example:
    name: str
    label: str
    gain: float
    photo: Image.Image
    overlay: Image.Image


@dataclass(frozen=True)
class Gallery:
    best: list[Example]
    worst: list[Example]


@dataclass(frozen=True)
class Strip:
    """One image's maps on the trained network, then on each stage."""

    name: str
    photo: Image.Image
    maps: dict[str, list[Image.Image]]


@dataclass(frozen=True)
class MistakePicture:
    name: str
    photo: Image.Image
    predicted: str
    truth: str
    for_predicted: Image.Image
    for_truth: Image.Image


@dataclass(frozen=True)
class Exhibits:
    """All the pictures. `mistakes` and the order of `class_means` go by the leading method."""

    strip: Strip | None
    galleries: dict[str, Gallery]
    class_means: list[ClassMean]
    mistakes: list[MistakePicture]


class ReportPictures:
    """Draws from an audit's images. It runs the model, so use it on the device's thread."""

    def __init__(self, scorer: Scorer, items: Sequence[Item], tally: Tally) -> None:
        self._scorer, self._served = scorer, scorer.served
        self._items, self._tally = items, tally
        self.changed: set[str] = set()  #: The images that were left out, as their files changed.

    def gallery(self, method: str) -> Gallery:
        gains = self._tally.scores[method, GAIN]
        order = [int(p) for p in np.argsort(-gains, kind="stable") if np.isfinite(gains[p])]
        best, worst = order[:_EXTREMES], order[_EXTREMES:][-_EXTREMES:]

        def example(case: Case, batch: Batch) -> Example:
            each = self._explained(method, batch, self._target(case))
            (answer,), at = answers_of([case], each), _strongest_slice(each)
            photo = self._photo(batch, at)
            overlay = _drawn(each.maps, each, photo, at, answer.pixels)
            return Example(
                case.item.name, answer.target.label, gains[case.position], photo, overlay
            )

        return Gallery(self._each(best, example), self._each(worst, example))

    def strip(self, methods: Sequence[str]) -> Strip | None:
        """Shows the image that the model is surest about, so that no method is favoured."""
        benchmark = self._scorer.benchmarks[RANDOMISATION]
        assert isinstance(benchmark, Randomisation)

        def strip(case: Case, batch: Batch) -> Strip:
            target = self._target(case)
            batch.logits()  # This pass settles the question, even if there is no method.
            run = partial(ExplainedBatch.run, batch=batch, targets=[target], benchmarks=[benchmark])
            explained = {
                method: benchmark.with_stage_maps(run(self._scorer.explainers[method]))
                for method in methods
            }
            at = _strongest_slice(*explained.values())
            maps = {method: [_bare(t.maps, t, at)] for method, t in explained.items()}
            for stage, copies in benchmark.copies(batch):
                for method, each in explained.items():
                    maps[method].append(_bare(randomised_maps(each, stage, copies), each, at))
            return Strip(case.item.name, self._photo(batch, at), maps)

        return next(iter(self._each(list(self._surest_first())[:1], strip)), None)

    def mistakes(self, method: str) -> list[MistakePicture]:
        images, labels = self._tally.images, self._served.labels

        def mistake(case: Case, batch: Batch) -> MistakePicture:
            image = images[case.position]
            assert image.predicted is not None
            assert image.truth is not None
            predicted = self._explained(method, batch, Target(image.predicted))
            true = self._explained(method, batch, Target(image.truth))
            photo = self._photo(batch, at := _strongest_slice(predicted))
            return MistakePicture(
                image.name,
                photo,
                labels[image.predicted],
                labels[image.truth],
                _drawn(predicted.maps, predicted, photo, at),
                _drawn(true.maps, true, photo, at),
            )

        wrong = [position for position in self._surest_first() if images[position].misclassified]
        return self._each(wrong[:_MISTAKES], mistake)

    def _surest_first(self) -> Iterator[int]:
        order = np.argsort(-self._tally.probabilities, kind="stable")
        return (int(position) for position in order if self._tally.counted[position])

    def _each(self, positions: Sequence[int], draw: Callable[[Case, Batch], _T]) -> list[_T]:
        """A picture that can no longer be made is left out, since no verdict depends on it."""
        drawn: list[_T] = []
        for position in positions:
            if file_digest(self._items[position]) != self._tally.images[position].sha256:
                self.changed.add(self._items[position].name)
                continue
            try:
                case = self._scorer.load(position, self._items[position])
                case = case.with_inputs(self._served)
                drawn.append(
                    draw(case, Batch(case.runner(self._served), case.prepared.tensor[None]))
                )
            except AbandonedError:
                raise
            except Exception as error:
                log.warning("Leaving %s out of the report: %s", self._items[position].name, error)
        return drawn

    def _target(self, case: Case) -> Target:
        """A predicted class is the one that was scored, since this pass may round otherwise."""
        target = subject_of(case).target
        return Target(int(self._tally.targets[case.position])) if target.predicted else target

    def _explained(self, method: str, batch: Batch, target: Target) -> ExplainedBatch:
        return ExplainedBatch.run(self._scorer.explainers[method], batch, [target])

    def _photo(self, batch: Batch, at: int) -> Image.Image:
        return input_picture(batch.inputs[0], self._served.model.input, _SIDE, at)


def _strongest_slice(*explained: ExplainedBatch) -> int:
    """Choose the slice of a volume to show: the one that has the greatest share of these maps."""
    squares = (each.maps[0, 0].cpu().double().square().sum((-2, -1)) for each in explained)
    shares = ((each / each.sum()).nan_to_num() for each in squares)
    return int(sum(shares, torch.zeros(())).argmax())


def _bare(maps: Tensor, each: ExplainedBatch, at: int) -> Image.Image:
    """Draw a map with no photo underneath, which would make any two maps look alike."""
    height, width = maps.shape[-2:]
    colour = "white" if each.sign == "signed" else "black"
    ground = Image.new("L", fitted((width, height), _SIDE), colour)
    return _drawn(maps, each, ground, at)


def _drawn(
    maps: Tensor,
    each: ExplainedBatch,
    ground: Image.Image,
    at: int,
    asked: NDArray[np.bool_] | None = None,
) -> Image.Image:
    values = maps[0, 0].float().cpu().numpy()
    if values.ndim == 3:
        values, asked = values[at], None if asked is None else asked[at]
    canvas = Canvas.of(ground, Region(0, 0, *ground.size)).marked(ground.size, None, asked)
    return canvas.overlay(values, signed=each.sign == "signed")
