"""The mean map of each class. A cue that is always in one place survives it, as a watermark is."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradsight.app.analyses.audit.image_summary import THUMBNAIL, ImageSummary
from gradsight.app.analyses.audit.tally import Tally
from gradsight.app.analyses.scorer import USABLE
from gradsight.app.imaging.draw import levels, palette

_FEWEST_IMAGES = 3
_MOST_SUMMED = 1000  # The commonest classes, which bounds memory.
_MOST_SHOWN = 10


@dataclass(frozen=True)
class ClassMean:
    label: str | None  #: None for all the images together.
    count: int
    agreement: float  #: The mean correlation between two of its images' maps, by the first method.
    photo: Image.Image
    maps: dict[str, NDArray[np.float32]]

    def drawn(self, method: str) -> Image.Image:
        colours = np.frombuffer(palette(signed=False), np.uint8).reshape(-1, 4)[:, :3]
        return Image.fromarray(colours[levels(self.maps[method], signed=False)])


class _Sum:
    def __init__(self, methods: Sequence[str]) -> None:
        self._count = self._varied = 0
        self._photo = np.zeros((3, *THUMBNAIL), np.float32)
        self._maps = {method: np.zeros(THUMBNAIL, np.float32) for method in methods}
        self._first, self._directions = methods[0], np.zeros(THUMBNAIL)

    def add(self, summary: ImageSummary) -> None:
        self._count += 1
        self._photo += _pixels(summary.picture)
        for method, total in self._maps.items():
            total += _pixels(summary.maps[method])[0]
        first = _pixels(summary.maps[self._first])[0]
        if length := np.linalg.norm(centred := first - first.mean()):
            self._varied += 1
            self._directions += centred / length

    @property
    def agreement(self) -> float:
        pairs = self._count * (self._count - 1)
        return (float(np.square(self._directions).sum()) - self._varied) / max(pairs, 1)

    def mean(self, label: str | None) -> ClassMean:
        photo = (self._photo / self._count).round().astype(np.uint8).transpose(1, 2, 0)
        maps = {
            method: total / np.float32(255 * self._count) for method, total in self._maps.items()
        }
        return ClassMean(label, self._count, self.agreement, Image.fromarray(photo), maps)


def class_means(
    tally: Tally,
    summaries: Iterable[ImageSummary],
    methods: Sequence[str],
    label: Callable[[int], str],
) -> list[ClassMean]:
    """All the images, then the explained classes whose maps agree most with each other.

    A quick audit stops making the maps of a decided method, so only images with every map count.
    """
    if not tally.counted.any():
        return []
    mapped = np.isfinite(sum(tally.scores[method, USABLE] for method in methods))
    commonest = Counter(tally.targets[mapped].tolist()).most_common(_MOST_SUMMED)
    by_class = {index: _Sum(methods) for index, count in commonest if count >= _FEWEST_IMAGES}
    everything = _Sum(methods)
    for summary in summaries:
        if mapped[summary.position]:
            everything.add(summary)
            if summary.target in by_class:
                by_class[summary.target].add(summary)
    shown = sorted(by_class, key=lambda index: -by_class[index].agreement)[:_MOST_SHOWN]
    return [everything.mean(None), *(by_class[index].mean(label(index)) for index in shown)]


def _pixels(planes: bytes) -> NDArray[np.float32]:
    return np.frombuffer(planes, np.uint8).reshape(-1, *THUMBNAIL).astype(np.float32)
