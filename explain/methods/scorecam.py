"""Score-CAM: a class activation map whose weights need no gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gradsight.explain.backend import rounding
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.runner import Runner
from gradsight.explain.methods.base import METHODS, resized
from gradsight.explain.methods.cam import Cam
from gradsight.explain.methods.sampling import each_sample

_EXACT_SHARE = 1 / 6  # Of the channels. On ResNets they have over 90% of the softmax's weight.
_USUAL_CHANNELS = 2048  # A ResNet-50's. It stands in for a layer that has not run yet.


@METHODS.register("scorecam")
class ScoreCAM(Cam):
    """The regions of the late features that keep the score up when all else is hidden.

    `ReLU(Σₖ softmax(s)ₖ · Aₖ)`, where sₖ is the score of the image times channel k, scaled to run
    from 0 to 1. A softmax suits logits only. For any other number, whose unit is arbitrary, the
    weights are the scores' differences from their mean.

    >>> maps = ScoreCAM(network)(images, targets=3)
    """

    paper = "Wang et al. 2020, arXiv:1910.01279"
    uses_gradients = False

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        activations = self._activations(batch)
        rows = range(len(batch))
        scores = torch.stack([_scores(batch, row, activations[row], weights[row]) for row in rows])
        if batch.runner.quantity:
            shares = (scores - scores.mean(1, keepdim=True)) / scores.shape[1]
        else:
            shares = scores.softmax(1)
        return (shares.to(activations)[:, :, None, None] * activations).sum(1, keepdim=True)

    def check(self, batch: Batch) -> None:
        self._activations(batch)

    def passes(self, size: Sequence[int]) -> int:
        channels: int = self.runner.whole.studies.get(("channels", self.layer), _USUAL_CHANNELS)
        return channels + 1

    def _activations(self, batch: Batch) -> Tensor:
        activations = batch.activation(self.probe(batch))
        batch.runner.whole.studies["channels", self.layer] = activations.shape[1]
        return activations


def _scores(batch: Batch, row: int, activations: Tensor, weights: Tensor) -> Tensor:
    """Score one image under the mask of each of its (C, h, w) channels."""
    shifted = activations - activations.amin((1, 2), keepdim=True)
    peaks = shifted.amax((1, 2), keepdim=True)
    # Flat channels, which are half of a ResNet-50's, all hide the whole image. One stands for all.
    is_flat = peaks.flatten().cpu() == 0
    stand_ins = torch.where(is_flat, is_flat.byte().argmax(), torch.arange(len(peaks)))
    channels, places = stand_ins.unique(return_inverse=True)
    masks = (shifted / torch.where(peaks > 0, peaks, 1))[channels.tolist(), None]

    def scores_by(runner: Runner, masks: Tensor) -> Tensor:
        def score(part: slice) -> Tensor:
            copies = batch.inputs[row] * resized(masks[part], batch.inputs)
            return (runner.logits(copies) * weights).sum(1)

        return each_sample(batch, len(masks), score)

    runner = batch.runner
    if runner.quantity is None:
        runner = rounding.for_weighted_masks(batch, nn.Identity())
    scores = scores_by(runner, masks)
    if runner is not batch.runner:  # The softmax would magnify the rounding of the highest scores.
        highest = scores.topk(math.ceil(_EXACT_SHARE * len(scores))).indices
        scores[highest] = scores_by(batch.runner, masks[highest.tolist()])
    return scores[places]
