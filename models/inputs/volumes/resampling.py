"""Resampling an array one axis at a time, with the results of torch's `interpolate`."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

_ROUNDING = 1e-6  # Of a cell.


class AxisSampler(NamedTuple):
    """For each new cell along one axis, the old cells that it is made of, and their weights."""

    indices: NDArray[np.intp]  #: (new cells, taps)
    weights: NDArray[np.float32]  #: (new cells, taps)
    inside: NDArray[np.bool_]  #: Whether each new cell's centre lies on an old cell.

    @classmethod
    def of(cls, old: int, new: int, start: float, step: float, interpolation: str) -> Self:
        """Sample `old` cells with `new` ones, which begin at `start` and are each `step` long.

        `interpolation` is "nearest", "box" (torch's "area"), or else linear.
        """
        lows = start + step * np.arange(new)[:, None]
        centres = lows + step / 2
        if interpolation == "nearest":
            indices, weights = np.floor(centres + _ROUNDING), np.ones((new, 1))
        elif interpolation == "box":
            first = np.floor(lows + _ROUNDING)
            counts = np.ceil(lows + step - _ROUNDING) - first
            indices = first + np.arange(counts.max())
            weights = (indices < first + counts) / counts
        else:
            indices = np.floor(centres - 0.5) + np.arange(2)
            weights = 1 - np.abs(indices + 0.5 - centres)
        used = weights.any(0)
        return cls(
            indices[:, used].clip(0, old - 1).astype(np.intp),
            weights[:, used].astype(np.float32),
            ((centres >= 0) & (centres < old))[:, 0],
        )

    def part(self, cells: slice | NDArray[np.intp]) -> Self:
        """Keep only some of the new cells, in the order given."""
        return type(self)(self.indices[cells], self.weights[cells], self.inside[cells])

    def apply(self, values: NDArray[Any], axis: int, outside: float) -> NDArray[np.float32]:
        """Resample along `axis`. The new cells that are not `inside` get the value `outside`."""
        shape = [-1 if each == axis else 1 for each in range(values.ndim)]
        taps = zip(self.indices.T, self.weights.T, strict=True)
        terms = (values.take(indices, axis) * weights.reshape(shape) for indices, weights in taps)
        total = np.asarray(next(terms), np.float32)
        for term in terms:
            total += term
        np.moveaxis(total, axis, 0)[~self.inside] = outside
        return total
