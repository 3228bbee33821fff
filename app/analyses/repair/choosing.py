"""What the images that train nothing say about a repair: whether it is enough, or of any use."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradsight.app.analyses.repair.pairs import NOT_MADE
from gradsight.explain.training.objective import Objective

# These are differences in the mean probability of the right answer.
_MOST_EFFECT = 0.05  # Between the images as they are, or under the control, and under the change.
_MOST_COST = 0.2  # On the images as they are, where the original has its shortcut to help it.
# These are areas under the ROC curve, of which guessing has 0.5.
_LEAST_SEPARATION, _LARGE_LOSS = 0.6, 0.25


@dataclass(frozen=True)
class Chooser:
    """Rates the (N, V, K) logits of a model on the views of the choosing images."""

    objective: Objective
    labels: Sequence[str]
    ids: Sequence[str]  #: The findings'.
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
        right = self.objective.agreement(logits, self.targets)
        as_is = right[:, :1].expand(self.toward.shape)
        for number, name in enumerate(self.ids):
            draws = slice(number, None, len(self.ids))
            made = self.toward[:, draws] != NOT_MADE
            before, control, after = (
                float(each[:, draws][made].mean())
                for each in (as_is, right[:, 1::2], right[:, 2::2])
            )
            if control - after > _MOST_EFFECT:
                return f"{name} still lowers the right answer from {control:.0%} to {after:.0%}"
        before = float(self.objective.agreement(self.original, self.targets)[:, 0].mean())
        if before - (after := float(right[:, 0].mean())) > _MOST_COST:
            return f"the right answer on unchanged images falls from {before:.0%} to {after:.0%}"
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
