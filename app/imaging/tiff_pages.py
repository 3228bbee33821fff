"""Decoding a TIFF's page with tifffile, and putting back the NaN that it drops under LERC."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tifffile import TiffPage

_LERC = 34887


def page_samples(page: "TiffPage") -> NDArray[Any]:
    """Give the samples as (planes, D, H, W, interleaved bands)."""
    samples: NDArray[Any] = page.asarray(squeeze=False, maxworkers=1)
    if page.compression == _LERC and samples.dtype.kind == "f":
        _apply_masks(page, samples)
    return samples


def _apply_masks(page: "TiffPage", samples: NDArray[Any]) -> None:
    """Decode again each strip or tile that has a mask, which is how LERC stores NaN."""
    from imagecodecs import lerc_decode

    segments: Any = page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts)
    for data, index in segments:
        if not data:  # A sparse file leaves out its empty tiles.
            continue
        values, valid = lerc_decode(data, masks=True)
        if valid is None:
            continue
        if valid.ndim == 3:  # With a mask for each band, the bands come first.
            values, valid = np.moveaxis(values, 0, -1), np.moveaxis(valid, 0, -1)
        values = np.where(np.atleast_3d(valid), np.atleast_3d(values), np.nan)
        plane, depth, top, left, _ = page.decode(None, index)[1]
        part = samples[plane, depth, top : top + values.shape[0], left : left + values.shape[1]]
        part[:] = values[: part.shape[0], : part.shape[1]]  # A tile may pass the image's edge.
