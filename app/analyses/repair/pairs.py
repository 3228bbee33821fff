"""Images as a repair trains on them: each as it is, and under each finding's change and control."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gradsight.app.analyses.findings.applying import Changer
from gradsight.app.analyses.findings.change import Arms, Change, Scene, UnsuitableImageError
from gradsight.app.analyses.findings.changes import Paste
from gradsight.app.analyses.findings.swap import OneClassError, Swap
from gradsight.app.analyses.repair.splits import ImageFacts
from gradsight.app.datasets import Item
from gradsight.app.errors import UserError, describe
from gradsight.app.imaging.decode import Picture
from gradsight.app.runs.analysis import LostImagesError
from gradsight.app.service.served import ServedModel

#: In `Pairs.toward`: the change favours no known class; it does not suit the image.
ANY_CLASS, NOT_MADE = -1, -2
_BATCH_IMAGES = 8


@dataclass(frozen=True)
class Pairs:
    """Some images, with the same draws for each. Draw n is of finding n modulo their number."""

    views: Tensor  #: (N, 1 + 2 * draws, C, H, W). A pair that is not made is the image twice.
    truths: Tensor  #: (N, K), multi-hot.
    toward: Tensor  #: (N, draws). The class that each change should favour.


class PairMaker:
    """Makes the pairs of one split's images. A swap takes its backgrounds from that split too.

    Each finding's draws are by turns as it was tested, and varied. On its own class, a cue is put
    over the real one in place of the first kind. `lender` is for a split that has too few images
    to lend each other backgrounds.
    """

    def __init__(
        self,
        served: ServedModel,
        changes: Sequence[Change],
        items: Sequence[Item],
        facts: Mapping[int, ImageFacts],
        positions: Sequence[int],
        seed: int,
        lender: "PairMaker | None" = None,
    ) -> None:
        self.positions, self._served, self._facts = positions, served, facts
        self.findings = len(changes)
        self.unsuited: dict[int, str] = {}  #: By finding, why its latest pair was not made.
        self._items = {n: items[n].labelled(facts[n].classes) for n in positions}
        self._changers = [Changer(served, change, seed) for change in changes]
        own = list(self._items.values())
        for number, changer in enumerate(self._changers):
            try:
                changer.take_items([own[n] for n in changer.positions(own)])
            except OneClassError:
                if lender is None:
                    raise
                self._changers[number] = lender._changers[number]
        self._favoured = [favoured_by(change, served) for change in changes]

    def pairs(self, positions: Sequence[int], draws: Sequence[int]) -> Pairs:
        """Read and change images. Any thread may, but not the device's."""
        with ThreadPoolExecutor(torch.get_num_threads(), "gradsight pairs") as threads:
            each_of = threads.map if torch.get_num_threads() > 1 else map
            views, toward = zip(*each_of(partial(self._views, draws), positions), strict=True)
        truths = np.zeros((len(positions), len(self._served.labels)), np.float32)
        for row, position in zip(truths, positions, strict=True):
            row[list(self._facts[position].classes)] = 1
        # torch.stack would start an OpenMP team on this thread.
        return Pairs(*(torch.from_numpy(np.array(each)) for each in (views, truths, toward)))

    def _views(self, draws: Sequence[int], position: int) -> tuple[np.ndarray, list[int]]:
        try:
            return self._changed(draws, position)
        except (UserError, OSError) as error:
            raise LostImagesError({position: describe(error)}) from error

    def _changed(self, draws: Sequence[int], position: int) -> tuple[np.ndarray, list[int]]:
        reader = self._served.reader
        with self._changers[0].scene(self._items[position]) as (scene, unchanged):
            if unchanged.sha256 != self._facts[position].sha256:
                raise UserError("The file changed during the repair.")
            views = np.stack([unchanged.before.tensor.numpy()] * (1 + 2 * len(draws)))
            toward = [NOT_MADE] * len(draws)
            for pair, draw in enumerate(draws):
                number = draw % self.findings
                try:
                    arms = self._arms(replace(scene, draw=draw))
                except (UnsuitableImageError, UserError) as reason:
                    self.unsuited[number] = str(reason)
                    continue
                views[1 + 2 * pair] = reader.preprocessed(arms.control).tensor.numpy()
                views[2 + 2 * pair] = reader.preprocessed(arms.changed).tensor.numpy()
                toward[pair] = self._favoured[number] if arms.toward is None else arms.toward
        return views, toward

    def _arms(self, scene: Scene) -> Arms:
        """Make a finding's pair. After its first, the other findings fall on both arms alike.

        Otherwise every view would keep one shortcut, and the model could take whichever is left.
        """
        turn, number = divmod(scene.draw, self.findings)
        changes = [changer.change for changer in self._changers]
        own = changes[number]
        others = sorted(changes[:number] + changes[number + 1 :], key=swaps_first) if turn else []
        if not isinstance(own, Swap):
            return self._own_arms(self._mixed(scene, scene.picture, others))
        arms = self._own_arms(scene)
        control, changed = (
            self._mixed(scene, each, others) for each in (arms.control, arms.changed)
        )
        return replace(arms, control=control.picture, changed=changed.picture)

    def _own_arms(self, scene: Scene) -> Arms:
        turn, number = divmod(scene.draw, self.findings)
        change = self._changers[number].change
        if turn % 2:
            return change.varied_arms(scene)
        if isinstance(change, Paste) and self._favoured[number] in scene.item.truths:
            return change.covering_arms(scene)
        return change.arms(scene)

    def _mixed(self, scene: Scene, picture: Picture, changes: Sequence[Change]) -> Scene:
        """Put either arm of each change on a picture, with draws that are apart from the pair's."""
        for number, change in enumerate(changes, 1):
            drawn = replace(self._showing(scene, picture), draw=scene.draw + (number << 32))
            picture = change.either_arm(drawn)
        return self._showing(scene, picture)

    def _showing(self, scene: Scene, picture: Picture) -> Scene:
        if picture.image.size == scene.picture.image.size:
            return replace(scene, picture=picture)
        return replace(
            scene, picture=picture, frame=self._served.reader.preprocessed(picture).frame
        )


def swaps_first(change: Change) -> bool:
    """Order changes so that no swap takes a pasted cue away again."""
    return not isinstance(change, Swap)


def in_batches(positions: Sequence[int], size: int = _BATCH_IMAGES) -> list[Sequence[int]]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]


def favoured_by(change: Change, served: ServedModel) -> int:
    """Give the class of which a change is a cue, or `ANY_CLASS`."""
    label = change.favours if isinstance(change, Paste) else None
    index = None if label is None else served.labels.find(f"label:{label}")
    return ANY_CLASS if index is None else index
