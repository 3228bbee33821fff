"""Making a change to the images of a folder, for one model."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from gradsight.app.analyses.findings.change import (
    Change,
    Scene,
    UnsuitableImageError,
    content_seed,
)
from gradsight.app.analyses.findings.swap import OneClassError, candidates
from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.imaging.budget import decoding
from gradsight.app.imaging.reader import Prepared
from gradsight.app.runs.analysis import Case
from gradsight.app.service.further import ImageInputs
from gradsight.app.service.served import ServedModel

_CHANGING_BYTES_A_PIXEL = 60  # Two more pictures, and a few copies of one in float32.


@dataclass(frozen=True)
class Versions:
    """The network's inputs for one image. The last two are None if the change does not suit it."""

    sha256: str
    before: Prepared
    control: Prepared | None = None  #: The very object `before`, where that is the control.
    after: Prepared | None = None
    toward: int | None = None
    source: str | None = None
    skipped: str | None = None


class Changer:
    """A change and a model. It is also a run's `References`, through which donors come."""

    def __init__(self, served: ServedModel, change: Change, seed: int) -> None:
        change.check(served.model.input)
        self._served, self._seed, self.change = served, seed, change
        self._needs_groups = self._has_donors = False
        self._items: Sequence[Item] = ()
        self._positions: Sequence[int] = ()
        self._unreadable: dict[str, str] = {}  # The reasons, by the images' names.
        self._predicting = threading.Lock()

    def positions(self, items: Sequence[Item]) -> Sequence[int]:
        self._items, self._positions = items, self.change.donors(items, self._seed)
        return self._positions

    def take(self, cases: Sequence[Case]) -> None:
        """Take the donors that could not be read as well, in case their reason is needed."""
        self.take_items([self._items[position] for position in self._positions])

    def take_items(self, donors: Sequence[Item]) -> None:
        """Let the change take what it needs from the images at `positions`, one at a time."""
        if not donors or self._has_donors:
            return
        self._needs_groups = True
        try:
            self.change = self.change.with_donors(self._scenes(donors))
        except OneClassError:
            self.change = self._with_rare_donors(donors)
        self._has_donors = True

    def versions(self, item: Item) -> Versions:
        """Read an image and change it. Any thread may, but not the device's."""
        with self.scene(item) as (scene, unchanged):
            try:
                arms = self.change.arms(scene)
            except UnsuitableImageError as reason:
                return Versions(unchanged.sha256, unchanged.before, skipped=str(reason))
            control, after = (
                unchanged.before if arm is scene.picture else self._served.reader.preprocessed(arm)
                for arm in (arms.control, arms.changed)
            )
        return Versions(
            unchanged.sha256, unchanged.before, control, after, arms.toward, arms.source
        )

    def _with_rare_donors(self, donors: Sequence[Item]) -> Change:
        """Choose again by the predicted classes, since a blind choice may miss a rare one."""
        if any(donor.truth is None for donor in donors):
            drawn = candidates(len(self._items), np.random.default_rng(self._seed % 2**64))
            scenes = self._scenes([self._items[position] for position in drawn])
            items = [replace(scene.item, truth=scene.group) for scene in scenes]
            donors = [items[position] for position in self.change.donors(items, self._seed)]
        try:
            return self.change.with_donors(self._scenes(donors))
        except OneClassError:
            if not self._unreadable:
                raise
        name, reason = min(self._unreadable.items())
        raise UserError(
            "A swap needs two classes of at least two images each, which the images that can be "
            f"read do not have. One that cannot be read is {name}: {reason}"
        )

    def _scenes(self, items: Sequence[Item]) -> Iterator[Scene]:
        for item in items:
            try:
                with self.scene(item) as (scene, _):
                    yield scene
            except (UserError, OSError) as error:
                self._unreadable[item.name] = item.error or str(error)

    @contextmanager
    def scene(self, item: Item) -> Iterator[tuple[Scene, Versions]]:
        """Read an image for one block, together with its input as it is."""
        reader = self._served.reader
        with decoding(reader.max_decoding_bytes, _CHANGING_BYTES_A_PIXEL):
            picture = reader.picture(item.source)
            sha256, before = item.source.file_digest().hex(), reader.preprocessed(picture)
            group = item.truth
            if group is None and self._needs_groups:
                group = self._predicted(item, before)
            seed = content_seed(self._seed, sha256)
            yield (
                Scene(item, picture, reader.spec, before.frame, seed, group),
                Versions(sha256, before),
            )

    def _predicted(self, item: Item, prepared: Prepared) -> int:
        runner = ImageInputs.of_item(self._served, item).runner(self._served)
        with self._predicting:  # A model with no thread of its own runs on the caller's.
            logits = self._served.call(lambda: runner.logits(runner.place(prepared.tensor[None])))
        return int(logits.argmax())
