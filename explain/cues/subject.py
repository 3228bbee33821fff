"""Separating a picture's subject from its surroundings, by colour and texture alone.

The surroundings are what looks like the picture's edge. Two mixtures of Gaussians, one for each
part, are fitted in turn with the mask, as in GrabCut (Rother et al. 2004), but with a blur in
place of its graph cut. No model takes part, so a picture has the same mask for every model.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image

Mask = NDArray[np.bool_]  # (H, W)
_Features = NDArray[np.float64]  # (cells, features)

_SIDE = 64  # Cells along each side of the grid on which a mask is found.
_RING = 3  # Cells at the edge that are first taken for the surroundings.
_COMPONENTS = 4
_ROUNDS = 4
_NOISE = 2.0  # Differences of fewer levels than this, out of 255, mean nothing.
_MOST_EVIDENCE = 4.0  # In log-odds, so that no cell outvotes all of its neighbours.

_SMALLEST, _LARGEST = 0.005, 0.8  # A subject's share of the picture.
_MOST_AT_EDGE = 0.2  # The share of the edge that a subject may cover.
_MOST_STRAY = 0.15  # Cells that look like the subject and lie apart from it, against its own.
_LEAST_CONTRAST = 2.5  # Across the outline, in standard deviations.
_OUTLINE = 4  # Cells on each side of the outline that are compared.
_BAY = 5  # The radius of the notches that count as subject, such as a lesion at a leaf's edge.
_FRINGE = 3  # Cells beyond the outline in which a thin or odd part, such as a stem, is kept.
_FAINT = 0.03  # A difference in colour that is too small to matter.
_NO_SUBJECT = "no subject stands out"


@dataclass(frozen=True)
class SubjectMask:
    """A mask that covers the whole picture, at a resolution of its own."""

    mask: Mask
    doubt: str | None = None  #: Why the mask may be wrong.


def find_subject(picture: Image.Image) -> SubjectMask:
    """Find the one thing that stands out from what lies along an RGB picture's edge."""
    features = _features(picture)
    ring = ~_middle(_RING)
    middle = _middle(_SIDE * 3 // 16)
    mask = _largest_piece(_evidence(features, middle, ring) > _MOST_EVIDENCE / 2)
    for _ in range(_ROUNDS):
        if (mask & ~ring).mean() < _SMALLEST / 2 or mask.mean() > _LARGEST:
            return SubjectMask(mask, _NO_SUBJECT)
        alike = _evidence(features, mask & ~ring, ~mask) > 0
        mask = _largest_piece(alike)
    cells = picture.resize((_SIDE, _SIDE), Image.Resampling.BOX)
    whole = with_fringe(
        _without_bays(mask), np.asarray(cells, np.float32) / np.float32(255), _FRINGE
    )
    return SubjectMask(whole, _doubt(features, mask, alike))


def with_fringe(mask: Mask, colours: NDArray[np.float32], reach: int) -> Mask:
    """Add the cells within `reach` of a mask whose colour, from 0 to 1, is rare further out."""
    near = grown(mask, reach)
    if near.all():
        return mask
    distances = np.linalg.norm(colours - np.median(colours[~near], 0), axis=-1)
    usual = 2 * np.quantile(distances[~near], 0.75) + _FAINT
    return np.asarray(mask | (near & (distances > usual)))


def _doubt(features: _Features, mask: Mask, alike: Mask) -> str | None:
    if not _SMALLEST <= mask.mean() <= _LARGEST:
        return _NO_SUBJECT
    if mask[~_middle(_RING)].mean() > _MOST_AT_EDGE:
        return "the subject runs out of the picture"
    if (alike & ~mask).sum() > _MOST_STRAY * mask.sum():
        return "several things stand out"
    if _contrast(features, mask) < _LEAST_CONTRAST:
        return "the subject has no clear outline"
    return None


def _features(picture: Image.Image) -> _Features:
    """Give each cell's brightness, its two colour differences, and how rough it is."""
    fine = picture.convert("YCbCr").resize((2 * _SIDE, 2 * _SIDE), Image.Resampling.BOX)
    cells = np.asarray(fine, float).reshape(_SIDE, 2, _SIDE, 2, 3)
    colour = cells.mean((1, 3))
    roughness = scipy.ndimage.median_filter(cells[..., 0].std((1, 3)), 3)
    return np.dstack([colour, roughness]).reshape(_SIDE * _SIDE, -1)


def _middle(margin: int) -> Mask:
    return np.pad(np.ones((_SIDE - 2 * margin,) * 2, bool), margin)


def _evidence(features: _Features, inside: Mask, outside: Mask) -> NDArray[np.float64]:
    """Give the log-odds that the cells around each cell are like `inside`, and not `outside`."""
    odds = _log_density(features, inside) - _log_density(features, outside)
    return np.asarray(
        scipy.ndimage.gaussian_filter(odds.clip(-_MOST_EVIDENCE, _MOST_EVIDENCE), 1.3)
    )


def _log_density(features: _Features, where: Mask) -> NDArray[np.float64]:
    """Fit a mixture of Gaussians to the cells `where`, and give every cell's log density."""
    # With the cells along the last axis, every sum runs over adjacent memory.
    columns = np.ascontiguousarray(features.T)
    groups = [_Group.of(columns.compress(where.ravel(), 1))]
    count = groups[0].size
    for _ in range(_COMPONENTS - 1):
        groups.sort(key=lambda group: group.scatter.trace())
        groups += groups.pop().halves()
    densities = np.stack(
        [group.log_density(columns) + np.log(group.size / count) for group in groups]
    )
    most = densities.max(0)
    return np.asarray(most + np.log(np.exp(densities - most).sum(0))).reshape(where.shape)


@dataclass(frozen=True)
class _Group:
    """Some cells, as (features, cells), and the Gaussian that fits them."""

    columns: _Features
    mean: _Features
    scatter: _Features

    @classmethod
    def of(cls, columns: _Features) -> "_Group":
        mean = columns.mean(1, keepdims=True)
        centred = columns - mean
        return cls(columns, mean, centred @ centred.T)

    @property
    def size(self) -> int:
        return int(self.columns.shape[1])

    def halves(self) -> list["_Group"]:
        """Split it across its widest direction."""
        side = np.linalg.eigh(self.scatter)[1][:, -1] @ (self.columns - self.mean) > 0
        return [_Group.of(self.columns.compress(half, 1)) for half in (side, ~side) if half.any()]

    def log_density(self, columns: _Features) -> NDArray[np.float64]:
        covariance = self.scatter / self.size + _NOISE**2 * np.eye(len(columns))
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        whitened = whitening @ (columns - self.mean)
        distances = np.einsum("fc,fc->c", whitened, whitened)
        return np.asarray(np.log(whitening.diagonal().prod()) - distances / 2)


def _covariance(features: _Features) -> NDArray[np.float64]:
    return np.cov(features.T, bias=True) + _NOISE**2 * np.eye(features.shape[1])


def _contrast(features: _Features, mask: Mask) -> float:
    """Measure the Mahalanobis distance between the cells just inside and just outside a mask."""
    sides = grown(~mask, _OUTLINE) & mask, grown(mask, _OUTLINE) & ~mask
    inner, outer = (features[side.ravel()] for side in sides)
    difference = inner.mean(0) - outer.mean(0)
    spread = (_covariance(inner) + _covariance(outer)) / 2
    return float(np.sqrt(difference @ np.linalg.solve(spread, difference)))


def grown(mask: Mask, radius: float) -> Mask:
    """Add the cells that are within `radius` of a mask."""
    return np.asarray(scipy.ndimage.distance_transform_edt(~mask) <= radius) if mask.any() else mask


def _without_bays(mask: Mask) -> Mask:
    margin = _BAY + 1  # So that the gap between a subject and the picture's edge is no bay.
    closed = ~grown(~grown(np.pad(mask, margin), _BAY), _BAY)
    return closed[margin:-margin, margin:-margin]


def _largest_piece(mask: Mask) -> Mask:
    pieces, count = scipy.ndimage.label(mask)
    if not count:
        return mask
    largest = 1 + np.bincount(pieces.ravel())[1:].argmax()
    return np.asarray(scipy.ndimage.binary_fill_holes(pieces == largest))
