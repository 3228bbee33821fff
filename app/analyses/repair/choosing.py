"""What the images that train nothing say about a repair: whether it is enough, or of any use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsight.app.analyses.findings.change import Change
from gradsight.app.analyses.findings.swap import Swap
from gradsight.app.analyses.repair.pairs import NOT_MADE
from gradsight.explain.training.objective import Objective

_MOST_EFFECT = 0.12  # The share of the right answer's log-odds that a change may still take.
# The accuracy that may be lost on unchanged images. There the original has its shortcut, and a mark
# is often a perfect one. A background is tied into the features, so any loss may be won back.
_MOST_COST, _MOST_COST_OF_A_SWAP = 0.25, 0.03
# A last layer can cancel a change on average while the features still lose the class to it. Its
# loss is then above this share of a guess's.
_NEAR_A_GUESS = 0.75
# These are areas under the ROC curve, of which guessing has 0.5.
_LEAST_SEPARATION, _LARGE_LOSS = 0.6, 0.25


@dataclass(frozen=True)
class Chooser:
    """Rates the (N, V, K) logits of a model on the views of the choosing images."""

    objective: Objective
    labels: Sequence[str]
    changes: Mapping[str, Change]  #: By the findings' ids.
    original: Tensor  #: The logits before any repair.
    truths: Tensor
    toward: Tensor

    @property
    def targets(self) -> Tensor:
        return self.objective.targets(self.truths, self.original[:, 0])

    def loss(self, logits: Tensor) -> float:
        return self.objective.worst_loss(logits, self.targets)

    def shortfall(self, logits: Tensor) -> str | None:
        """Say why more of the network should be trained, if it should."""
        if confused := self.confused(logits):
            return f"it can no longer tell {confused}"
        margins = self.objective.margins(logits, self.targets)
        for number, name in enumerate(self.changes):
            draws = slice(number, None, len(self.changes))
            made = self.toward[:, draws] != NOT_MADE
            control, after = (margins[:, arm::2][:, draws][made].mean() for arm in (1, 2))
            if control > 0 and (share := float(1 - after / control)) > _MOST_EFFECT:
                return f"{name} still takes {share:.0%} of the right answer's margin"
        before, after = (
            (self.objective.margins(each, self.targets)[:, 0] > 0).float().mean()
            for each in (self.original, logits)
        )
        has_swap = any(isinstance(change, Swap) for change in self.changes.values())
        if before - after > (_MOST_COST_OF_A_SWAP if has_swap else _MOST_COST):
            return f"its accuracy on unchanged images falls from {before:.0%} to {after:.0%}"
        if self.loss(logits) > _NEAR_A_GUESS * self.loss(torch.zeros_like(logits)):
            return "it does little better than a guess under each image's worst change"
        return None

    def confused(self, logits: Tensor) -> str | None:
        """Name the classes that the original tells apart on plain images, and the repair cannot."""
        before = self.objective.separations(self.original[:, :1], self.truths)
        after = self.objective.separations(logits, self.truths)
        lost = [
            classes
            for classes, separation in after.items()
            if separation < min(_LEAST_SEPARATION, before[classes] - _LARGE_LOSS)
        ]
        if not lost:
            return None
        names = [f"“{self.labels[each]}”" for each in min(lost, key=after.__getitem__)]
        return " from ".join(names) if len(names) > 1 else f"which images have {names[0]}"
