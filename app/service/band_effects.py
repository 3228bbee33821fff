"""How much each band mattered, to one image or to many. None of it needs torch."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from pydantic import BaseModel, Field


class BandEffect(BaseModel):
    index: int
    name: str
    drop: float | None = Field(
        description="How far the explained number falls when this band is replaced by its mean. "
        "It is negative for a band that speaks against the target."
    )
    share: float | None = Field(description="Of the sizes of all the bands' drops, from 0 to 1.")


def effects_of(names: Sequence[str], drops: Sequence[Sequence[float]]) -> list[BandEffect]:
    """Average (images, bands) drops. A share is of their sizes, so opposite ones do not cancel."""
    means, sizes = np.mean(drops, 0), np.abs(drops).mean(0)
    with np.errstate(invalid="ignore"):
        shares = sizes / (sizes.sum() or 1)
    return [
        BandEffect(index=index, name=name, drop=_finite(means[index]), share=_finite(shares[index]))
        for index, name in enumerate(names)
    ]


def mean_effects(images: Iterable[Sequence[BandEffect] | None]) -> list[BandEffect] | None:
    """Sum up the images on which every band was measured, if there are any."""
    names: list[str] = []
    rows = []
    for bands in filter(None, images):
        if len(drops := [band.drop for band in bands if band.drop is not None]) == len(bands):
            names = [band.name for band in bands]
            rows.append(drops)
    return effects_of(names, rows) if rows else None


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
