"""The input gradient, alone and times the input."""

from collections.abc import Sequence

from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.probes import AT_INPUT, Probe
from gradsight.explain.methods.base import METHODS, Explainer


@METHODS.register("gradient")
class Gradient(Explainer):
    """How much a small change to each pixel moves the score.

    `∂score / ∂x`. By default the map is its largest magnitude over the channels.

    >>> maps = Gradient(network)(images, targets=[3, 7])
    """

    paper = "Simonyan et al. 2013, arXiv:1312.6034"
    is_slope = True

    def probe(self, batch: Batch) -> Probe:
        return AT_INPUT

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        return batch.gradient(weights, self.probe(batch))

    def passes(self, size: Sequence[int]) -> int:
        return 2


@METHODS.register("input_x_gradient")
class InputXGradient(Gradient):
    """Each pixel's first-order contribution to the score.

    `x · ∂score / ∂x`, where x is the normalised input: a pixel of the mean colour gets nothing.

    >>> maps = InputXGradient(network)(images, targets=3, versus=7)
    """

    paper = "Shrikumar et al. 2016, arXiv:1605.01713"
    default_sign = "signed"
    is_slope = False

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        return batch.inputs * super().attribute(batch, weights)
