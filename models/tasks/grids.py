"""Telling from an output's shape how it lies on the input."""

from collections.abc import Sequence


def covers(grid: Sequence[int], size: Sequence[int]) -> bool:
    """Whether one stride makes this height and width of `size`, give or take a cell."""
    stride = max(1, round(max(size) / max(grid)))
    return all(abs(side / stride - cells) <= 1 for side, cells in zip(size, grid, strict=True))


def has_channels_last(shape: Sequence[int], size: Sequence[int], *, usually: bool) -> bool:
    """Whether an output is (N, h, w, C). Where both layouts fit, or neither, it is `usually`."""
    first, last = covers(shape[2:], size), covers(shape[1:-1], size)
    return usually if first == last else last


def patch_counts(size: Sequence[int]) -> set[int]:
    """The numbers of square patches into which an input of this size can be cut."""
    height, width = size[-2:]
    return {(height // side) * (width // side) for side in range(1, min(size) + 1)}
