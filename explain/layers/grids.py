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
)
_MOST_EXTRA_TOKENS = 17  # Class, distillation and register tokens.


class GridReader:
    """Finds the grid in each layer's output for one image.

    Call `grid_of` in the order in which the layers finish, because earlier shapes help to interpret
    later ones. A module that knows better has a `grid_layout` of "channels_last" or "none".
    """

    def __init__(self, height: int, width: int) -> None:
        self._size = (height, width)
        self._images: dict[tuple[int, ...], Grid | None] = {}
        self._convolved: list[tuple[int, int]] = []
        self._token_grids: list[Grid] = []
        self._token_counts: set[int] = set()
        self._token_shapes: set[tuple[int, ...]] = set()

    def grid_of(self, module: nn.Module, output: Tensor) -> Grid | None:
        if getattr(module, "grid_layout", None) == "none":
            return None
        grid = None
        if output.ndim == 4 and len(output) == 1:
            grid = self._image_grid(module, output)
        elif output.ndim == 3 and not self._channels_lead(*output.shape[1:]):
            grid = self._token_grid(*output.shape[:2])
            self._token_shapes.add(output.shape[1:])
        if grid is None or grid.height * grid.width <= 1:
            return None
        return replace(grid, image=self._size, extra_tokens=grid.first_token)

    def _image_grid(self, module: nn.Module, output: Tensor) -> Grid | None:
        _, a, b, c = shape = tuple(output.shape)
        first, last = Grid("channels_first", b, c), Grid("channels_last", a, b)
        if getattr(module, "grid_layout", None) == "channels_last":
            return last
        if isinstance(module, _CHANNELS_FIRST):
            self._images[shape] = first
            self._convolved.append((b, c))
        elif isinstance(module, nn.Linear):
            self._images[shape] = last
        elif shape not in self._images:
            if b in self._token_counts:  # Attention's (N, heads, tokens, width).
                return None
            return last if self._skew(a, b) < self._skew(b, c) else first
        elif a == b == c and output.stride(1) == 1:  # Channels-last values, permuted back.
            return first
        return self._images[shape]

    def _skew(self, height: int, width: int) -> float:
        """How far a grid's proportions are from the input's."""
        return abs(math.log(height * self._size[1] / (width * self._size[0])))

    def _channels_lead(self, a: int, b: int) -> bool:
        """Whether (1, a, b) is pooled features, transposed tokens or a flattened image."""
        if a == b or (a, b) in self._token_shapes:
            return False
        flattened = any(s[1] == a and s[2] * s[3] == b for s in self._images)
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
            fitting = [(h, w) for h, w in sizes if 0 <= tokens - h * w <= most_extra]
            if fitting:
                height, width = max(fitting, key=math.prod)
                extra = tokens - height * width
                grid = Grid("tokens" if first_axis == 1 else "tokens_first", height, width, extra)
                self._token_grids.append(grid)
                return grid
        return None

    def _candidates(self) -> list[tuple[Iterable[tuple[int, int]], int]]:
        """Grids to try in turn, with how many extra tokens each may have.

        Once there are patches, a new grid must follow from an old one. Otherwise pruned tokens and
        learned queries, which lie nowhere, would fit some grid by chance.
        """
        if not self._token_grids:
            return [(g, _MOST_EXTRA_TOKENS) for g in (self._merged_grids(), self._patch_grids())]
        known = self._convolved + [(grid.height, grid.width) for grid in self._token_grids]
        halved = [(math.ceil(h / 2), math.ceil(w / 2)) for h, w in known]
        extra = max(1, self._token_grids[-1].first_token)
        return [(known + halved, extra), (known, _MOST_EXTRA_TOKENS)]

    def _merged_grids(self) -> Iterator[tuple[int, int]]:
        """The grids of the convolutions so far, and what merging patches makes of them."""
        for height, width in dict.fromkeys(self._convolved):
            while height * width > 1:
                yield height, width
                height, width = math.ceil(height / 2), math.ceil(width / 2)

    def _patch_grids(self) -> Iterator[tuple[int, int]]:
        """The grid of every square patch that tiles the image, for patches with no convolution."""
        height, width = self._size
        for patch in range(1, min(height, width) + 1):
            if height % patch == width % patch == 0:
                yield height // patch, width // patch
