"""LIME: a linear model of the network near one image."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from gradsight.explain.methods.base import METHODS
from gradsight.explain.methods.superpixels import Surrogate
from gradsight.explain.settings import setting


@METHODS.register("lime")
@dataclass(eq=False)
class Lime(Surrogate):
    """How much showing each superpixel raises the probability, on copies near the image.

    Each copy shows a superpixel with chance ½. The values are the coefficients of a ridge
    regression in which a copy counts `exp(-d² / 2·kernel_width²)`, with d the cosine distance from
    its choice of superpixels to all of them. The kernel and the ridge are the `lime` package's.

    >>> maps = Lime(network, nn.Softmax(-1), segments=20, samples=200)(images)
    """

    _: KW_ONLY
    kernel_width: float = setting(0.25, "Larger counts distant copies more.", low=0.1, high=100)
    ridge: float = setting(1.0, "The penalty on the coefficients' squares.", low=0, high=1e6)

    paper = "Ribeiro et al. 2016, arXiv:1602.04938"

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        shown = torch.rand(self.samples, count, generator=generator) < 0.5
        shown[0] = True
        return shown

    def fit(self, shown: Tensor, scores: Tensor) -> Tensor:
        distances = 1 - shown.mean(1).sqrt()
        nearness = torch.exp(-((distances / self.kernel_width) ** 2) / 2)
        # Centring the columns leaves the intercept out of the system, and out of the penalty.
        centred = shown - nearness @ shown / nearness.sum()
        weighted = nearness * centred.T
        system = weighted @ centred + self.ridge * torch.eye(shown.shape[1])
        inverse: Tensor = torch.linalg.pinv(system, hermitian=True)
        return inverse @ (weighted @ (scores - scores[0]))
