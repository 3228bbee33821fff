"""Telling from a layer's shape, and from the layers before it, where its spatial grid lies."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import Tensor, nn

from gradsight.explain.layers.layer import Grid

_CHANNELS_FIRST = (
    nn.Conv2d,
    nn.ConvTranspose2d,
    nn.BatchNorm2d,
    nn.GroupNorm,
    nn.MaxPool2d,
    nn.AvgPool2d,
    nn.AdaptiveAvgPool2d,
    nn.Conv3d,
    nn.ConvTranspose3d,
    nn.BatchNorm3d,
    nn.InstanceNorm3d,
    nn.MaxPool3d,
    nn.AvgPool3d,
    nn.AdaptiveAvgPool3d,
)
_MOST_EXTRA_TOKENS = 17  # Class, distillation and register tokens.

_Sides = tuple[int, ...]


class GridReader:
    """Finds the grid in each layer's output for one image or volume of this size.

    Call `grid_of` in the order in which the layers finish, because earlier shapes help to interpret
    later ones. A module that knows better has a `grid_layout` of "channels_last" or "none".
    """

    def __init__(self, size: _Sides) -> None:
        self._size = size
        self._images: dict[tuple[int, ...], Grid | None] = {}
        self._convolved: list[_Sides] = []
        self._frames: dict[tuple[int, ...], Grid] = {}
        self._token_grids: list[Grid] = []
        self._token_counts: set[int] = set()
        self._token_shapes: set[tuple[int, ...]] = set()

    def grid_of(self, module: nn.Module, output: Tensor) -> Grid | None:
        if getattr(module, "grid_layout", None) == "none":
            return None
        grid = None
        if output.ndim == len(self._size) + 2 and len(output) == 1:
            grid = self._image_grid(module, output)
        elif output.ndim == 4 and self._size[:-2] == (len(output),):
            grid = self._frames_grid(module, output)
        elif output.ndim == 3 and not self._channels_lead(*output.shape[1:]):
            grid = self._token_grid(*output.shape[:2])
            self._token_shapes.add(output.shape[1:])
        if grid is None or math.prod(grid.sides[-2:]) <= 1:
            return None
        return replace(grid, image=self._size, extra_tokens=grid.first_token)

    def _image_grid(self, module: nn.Module, output: Tensor) -> Grid | None:
        shape = tuple(output.shape)
        first, last = Grid("channels_first", shape[2:]), Grid("channels_last", shape[1:-1])
        if getattr(module, "grid_layout", None) == "channels_last":
            return last
        if isinstance(module, _CHANNELS_FIRST):
            self._images[shape] = first
            self._convolved.append(first.sides)
        elif isinstance(module, nn.Linear):
            self._images[shape] = last
        elif shape not in self._images:
            # Attention's output is (N, heads, tokens, width).
            if output.ndim == 4 and shape[2] in self._token_counts:
                return None
            return min(first, last, key=self._oddness)
        elif len(set(shape[1:])) == 1 and output.stride(1) == 1:
            return first  # Channels-last values, permuted back.
        return self._images[shape]

    def _frames_grid(self, module: nn.Module, output: Tensor) -> Grid | None:
        """Read a 2D layer's output that has a row for each of the input's frames."""
        frames, _, height, width = shape = tuple(output.shape)
        if isinstance(module, _CHANNELS_FIRST):
            self._frames[shape] = Grid("frames", (frames, height, width))
        return self._frames.get(shape)

    def _oddness(self, grid: Grid) -> tuple[float, bool]:
        """How far a grid's proportions are from the input's, and whether no convolution gave it.

        Depth is left out of the proportions, since networks reduce it at a pace of its own.
        """
        *_, height, width = grid.sides
        skew = abs(math.log(height * self._size[-1] / (width * self._size[-2])))
        return skew, grid.sides not in self._convolved

    def _channels_lead(self, a: int, b: int) -> bool:
        """Whether (1, a, b) is pooled features, transposed tokens or a flattened image."""
        if a == b or (a, b) in self._token_shapes:
            return False
        flattened = any(s[1] == a and math.prod(s[2:]) == b for s in self._images)
        return b == 1 or flattened or (b, a) in self._token_shapes

    def _token_grid(self, first_axis: int, second_axis: int) -> Grid | None:
        tokens = first_axis if second_axis == 1 else second_axis
        self._token_counts.add(tokens)
        # The tokens are split into windows, so they do not form one grid.
        if 1 not in (first_axis, second_axis):
            return None
        if self._token_grids and tokens == self._token_grids[-1].first_token:
            return None  # Only the class and register tokens are left, without any patches.
        for sizes, most_extra in self._candidates():
            fitting = [sides for sides in sizes if 0 <= tokens - math.prod(sides) <= most_extra]
            if fitting:
                sides = max(fitting, key=math.prod)
                extra = tokens - math.prod(sides)
                grid = Grid("tokens" if first_axis == 1 else "tokens_first", sides, extra)
                self._token_grids.append(grid)
                return grid
        return None

    def _candidates(self) -> list[tuple[Iterable[_Sides], int]]:
        """Grids to try in turn, with how many extra tokens each may have.

        Once there are patches, a new grid must follow from an old one. Otherwise pruned tokens and
        learned queries, which lie nowhere, would fit some grid by chance.
        """
        if self._frames:  # Tokens that sum up a frame each must not be taken for patches.
            return [([grid.sides for grid in self._frames.values()], 1)]
        if not self._token_grids:
            return [(g, _MOST_EXTRA_TOKENS) for g in (self._merged_grids(), self._patch_grids())]
        known = self._convolved + [grid.sides for grid in self._token_grids]
        halved = [_halved(sides, axes) for axes in self._merged_axes() for sides in known]
        extra = max(1, self._token_grids[-1].first_token)
        return [(known + halved, extra), (known, _MOST_EXTRA_TOKENS)]

    def _merged_axes(self) -> range:
        """How many of the last axes merging may halve: two, or in a volume all three too."""
        return range(2, len(self._size) + 1)

    def _merged_grids(self) -> Iterator[_Sides]:
        """The grids of the convolutions so far, and what merging patches makes of them."""
        for axes in self._merged_axes():
            for sides in dict.fromkeys(self._convolved):
                while math.prod(sides[-2:]) > 1:
                    yield sides
                    sides = _halved(sides, axes)

    def _patch_grids(self) -> Iterator[_Sides]:
        """The grid of every square patch that tiles the image, for patches with no convolution.

        In a volume, a patch is two frames deep, a cube, or flat, in that order of preference.
        """
        squares = [(side, side) for side in range(1, min(self._size[-2:]) + 1)]
        patches: list[_Sides] = [*squares]
        if len(self._size) == 3:
            patches = [(depth or each[0], *each) for depth in (2, None, 1) for each in squares]
        for patch in patches:
            sides, rests = zip(*map(divmod, self._size, patch), strict=True)
            if not any(rests):
                yield sides


def _halved(sides: _Sides, axes: int) -> _Sides:
    """Halve a grid along its last `axes`."""
    return *sides[:-axes], *(math.ceil(side / 2) for side in sides[-axes:])
