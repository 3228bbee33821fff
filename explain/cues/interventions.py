"""Pasting a cue where it is absent and removing it where it is present, each beside a control."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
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

    `partners` are the boxes of other cues in `source`, which are pasted or removed in both arms.
    """

    source: int
    box: UnitBox
    control: UnitBox
    host: int | None = None
    partners: tuple[UnitBox, ...] = ()
    faded: bool = True  #: Whether a paste fades into its host, or has a sharp edge.

    @classmethod
    def drawn(cls, source: int, box: UnitBox, host: int | None, draws: random.Random) -> "Trial":
        """The control is as far from the centre as the cue, since objects tend to be central."""
        box = padded(box)
        width, height = box.right - box.left, box.bottom - box.top
        corners = [
            (draws.uniform(0, 1 - width), draws.uniform(0, 1 - height))
            for _ in range(_CONTROL_DRAWS)
        ]
        control = min(
            (UnitBox(x, y, x + width, y + height) for x, y in corners),
            key=lambda other: (overlap(box, other), abs(_offset(box) - _offset(other))),
        )
        return cls(source, box, control, host)

    @property
    def altered(self) -> int:
        """The image of which both arms are copies."""
        return self.source if self.host is None else self.host

    def arms(self, load: Callable[[int], Tensor]) -> tuple[Tensor, Tensor]:
        """The image that has the cue, and the one that does not."""
        source = load(self.source)
        place = _pixels(self.box, source)
        other = _pixels(self.control, source, like=place)
        partners = [_pixels(box, source) for box in self.partners]
        if self.host is None:
            return _without(source, [other, *partners]), _without(source, [place, *partners])
        pasted = load(self.host).repeat(2, 1, 1, 1)
        for partner in partners:
            self._paste(source[:, *partner], pasted, partner)
        self._paste(torch.stack([source[:, *place], source[:, *other]]), pasted, place)
        return pasted[0], pasted[1]

    def opacity(self, image: Tensor) -> Tensor:
        """Give the (h, w) opacity with which the cue is pasted on an image."""
        return self._opacity(_pixels(self.box, image), image.shape[-2:])

    def _paste(self, patches: Tensor, images: Tensor, place: tuple[slice, slice]) -> None:
        opacity = self._opacity(place, images.shape[-2:])
        images[..., *place] = images[..., *place].lerp(patches, opacity)

    def _opacity(self, place: tuple[slice, slice], size: Sequence[int]) -> Tensor:
        """Fade a box over its padding, since a transformer takes any sharp rectangle for a mark."""
        ramps = []
        for span, side in zip(place, size, strict=True):
            pixels = torch.arange(span.start, span.stop)
            # There is no seam at the image's border, where the cue may have no padding.
            before = pixels - span.start + 1 if span.start > 0 else torch.full_like(pixels, side)
            after = span.stop - pixels if span.stop < side else torch.full_like(pixels, side)
            width = _PADDING * side + 1 if self.faded else 1
            ramps.append((before.minimum(after) / width).clamp(max=1))
        return ramps[0].outer(ramps[1])


@dataclass(frozen=True)
class TrialOutcome:
    """A trial's margins with the cue and without it. NaN if the network gave no answer."""

    with_cue: float
    without: float
    wins_with_cue: bool  #: Whether the class is predicted.
    wins_without: bool

    @classmethod
    def of(cls, logits: Tensor, score: ClassScore) -> "TrialOutcome":
        """Read one from the (2, K) logits of a trial's arms."""
        (with_cue, without), wins = score.margins(logits).tolist(), score.wins(logits).tolist()
        return cls(with_cue, without, wins_with_cue=wins[0], wins_without=wins[1])

    @property
    def flipped(self) -> bool:
        return self.wins_with_cue and not self.wins_without

    @property
    def effect(self) -> float:
        return self.with_cue - self.without


#: Gives the logits of some arms, given also which image each is a copy of.
LogitsOf = Callable[[Tensor, Sequence[int]], Tensor]


def run_trials(
    trials: Sequence[Trial],
    load: Callable[[int], Tensor],
    logits_of: LogitsOf,
    score: ClassScore,
) -> list[TrialOutcome]:
    return [TrialOutcome.of(logits, score) for logits in arm_logits(trials, load, logits_of)]


def arm_logits(
    trials: Sequence[Trial], load: Callable[[int], Tensor], logits_of: LogitsOf
) -> Iterator[Tensor]:
    """Compute each trial's (2, K) logits: with the cue, and without it."""
    for start in range(0, len(trials), 8):
        some = trials[start : start + 8]
        arms = [arm for trial in some for arm in trial.arms(load)]
        altered = [trial.altered for trial in some for _ in range(2)]
        yield from logits_of(torch.stack(arms), altered).split(2)


def padded(box: UnitBox) -> UnitBox:
    """Widen a detected box to the one that is pasted or removed."""
    left, top = (max(0.0, edge - _PADDING) for edge in box[:2])
    right, bottom = (min(1.0, edge + _PADDING) for edge in box[2:])
    return UnitBox(left, top, right, bottom)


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


def _without(image: Tensor, places: Sequence[tuple[slice, slice]]) -> Tensor:
    visible = torch.ones(1, *image.shape[1:])
    for place in places:
        visible[:, *place] = 0
    return filled(image, visible, "road", torch.Generator().manual_seed(0))[0]
