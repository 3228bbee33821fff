"""Both models' accuracy with the removed cues covered, where the original has no help from them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from gradsight.app.analyses.findings.applying import Changer
from gradsight.app.analyses.findings.change import Change, UnsuitableImageError
from gradsight.app.analyses.findings.changes import Paste
from gradsight.app.analyses.gate.counts import PairedCounts
from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.runs.analysis import StageInput
from gradsight.app.service.served import ServedModel


def counts_when_covered(
    run: StageInput,
    old: ServedModel,
    new: ServedModel,
    changes: Sequence[Change],
    items: Sequence[Item],
    seed: int,
) -> PairedCounts | None:
    """Count right answers on the labelled images. Only pasted cues can be covered."""
    cues = [change for change in changes if isinstance(change, Paste)]
    if len(cues) < len(changes):
        return None
    labelled, pairs = [item for item in items if item.truths], []
    for done, item in enumerate(labelled):
        run.advance("covering the cues", done, len(labelled))
        try:
            inputs = _covered(old, cues, item, seed)
        except (UnsuitableImageError, UserError, OSError):
            continue
        then, now = (run.on_device(partial(_answer, served, inputs)) for served in (old, new))
        pairs.append((then in item.truths, now in item.truths))
    return PairedCounts.of(pairs) if pairs else None


def _covered(served: ServedModel, cues: Sequence[Paste], item: Item, seed: int) -> Tensor:
    with Changer(served, cues[0], seed).scene(item) as (scene, _):
        picture = scene.picture
        for cue in cues:
            picture = cue.covering_arms(replace(scene, picture=picture)).control
        return served.reader.preprocessed(picture).tensor


def _answer(served: ServedModel, inputs: Tensor) -> int:
    return int(served.runner.logits(served.runner.place(inputs[None])).argmax())
