"""Linear imputation: each hidden pixel becomes the weighted mean of its eight neighbours.

A neighbour at an edge counts twice as much as one at a corner (Rong et al. 2022, arXiv:2202.00449).
In a volume, each of the 26 neighbours likewise counts half for each axis on which it is displaced.
That is one linear equation for each hidden pixel. The system is solved by conjugate gradients, with
one multigrid cycle as the preconditioner, so a large hole takes few more steps than a small one.
"""

import numpy as np
from numpy.typing import NDArray

_Planes = NDArray[np.float32]  # (C, H, W) or (C, D, H, W)
_Mask = NDArray[np.bool_]  # (H, W) or (D, H, W)

_TOLERANCE = 1e-5  # Of the error's energy norm, against the first guess's.
_MOST_STEPS = 1000  # A photo takes under 20, and a strip of one row about 100.
_DAMPING = np.float32(0.9)  # Of the Jacobi steps that smooth the error on each grid.


def imputed(image: _Planes, hidden: _Mask) -> _Planes:
    """A copy of the image with its hidden pixels imputed. If all are hidden, they become 0."""
    result = np.where(hidden, np.float32(0), image)
    if hidden.any() and not hidden.all():
        around = [_with_margin(hidden, axis) for axis in range(hidden.ndim)]
        known, hole = result[:, *around], hidden[*around]
        # Solve for the difference from the known pixels' mean, which keeps the rounding small.
        mean = known[:, ~hole].mean(1).reshape(-1, *[1] * hole.ndim)
        grid = _Grid(hole)
        known += (grid.solve(_neighbourhood((known - mean) * ~hole) * hole) + mean) * hole
    return result


class _Grid:
    """The equations at one resolution. Vectors are whole planes, which are 0 outside the hole."""

    def __init__(self, hole: _Mask) -> None:
        self._hole = hole[None].astype(np.float32)
        self._weight = _neighbourhood(np.ones_like(self._hole))  # Less at the image's border.
        self._step = _DAMPING * self._hole / (self._weight - 2**hole.ndim)
        # A coarse pixel is hidden only if all of its fine ones are, so some pixel is always known.
        coarse = _block_sums(1 - self._hole)[0] == 0
        self._coarser = _Grid(coarse) if coarse.any() else None

    def solve(self, residual: _Planes) -> _Planes:
        """The channels are solved as one system, with shared step lengths."""
        solution, direction = np.zeros_like(residual), self._approximate(residual)
        energy = first = _dot(residual, direction)
        for _ in range(_MOST_STEPS):
            if not energy > _TOLERANCE**2 * first:
                return solution
            change = self._apply(direction)
            length = energy / _dot(direction, change)
            solution += length * direction
            residual = residual - length * change
            guess, previous = self._approximate(residual), energy
            energy = _dot(residual, guess)
            direction = guess + energy / previous * direction
        raise ArithmeticError("the imputation of the hidden pixels did not converge")

    def _apply(self, values: _Planes) -> _Planes:
        return (self._weight * values - _neighbourhood(values)) * self._hole

    def _approximate(self, residual: _Planes) -> _Planes:
        """One multigrid cycle: smooth, correct what is left on the coarser grid, and smooth."""
        values: _Planes = self._step * residual
        if self._coarser is None:
            return values
        coarse = self._coarser._approximate(_block_sums(residual - self._apply(values)))
        if values.ndim == 4:  # Eight voxels are summed, where the coarse equation calls for four.
            coarse /= 2
        for axis in _last_first(values):
            coarse = coarse.repeat(2, axis)[_along(axis, slice(values.shape[axis]))]
        values += coarse * self._hole
        values += self._step * (residual - self._apply(values))
        return values


def _neighbourhood(values: _Planes) -> _Planes:
    """Sums over 3 by 3 pixels, weighted 4 at the centre, 2 at an edge and 1 at a corner."""
    for axis in _last_first(values):
        earlier, later = _along(axis, slice(-1)), _along(axis, slice(1, None))
        total = 2 * values
        total[later] += values[earlier]
        total[earlier] += values[later]
        values = total
    return values


def _block_sums(values: _Planes) -> _Planes:
    """Sums over blocks of 2 pixels a side. An odd side ends in smaller blocks."""
    for axis in range(1, values.ndim):
        even, odd = (values[_along(axis, slice(first, None, 2))] for first in (0, 1))
        values = even.copy()
        values[_along(axis, slice(odd.shape[axis]))] += odd
    return values


def _last_first(values: _Planes) -> range:
    """List the spatial axes, from the last to the first."""
    return range(values.ndim - 1, 0, -1)


def _along(axis: int, part: slice) -> tuple[slice, ...]:
    return *[slice(None)] * axis, part


def _with_margin(hidden: _Mask, axis: int) -> slice:
    """Find the hole's extent along one axis, with one more pixel at either end."""
    others = tuple(other for other in range(hidden.ndim) if other != axis)
    positions = np.flatnonzero(hidden.any(others))
    return slice(max(positions[0] - 1, 0), positions[-1] + 2)


def _dot(a: _Planes, b: _Planes) -> float:
    return float((a * b).sum())  # `np.dot` would start BLAS's threads beside torch's.
