"""What training minimises, and how well a network does on images that trained nothing."""

from dataclasses import dataclass
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

_FEWEST_TO_RANK = 4  # Images on each side of a comparison of two classes.


def pair_differences(views: Tensor) -> Tensor:
    """Subtract each control from its change, which gives (N, pairs, ...)."""
    return views[:, 2::2] - views[:, 1::2]


def change_effects(views: Tensor) -> Tensor:
    """Subtract from each change its control, and then the image as it is."""
    return torch.cat([pair_differences(views), views[:, 2::2] - views[:, :1]], 1)


@dataclass(frozen=True)
class Objective:
    """The right answer on every view, and the same logits with a change as without it.

    All logits have one column a class. Only the `taught` classes learn from labels. For the others,
    the right answer is the one that the original network gave on the image as it is.
    """

    independent: bool  #: Whether each class has a sigmoid of its own.
    taught: Tensor  #: (K,) bool.
    #: Without this, the image as it is counts only in the penalty. That is for pasted patches,
    #: where a class that always has the cue would be the one class never seen without a patch.
    fits_unchanged: bool = True

    def targets(self, truths: Tensor, original: Tensor) -> Tensor:
        """Make (N, K) probabilities from multi-hot labels and the original network's logits."""
        taught = self.taught.to(truths.device)
        if self.independent:
            return torch.where(taught, truths, original.sigmoid())
        kept, labels = original.softmax(1), truths * taught
        counts = labels.sum(1, keepdim=True)
        # A label decides only how the taught classes share the probability that they had.
        shared = labels / counts.clamp(min=1) * (kept * taught).sum(1, keepdim=True)
        return torch.where(taught & (counts > 0), shared, kept)

    def losses(self, logits: Tensor, targets: Tensor, strength: float) -> Tensor:
        """Give each image's loss. `strength` weighs the squares of its changes' effects."""
        fitted = logits if self.fits_unchanged else logits[:, 1:]
        return self._cross_entropies(fitted, targets).mean(1) + strength * self.penalties(logits)

    def penalties(self, logits: Tensor) -> Tensor:
        """Give the mean square of the changes' effects on each image."""
        effects = change_effects(logits)
        if not self.independent:  # A softmax ignores what all logits share.
            effects = effects - effects.mean(2, keepdim=True)
        return effects.square().sum(2).mean(1)

    def worst_loss(self, logits: Tensor, targets: Tensor) -> float:
        """Average the cross-entropy of each image's worst view, by which repairs are ranked."""
        worst = self._cross_entropies(_with_implied_views(logits), targets).amax(1)
        return float(worst.mean().nan_to_num(torch.inf, torch.inf))

    def margins(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Give the (N, V) lead of the right answer, which is negative where a view is wrong."""
        if self.independent:
            return (logits * (targets[:, None] - 0.5).sign()).amin(2)
        is_right = (targets == targets.amax(1, keepdim=True))[:, None]
        right, wrong = (logits.where(each, -torch.inf).amax(2) for each in (is_right, ~is_right))
        return right - wrong

    def separations(self, logits: Tensor, truths: Tensor) -> dict[tuple[int, ...], float]:
        """Measure how well the logits tell classes apart, on each image's worst view.

        It is the area under the ROC curve: for two classes of a softmax, or for one independent
        class against its absence.
        """
        views, has = _with_implied_views(logits), truths > 0
        classes = (self.taught & (has.sum(0) >= _FEWEST_TO_RANK)).nonzero().flatten().tolist()
        found: dict[tuple[int, ...], float] = {}
        for own, *other in combinations(classes, 1 if self.independent else 2):
            scores = views[..., own] - views[..., other].sum(2)
            is_other = has[:, other].all(1) & ~has[:, own]
            if is_other.sum() >= _FEWEST_TO_RANK:
                lead = scores[has[:, own]].amin(1)[:, None] - scores[is_other].amax(1)
                found[own, *other] = float(lead.sign().mean() + 1) / 2
        return found

    def _cross_entropies(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets = targets[:, None].expand_as(logits)
        if self.independent:
            return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(2)
        return -(targets * logits.log_softmax(2)).sum(2)


def _with_implied_views(logits: Tensor) -> Tensor:
    """Add the logits that the image would have with each change undone.

    Where a cue is on every image of its class, no view shows that class without it. Without these
    views, a network that still needs the cue would look perfect.
    """
    return torch.cat([logits, logits[:, :1] - pair_differences(logits)], 1)
