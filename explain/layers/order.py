"""Telling whether a layer's tokens lie in the order of the image's patches.

A shape cannot say. Patches may be oblong or taken column by column, and some networks sort, flip or
prune their tokens between blocks. A map from such a layer looks like any other, but is scrambled.
"""

import itertools
from collections import Counter

import torch
from torch import Tensor

from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.axes import cell_at, pooled_to

_CHANNELS_COMPARED = 8
# The cells that are tested, as shares of the depth, the height and the width.
_TESTED = ((0.5, 0.2, 0.8), (0.3, 0.8, 0.2), (0.9, 0.5, 0.3))


def follows_patches(cells: Tensor, image: Tensor) -> bool:
    """Whether most of a few (1, C, h, w) cells depend on their own patch, and not on another."""
    generator, sides = torch.Generator().manual_seed(0), cells.shape[2:]
    shares = []
    for tested in _TESTED:
        place = [int(at * side) for at, side in zip(tested[-len(sides) :], sides, strict=True)]
        cotangent = torch.randn(cells.shape[:2], generator=generator).to(cells)
        (gradient,) = pull_back([cell_at(cells, place)], [image], [cotangent])
        reach = pooled_to(gradient.abs().sum(1, keepdim=True), sides)
        shares.append(float(cell_at(reach, place)[0, 0] / reach.max()))
    return sum(share < 0.1 for share in shares) < 2


class TokenPlaces:
    """Follows tokens through one pass, by finding exact copies of them in other cells.

    Show it the (1, C, h, w) tensors that carry the whole gradient, in the order they are computed.
    """

    def __init__(self) -> None:
        self._size: tuple[int, ...] = ()
        self._tokens: list[tuple[float, ...]] = []
        #: For each token, where in the image it came from, as a share of each side.
        self._places: list[tuple[float, ...]] = []

    def see(self, cells: Tensor) -> None:
        counts = Counter(self._tokens)
        known = {t: p for t, p in zip(self._tokens, self._places, strict=True) if counts[t] == 1}
        if cells.shape[2:] != self._size:
            self._size = tuple(cells.shape[2:])
            self._places = self._centres()
        self._tokens = list(map(tuple, cells[0, :_CHANNELS_COMPARED].flatten(1).T.tolist()))
        self._places = [known.get(t, p) for t, p in zip(self._tokens, self._places, strict=True)]

    def are_scrambled(self) -> bool:
        """Whether over a quarter of the tokens last seen lie in another cell than their own."""
        distances = (
            max(abs(a - b) * side for a, b, side in zip(place, centre, self._size, strict=True))
            for place, centre in zip(self._places, self._centres(), strict=True)
        )
        return 4 * sum(distance > 0.75 for distance in distances) > len(self._places)

    def _centres(self) -> list[tuple[float, ...]]:
        """List the centres of the cells in row order, as shares of each side."""
        along = ([(n + 0.5) / side for n in range(side)] for side in self._size)
        return list(itertools.product(*along))
