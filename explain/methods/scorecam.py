"""Score-CAM: a class activation map whose weights need no gradient."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradsight.explain.axes import at_size, with_axes_of
from gradsight.explain.backend import rounding
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.runner import Runner
from gradsight.explain.methods.base import METHODS, two_sided
from gradsight.explain.methods.cam import Cam
from gradsight.explain.methods.sampling import each_sample

_MOST_ROUNDING, _CORRECTION_STEPS = 0.01, 16
_USUAL_CHANNELS = 2048  # A ResNet-50's. It stands in for a layer that has not run yet.


@METHODS.register("scorecam")
class ScoreCAM(Cam):
    """The regions of the late features that keep the score up when all else is hidden.

    `ReLU(Σₖ softmax(s)ₖ · Aₖ)`, where sₖ is the score of the image times channel k, scaled to run
    from 0 to 1. A softmax suits one class's logit only: it needs that unit, and it is never
    negative. For one class against another, a single logit or any other number, the weights are
    the scores' differences from their mean.

    >>> maps = ScoreCAM(network)(images, targets=3)
    """

    paper = "Wang et al. 2020, arXiv:1910.01279"
    uses_gradients = False

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        activations = self._activations(batch)
        is_one_number = bool(batch.runner.quantity) or two_sided(
            [], batch.logits(self.probe(batch))
        )

        def shares_of(row: int) -> Tensor:
            by_softmax = not (is_one_number or (weights[row] < 0).any())
            scores = _scores(batch, row, activations[row], weights[row], may_round=by_softmax)
            return scores.softmax(0) if by_softmax else (scores - scores.mean()) / len(scores)

        shares = torch.stack([shares_of(row) for row in range(len(batch))])
        return (with_axes_of(shares.to(activations), activations) * activations).sum(
            1, keepdim=True
        )

    def check(self, batch: Batch) -> None:
        self._activations(batch)

    def passes(self, size: Sequence[int]) -> int:
        channels: int = self.runner.whole.studies.get(("channels", self.layer), _USUAL_CHANNELS)
        return channels + 1

    def _activations(self, batch: Batch) -> Tensor:
        activations = batch.activation(self.probe(batch))
        batch.runner.whole.studies["channels", self.layer] = activations.shape[1]
        return activations


def _scores(
    batch: Batch, row: int, activations: Tensor, weights: Tensor, *, may_round: bool
) -> Tensor:
    """Score one image under the mask of each of its (C, h, w) channels."""
    shifted = activations - with_axes_of(activations.flatten(1).amin(1), activations)
    peaks = with_axes_of(shifted.flatten(1).amax(1), shifted)
    # Flat channels, which are half of a ResNet-50's, all hide the whole image. One stands for all.
    is_flat = peaks.flatten().cpu() == 0
    stand_ins = torch.where(is_flat, is_flat.byte().argmax(), torch.arange(len(peaks)))
    channels, places = stand_ins.unique(return_inverse=True)
    masks = (shifted / torch.where(peaks > 0, peaks, 1))[channels.tolist(), None]

    def scores_by(runner: Runner, masks: Tensor) -> Tensor:
        def score(part: slice) -> Tensor:
            copies = batch.inputs[row] * at_size(masks[part], batch.inputs.shape[2:])
            return (runner.logits(copies) * weights).sum(1)

        return each_sample(batch, len(masks), score)

    runner = rounding.for_checked_work(batch) if may_round else batch.runner
    scores = scores_by(runner, masks)
    if runner is not batch.runner:
        lengths = activations.flatten(1).norm(dim=1).cpu().double()
        sizes = torch.zeros_like(scores).index_add(0, places, lengths)
        _correct(scores, sizes, lambda some: scores_by(batch.runner, masks[some.tolist()]))
    return scores[places]


def _correct(scores: Tensor, sizes: Tensor, exact_scores: Callable[[Tensor], Tensor]) -> None:
    """Replace rounded scores, those that shape the map most first, until the rest cannot matter.

    An error in a score is the relative error of its weight, so the few that have been seen bound
    what the other channels can do. `sizes` are the channels' L2 norms.
    """
    order = (scores.softmax(0) * sizes).argsort(descending=True)
    errors, is_rounded = [], torch.ones(len(scores), dtype=torch.bool)
    for some in order.chunk(_CORRECTION_STEPS):
        exact = exact_scores(some)
        errors.append(exact - scores[some])
        scores[some], is_rounded[some] = exact, False
        parts, usual_error = scores.softmax(0) * sizes, torch.cat(errors).square().mean().sqrt()
        if usual_error * parts[is_rounded].sum() <= _MOST_ROUNDING * parts.sum():
            return
