"""Kernel SHAP: Shapley values by weighted regression."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from gradsight.explain.methods.base import METHODS
from gradsight.explain.methods.superpixels import ABOUT_SAMPLES, Surrogate
from gradsight.explain.settings import setting


@METHODS.register("kernel_shap")
@dataclass(eq=False)
class KernelShap(Surrogate):
    """Each superpixel's Shapley value: its fair share of the probability's rise from a blank image.

    The values sum to that rise. Sets of superpixels are drawn by the Shapley kernel, each with its
    complement, which lowers the variance. If `samples` covers every set, the values are exact.

    >>> maps = KernelShap(network, nn.Softmax(-1), segments=20, samples=200)(images)
    """

    _: KW_ONLY
    samples: int = setting(2000, ABOUT_SAMPLES, low=2, high=50_000)

    paper = "Lundberg and Lee 2017, arXiv:1705.07874"
    copies_a_draw = 2

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Choose the sets, of which the first is empty and the last is full."""
        if 2**count <= self.samples:
            return (torch.arange(2**count)[:, None] >> torch.arange(count)) % 2 == 1
        pairs, chances = self.samples // 2, _size_weights(torch.arange(1, count), count)
        sizes = 1 + torch.multinomial(chances, pairs, replacement=True, generator=generator)
        shown = torch.rand(pairs, count, generator=generator).argsort(1) < sizes[:, None]
        shown[0] = False
        return torch.cat([shown, ~shown.flip(0)])

    def fit(self, shown: Tensor, scores: Tensor) -> Tensor:
        count = shown.shape[1]
        equal_share = (scores[-1] - scores[0]) / count
        sets, sizes = shown[1:-1], shown[1:-1].sum(1)
        # The unknowns are the departures from equal shares. Centred rows make them sum to zero.
        centred = sets - sizes[:, None] / count
        departures = scores[1:-1] - scores[0] - sizes * equal_share
        weighted = centred.T
        if 2**count <= self.samples:  # Drawn sets have the kernel in their frequency instead.
            sets_of_size = torch.tensor([math.comb(count, int(size)) for size in sizes.tolist()])
            weighted = weighted * _size_weights(sizes, count) / sets_of_size
        inverse: Tensor = torch.linalg.pinv(weighted @ centred, rtol=1e-10, hermitian=True)
        return equal_share + inverse @ (weighted @ departures)


def _size_weights(sizes: Tensor, count: int) -> Tensor:
    """Compute the Shapley kernel's total over the sets of each size, up to a factor."""
    return 1 / (sizes * (count - sizes))
