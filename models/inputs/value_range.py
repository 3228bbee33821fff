"""A deep image's samples as levels from 0 to 1, for a model that was trained on a fixed range."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

ValueRange = tuple[float, float]
#: (H, W) or (H, W, C), from 0 to 1.
Levels = NDArray[np.float32]

_BAND = 2**20  # Samples are converted this many at a time, so that no float64 copy is large.


def to_levels(samples: NDArray[Any], value_range: ValueRange, warnings: list[str]) -> Levels:
    """Map the range's ends to 0 and 1. What lies outside is clipped, and NaN becomes 0."""
    low, high = value_range
    levels = np.empty(samples.shape, np.float32)
    outside = missing = 0
    rows = max(1, _BAND // samples[0].size)
    for top in range(0, len(samples), rows):
        with np.errstate(invalid="ignore", over="ignore"):
            band = (samples[top : top + rows].astype(np.float64) - low) / (high - low)
        outside += int(np.count_nonzero(np.abs(band - 0.5) > 0.5 + 1e-6))  # Allow for rounding.
        missing += int(np.count_nonzero(np.isnan(band)))
        levels[top : top + rows] = np.nan_to_num(band.clip(0, 1))
    if outside:
        warnings.append(
            f"The image's values run from {np.nanmin(samples):g} to {np.nanmax(samples):g}, and "
            f"the model's value_range from {low:g} to {high:g}; the "
            f"{100 * outside / samples.size:.3g}% outside it were clipped."
        )
    if missing:
        warnings.append(f"Some pixels are NaN or marked as nodata; they were taken for {low:g}.")
    return levels
