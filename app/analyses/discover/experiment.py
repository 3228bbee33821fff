"""The measured images of a run, and the model, as the stages of a discovery need them."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from gradsight.app.analyses.discover.sweep import DiscoveryRow, Seen, picture_pixels
from gradsight.app.analyses.findings.evidence import Evidence, weigh
from gradsight.app.analyses.findings.observation import Observation
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import file_digest
from gradsight.app.errors import AbandonedError, BusyError
from gradsight.app.runs.analysis import LostImagesError, StageInput
from gradsight.app.service.further import ImageInputs
from gradsight.app.service.served import ServedModel
from gradsight.explain import Runner
from gradsight.explain.cues.features import Depths
from gradsight.explain.cues.grouping import FEWEST_IMAGES
from gradsight.explain.cues.properties import Pixels
from gradsight.explain.geometry import PixelBox, Region, UnitBox, clipped

log = logging.getLogger("gradsight")

_MOST_FORMING = 48  # Of a class. Bounding this bounds the memory and the time of finding cues.
_CACHED_PIXELS = 100 * 224 * 224
_CACHED_RUNNERS = 100
_CHANGED = "The file was changed or removed during the discovery."


@dataclass(frozen=True, slots=True)
class Photo:
    """An image that was measured. Its `group` is its true class, or else the predicted one."""

    position: int
    item: Item
    sha256: str
    size: tuple[int, int]
    region: Region
    predicted: int
    probability: float
    properties: dict[str, float]

    @property
    def group(self) -> int:
        return self.predicted if self.item.truth is None else self.item.truth

    @property
    def groups(self) -> set[int]:
        """An image with several labels is one of each of those classes."""
        return {self.group, *self.item.other_truths}

    @property
    def mistaken(self) -> bool:
        return self.predicted not in self.groups

    def has_changed(self) -> bool:
        return file_digest(self.item) != self.sha256

    def upright(self, box: UnitBox) -> PixelBox:
        """Convert a box on the network's input to the upright image's pixels."""
        return PixelBox(*(round(edge, 2) for edge in self.region.to_pixels(box)))

    def clipped(self, box: UnitBox) -> PixelBox:
        """Do as `upright` does, and leave out the part that lies on padding."""
        return clipped(self.upright(box), PixelBox(0, 0, *self.size))


class Experiment:
    """Use it on the device's thread. Only content and the seed decide the order of `photos`."""

    def __init__(self, served: ServedModel, run: StageInput, seed: int) -> None:
        self.served, self.run, self.seed = served, run, seed
        images = zip(run.rows(), run.artefacts(), run.items, strict=True)
        photos = (_photo(row, seen, item) for row, seen, item in images if not row.error)
        self.photos = sorted(photos, key=lambda photo: _shuffled(seed, photo.sha256))
        self.by_position = {photo.position: photo for photo in self.photos}
        #: By class, without copies, since a copy of a forming image would be no fresh test.
        self.groups = {group: distinct(photos) for group, photos in by_class(self.photos).items()}
        height, width = served.model.input.size
        self.load = lru_cache(max(8, _CACHED_PIXELS // (height * width)))(self._load)
        #: Gives the runner for a photo and its altered copies, which holds its further inputs.
        self.runner = lru_cache(_CACHED_RUNNERS)(self._runner)
        self._plain: dict[int, Tensor] = {}

    def forming(self, group: int) -> list[Photo]:
        """The half of a class's images in which its cues are looked for. The rest test them."""
        photos = self.groups.get(group, [])
        return photos[: min(max(len(photos) // 2, FEWEST_IMAGES), _MOST_FORMING)]

    def held_out(self, group: int) -> list[Photo]:
        return self.groups.get(group, [])[len(self.forming(group)) :]

    def others(self, group: int) -> list[Photo]:
        """The images that are not of this class. The first half may form its cues."""
        own = {photo.sha256 for photo in self.groups.get(group, [])}
        return [photo for photo in self.photos if photo.sha256 not in own]

    def batches(self, photos: Sequence[Photo]) -> Iterator[tuple[Runner, Tensor]]:
        """Yield the photos' inputs, a batch at a time, each with the runner that is for it."""
        size = self.served.runner.batch_size(torch.empty(0, 0, *self.served.model.input.size))
        size = 1 if self.served.model.inputs else size
        for start in range(0, len(photos), size):
            positions = [photo.position for photo in photos[start : start + size]]
            yield self.runner(positions[0]), torch.stack(list(map(self.load, positions)))

    def features(self, depths: Depths, photos: Sequence[Photo]) -> Iterable[list[Tensor]]:
        batches = self.batches(photos)
        return (depths.features(runner, runner.place(batch)) for runner, batch in batches)

    def logits(self, inputs: Tensor, positions: Sequence[int]) -> Tensor:
        """Compute the logits of altered copies of the photos at these positions, one for each."""
        if not self.served.model.inputs:
            return self._logits(self.served.runner, inputs)
        copies = zip(positions, inputs.split(1), strict=True)
        return torch.cat([self._logits(self.runner(position), copy) for position, copy in copies])

    def _logits(self, runner: Runner, inputs: Tensor) -> Tensor:
        """Compute logits, returned on the CPU. An image on which the network raises gets NaN."""

        def some(rows: range) -> Tensor:
            return runner.logits(runner.place(inputs[rows.start : rows.stop])).float().cpu()

        try:
            return torch.cat(list(runner.in_chunks(len(inputs), inputs, some)))
        except (AbandonedError, BusyError):
            raise
        except Exception as error:
            if len(inputs) > 1:
                return torch.cat([self._logits(runner, image) for image in inputs.split(1)])
            self.served.try_out()  # If this raises too, the device has failed, and not the image.
            log.warning("The model raised on an altered image, whose trial is left out: %s", error)
            return torch.full((1, len(self.served.labels)), torch.nan)

    def plain_logits(self, photos: Sequence[Photo]) -> list[Tensor]:
        """Give the logits of these photos as they are. Each is computed once."""
        new = [*{p.position: p for p in photos if p.position not in self._plain}.values()]
        rows = (row for batch in self.batches(new) for row in self._logits(*batch))
        self._plain.update(zip((photo.position for photo in new), rows, strict=True))
        return [self._plain[photo.position] for photo in photos]

    def weigh(self, observations: Sequence[Observation]) -> Evidence:
        independent = self.served.model.activation == "sigmoid"
        return weigh(observations, list(self.served.labels), independent=independent)

    def picture(self, photo: Photo) -> Pixels:
        """Read a photo at the size of its overlays."""
        with self.unchanged(photo):
            return picture_pixels(self.served, photo.item)

    def _runner(self, position: int) -> Runner:
        item = self.by_position[position].item
        return ImageInputs.of_item(self.served, item).runner(self.served)

    def _load(self, position: int) -> Tensor:
        photo = self.by_position[position]
        with self.unchanged(photo):
            return self.served.reader.prepare(photo.item.source).tensor

    @contextmanager
    def unchanged(self, photo: Photo) -> Iterator[None]:
        """Raise after a read of a file that has changed since the sweep, whatever the read gave.

        All such files are reported at once, since each report makes the stages start again.
        """
        try:
            yield
        finally:
            if photo.has_changed():
                lost = [photo, *(p for p in self.photos if p.has_changed())]
                raise LostImagesError({each.position: _CHANGED for each in lost})


def by_class(photos: Iterable[Photo]) -> dict[int, list[Photo]]:
    classes = defaultdict(list)
    for photo in photos:
        for group in photo.groups:
            classes[group].append(photo)
    return dict(classes)


def distinct(photos: Iterable[Photo]) -> list[Photo]:
    """Keep one of each file's copies."""
    return list({photo.sha256: photo for photo in photos}.values())


def _photo(row: DiscoveryRow, seen: Seen, item: Item) -> Photo:
    assert seen.region is not None
    assert row.predicted is not None
    return Photo(
        position=row.position,
        item=item,
        sha256=seen.sha256 or item.name,
        size=seen.size,
        region=seen.region,
        predicted=row.predicted,
        probability=row.probability or 0.0,
        properties=seen.properties,
    )


def _shuffled(seed: int, key: str) -> bytes:
    return hashlib.sha256(f"{seed} {key}".encode()).digest()
