"""Pasting a cue where it is absent and removing it where it is present, each beside a control."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsight.explain.geometry import UnitBox, overlap
from gradsight.explain.methods.fill import filled

_PADDING = 0.035  # A detected box can fall a little short of its cue.
_CONTROL_DRAWS = 12


@dataclass(frozen=True)
class ClassScore:
    """A class's margin, which is its log-odds. An `independent` class has a sigmoid of its own."""

    index: int
    independent: bool = False

    def margins(self, logits: Tensor) -> Tensor:
        own = logits[:, self.index]
        return own if self.independent else own - self._others(logits).logsumexp(1)

    def weights(self, logits: Tensor) -> Tensor:
        """The margin's gradient by the logits."""
        weights = torch.zeros_like(logits) if self.independent else -self._others(logits).softmax(1)
        weights[:, self.index] = 1
        return weights

    def wins(self, logits: Tensor) -> Tensor:
        return self.margins(logits) > 0 if self.independent else logits.argmax(1) == self.index

    def _others(self, logits: Tensor) -> Tensor:
        return logits.index_fill(1, torch.tensor([self.index], device=logits.device), -math.inf)


@dataclass(frozen=True)
class Trial:
    """The cue at `box` in the image `source` is pasted on `host`, or with no host is removed.

    The control does the same with the box `control` of the same image, which has the same size. A
    pasted control lands in the cue's place, so the two arms differ only in what was pasted.
    """

    source: int
    box: UnitBox
    control: UnitBox
    host: int | None = None

    @classmethod
    def drawn(cls, source: int, box: UnitBox, host: int | None, draws: random.Random) -> "Trial":
        """The control is as far from the centre as the cue, since objects tend to be central."""
        left, top = (max(0.0, edge - _PADDING) for edge in box[:2])
        right, bottom = (min(1.0, edge + _PADDING) for edge in box[2:])
        box = UnitBox(left, top, right, bottom)
        width, height = right - left, bottom - top
        corners = [
            (draws.uniform(0, 1 - width), draws.uniform(0, 1 - height))
            for _ in range(_CONTROL_DRAWS)
        ]
        control = min(
            (UnitBox(x, y, x + width, y + height) for x, y in corners),
            key=lambda other: (overlap(box, other), abs(_offset(box) - _offset(other))),
        )
        return cls(source, box, control, host)

    def arms(self, load: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
        """The image that has the cue, and the one that does not."""
        source = load(self.source)
        place = _pixels(self.box, source)
        other = _pixels(self.control, source, like=place)
        if self.host is None:
            return _without(source, other), _without(source, place)
        pasted = load(self.host).repeat(2, 1, 1, 1)
        pasted[0][:, *place], pasted[1][:, *place] = source[:, *place], source[:, *other]
        return pasted[0], pasted[1]


@dataclass(frozen=True)
class Outcome:
    """A trial's margins with the cue and without it. NaN if the network gave no answer."""

    with_cue: float
    without: float
    wins_with_cue: bool  #: Whether the class is predicted.
    wins_without: bool

    @property
    def flipped(self) -> bool:
        return self.wins_with_cue and not self.wins_without

    @property
    def effect(self) -> float:
        return self.with_cue - self.without


def run_trials(
    trials: Sequence[Trial],
    load: Callable[[int], Tensor],
    logits_of: Callable[[Tensor], Tensor],
    score: ClassScore,
) -> list[Outcome]:
    outcomes = []
    for start in range(0, len(trials), 8):
        arms = [arm for trial in trials[start : start + 8] for arm in trial.arms(load)]
        logits = logits_of(torch.stack(arms))
        margins, wins = (
            each.view(-1, 2).tolist() for each in (score.margins(logits), score.wins(logits))
        )
        outcomes += [Outcome(m[0], m[1], w[0], w[1]) for m, w in zip(margins, wins, strict=True)]
    return outcomes


def _offset(box: UnitBox) -> float:
    return math.hypot(box.left + box.right - 1, box.top + box.bottom - 1)


def _pixels(
    box: UnitBox, image: Tensor, like: tuple[slice, slice] | None = None
) -> tuple[slice, slice]:
    """Rows and columns inside the image, with at least one pixel, and of the size of `like`."""

    def span(axis: int, start: float, stop: float) -> slice:
        side = image.shape[axis + 1]
        length = like[axis].stop - like[axis].start if like else round((stop - start) * side)
        length = min(max(length, 1), side)
        first = min(max(round(start * side), 0), side - length)
        return slice(first, first + length)

    return span(0, box.top, box.bottom), span(1, box.left, box.right)


def _without(image: Tensor, place: tuple[slice, slice]) -> Tensor:
    visible = torch.ones(1, *image.shape[1:])
    visible[:, *place] = 0
    return filled(image, visible, "road", torch.Generator().manual_seed(0))[0]
