"""Score-CAM: a class activation map whose weights need no gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.methods.base import METHODS, resized
from gradsight.explain.methods.cam import Cam
from gradsight.explain.methods.sampling import each_sample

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
    masks = shifted / torch.where(peaks > 0, peaks, 1)

    def score(channels: slice) -> Tensor:
        copies = batch.inputs[row] * resized(masks[channels, None], batch.inputs)
        return (batch.runner.logits(copies) * weights).sum(1)

    return each_sample(batch, len(masks), score)
