"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications.

Each 6 x 6 tile of the input and each kernel is transformed so that their convolution becomes 36
matrix products, whose results are transformed back to 4 x 4 pixels. See Lavin and Gray 2015,
arXiv:1509.09308.

The rounding is about three times a direct convolution's, and differs between neighbouring pixels.
In a flat region it would decide a pooling's winner, so no gradient is taken through this form.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_STEP, _TILE = 4, 6
# With the point at infinity, these are where the polynomials are evaluated.
_POINTS = (0, 1, -1, 0.5, -2)
# With fewer channels the transforms cost what the products save. With more, the transformed
# weights, which are four times as large, take too much memory.
_CHANNELS = range(64, 257)
_LEAST_TILES = 16  # With fewer in an image, reading the weights takes longer than multiplying.
_CACHE_BYTES = 3 * 2**20  # Images go through in groups whose tiles stay in the cache.


def suits_weight(weight: Tensor) -> bool:
    return weight.shape[2:] == (3, 3) and all(count in _CHANNELS for count in weight.shape[:2])


def suits_size(height: int, width: int) -> bool:
    return math.ceil(height / _STEP) * math.ceil(width / _STEP) >= _LEAST_TILES


class Winograd:
    """A convolution with a stride and a padding of 1. It is called as a `Product` is."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        to_points = _powers(3)
        kernels = torch.kron(to_points, to_points) @ weight.double().permute(2, 3, 1, 0).reshape(
            9, -1
        )
        self._kernels = kernels.float().view(_TILE**2, weight.shape[1], len(weight))
        self._bias = bias

    def __call__(self, x: Tensor, addend: Tensor | None = None, relu: bool = False) -> Tensor:
        count, _, height, width = x.shape
        rows, columns = math.ceil(height / _STEP), math.ceil(width / _STEP)
        y = x.new_empty(count, rows, _STEP, columns, _STEP, self._kernels.shape[2])
        image_bytes = rows * columns * _TILE**2 * max(self._kernels.shape[1:]) * x.element_size()
        group = max(1, _CACHE_BYTES // image_bytes)
        for images, results in zip(x.split(group), y.split(group), strict=True):
            self._fill(results, images)
        y = y.view(count, rows * _STEP, columns * _STEP, -1)[:, :height, :width]
        y = y.contiguous().movedim(3, 1)
        y = y if addend is None else y.add_(addend)
        return y.relu_() if relu else y

    def _fill(self, results: Tensor, images: Tensor) -> None:
        """`results` is (N, rows, 4, columns, 4, C), and may reach past the images' edges."""
        count, rows, _, columns, _, _ = results.shape
        _, channels, height, width = images.shape
        margins = 0, 0, 1, columns * _STEP + 1 - width, 1, rows * _STEP + 1 - height
        padded = F.pad(images.movedim(1, 3), margins)
        tiles = padded.unfold(1, _TILE, _STEP).unfold(2, _TILE, _STEP).permute(4, 5, 0, 1, 2, 3)
        of_input, of_output = _transforms()
        transformed = _on_both_axes(of_input, tiles).view(_TILE**2, -1, channels)
        products = torch.bmm(transformed, self._kernels).unflatten(0, (_TILE, _TILE))
        if self._bias is not None:  # What is added at the point (1, 1) reaches every pixel once.
            products[1, 1] += self._bias
        pixels = _on_both_axes(of_output, products).view(_STEP, _STEP, count, rows, columns, -1)
        results.copy_(pixels.permute(2, 3, 0, 4, 1, 5))


def _on_both_axes(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Multiply by `matrix` along the first two axes. The others are flattened."""
    along_first = matrix @ tiles.reshape(_TILE, -1)
    return matrix @ along_first.view(len(matrix), _TILE, -1)


@cache
def _transforms() -> tuple[Tensor, Tensor]:
    """The paper's Bᵀ and Aᵀ, for the input and the output."""
    of_input, of_output = torch.linalg.inv(_powers(_TILE)).T, _powers(_STEP).T
    return of_input.float().contiguous(), of_output.float().contiguous()


def _powers(terms: int) -> Tensor:
    """The matrix that evaluates a polynomial of this many terms at each point."""
    at_points = [[point**power for power in range(terms)] for point in _POINTS]
    at_infinity = [0] * (terms - 1) + [1]
    return torch.tensor([*at_points, at_infinity], dtype=torch.float64, device="cpu")
