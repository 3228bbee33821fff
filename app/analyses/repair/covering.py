"""Right answers with the removed cues covered, where neither model has any help from them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from gradsight.app.analyses.findings.applying import Changer
from gradsight.app.analyses.findings.change import Change, UnsuitableImageError
from gradsight.app.analyses.findings.changes import Paste
from gradsight.app.analyses.gate.counts import PairedCounts
from gradsight.app.analyses.repair.splits import answered_classes
from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.runs.analysis import StageInput
from gradsight.app.service.served import ServedModel


@dataclass(frozen=True)
class Covering:
    """Covers the place in each image that is most like a cue. Only pasted cues can be covered."""

    run: StageInput
    old: ServedModel
    new: ServedModel
    changes: Sequence[Change]
    seed: int

    def old_against_new(self, items: Sequence[Item]) -> PairedCounts | None:
        """Count both models' right answers on the labelled images, if every change is a cue."""
        if len(self._cues) < len(self.changes):
            return None
        pairs = []
        for item, _, covered in self._inputs([item for item in items if item.truths]):
            then, now = (self._answer(served, covered) for served in (self.old, self.new))
            pairs.append((not then.isdisjoint(item.truths), not now.isdisjoint(item.truths)))
        return PairedCounts.of(pairs) if pairs else None

    def shown_against_covered(self, items: Sequence[Item]) -> dict[str, PairedCounts]:
        """Count the new model's right answers in each class, with the cues and without them."""
        pairs = defaultdict(list)
        for item, *inputs in self._inputs(items if self._cues else ()):
            shown, covered = (self._answer(self.new, each) for each in inputs)
            for truth in item.truths:
                pairs[self.new.labels[truth]].append((truth in shown, truth in covered))
        return {label: PairedCounts.of(each) for label, each in pairs.items()}

    @property
    def _cues(self) -> list[Paste]:
        return [change for change in self.changes if isinstance(change, Paste)]

    def _inputs(self, items: Sequence[Item]) -> Iterator[tuple[Item, Tensor, Tensor]]:
        for done, item in enumerate(items):
            self.run.advance("covering the cues", done, len(items))
            try:
                yield item, *self._shown_and_covered(item)
            except (UnsuitableImageError, UserError, OSError):
                continue

    def _shown_and_covered(self, item: Item) -> tuple[Tensor, Tensor]:
        """Fill those places with the cues, and with other content, so that both hide as much."""
        reader = self.old.reader
        with Changer(self.old, self._cues[0], self.seed).scene(item) as (scene, _):
            shown = covered = scene.picture
            for cue in self._cues:
                shown = cue.covering_arms(replace(scene, picture=shown)).changed
                covered = cue.covering_arms(replace(scene, picture=covered)).control
            return reader.preprocessed(shown).tensor, reader.preprocessed(covered).tensor

    def _answer(self, served: ServedModel, inputs: Tensor) -> set[int]:
        logits = self.run.on_device(partial(_logits, served, inputs))
        return set(answered_classes(logits, served.model.activation == "sigmoid"))


def _logits(served: ServedModel, inputs: Tensor) -> Tensor:
    return served.runner.logits(served.runner.place(inputs[None]))[0].cpu()
