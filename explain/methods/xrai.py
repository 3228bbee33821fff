"""XRAI: integrated gradients, gathered into regions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradsight.explain.axes import refuse_volumes
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.variants import Variant
from gradsight.explain.methods.base import METHODS, Explanation, Sign
from gradsight.explain.methods.integrated_gradients import path_integrals
from gradsight.explain.methods.sampling import SampledGradients
from gradsight.explain.settings import setting
from gradsight.explain.targets import Target

_Region = NDArray[np.intp]  # Positions in the flattened image.

# The paper's constants for Felzenszwalb's segmentation, which hold for a picture of this size.
_SIZE, _SCALES, _SIGMA, _SMALLEST = (224, 224), (50, 100, 150, 250, 500, 1200), 0.8, 150
_FEWEST_NEW_PIXELS = 50
_NEEDS_A_PICTURE = (
    "xrai cuts a flat picture into regions, so it cannot explain a volume or a clip; use "
    "integrated_gradients, or lime for regions"
)


@METHODS.register("xrai")
@dataclass(eq=False, kw_only=True)
class XRAI(SampledGradients):
    """Regions of the image, ranked by their density of integrated gradients.

    The gradients are integrated from the image's darkest and from its brightest value. Among
    segments of six scales, the one that adds the densest pixels is taken, again and again, and
    those pixels get their mean. The positive map reads each pixel's largest channel, as the
    authors' code does. The signed map has the absolute map's regions with the mean of the channels'
    sum, so it adds up to the score's change.

    >>> maps = XRAI(network, steps=25)(images)
    """

    steps: int = setting(50, "Points on the path from each of two baselines.", low=1, high=2000)
    dilation: int = setting(5, "Pixels by which a segment grows over its edges.", low=0, high=64)

    paper = "Kapishnikov et al. 2019, arXiv:1906.02825"
    default_sign = "positive"

    def attribute_together(self, batch: Batch, variants: Sequence[Variant]) -> Tensor:
        refuse_volumes(batch.inputs.shape[2:], _NEEDS_A_PICTURE)
        dark, bright = (
            path_integrals(batch, variants, level.expand_as(batch.inputs), self.steps)
            for level in (batch.inputs.amin((1, 2, 3), True), batch.inputs.amax((1, 2, 3), True))
        )
        return (dark + bright) / 2

    def to_maps(self, values: Tensor, sign: Sign, batch: Batch) -> Tensor:
        is_positive = sign == "positive"
        strengths = (values if is_positive else values.abs()).amax(1).cpu().double().numpy()
        shown = values.sum(1).cpu().double().numpy() if sign == "signed" else strengths
        maps = np.empty_like(shown)
        for row, image in enumerate(batch.inputs.cpu().float().nan_to_num(0, 0, 0).numpy()):
            regions = _regions(image.tobytes(), image.shape, self.dilation)
            for part in _greedy_cover(strengths[row].ravel(), regions):
                maps[row].flat[part] = shown[row].flat[part].mean()
        found = torch.from_numpy(maps)[:, None].to(values)
        return found.relu() if is_positive else found

    def explain_batch(self, batch: Batch, targets: Sequence[Target], sign: Sign) -> Explanation:
        found = super().explain_batch(batch, targets, sign)
        for values, remarks in zip(found.maps, found.remarks, strict=True):
            if values.min() == values.max() != 0:
                remarks.warnings.append(
                    "the image is one region, so the map is flat; try a smaller dilation"
                )
        return found

    def passes(self, size: Sequence[int]) -> int:
        refuse_volumes(size, _NEEDS_A_PICTURE)
        return 4 * self.steps + 1


def _greedy_cover(values: NDArray[np.float64], regions: Sequence[_Region]) -> Iterator[_Region]:
    """Divide the image into parts. Each is what is left of the region in which that is densest."""
    from scipy.sparse import csc_array  # Slow to import, and needed by few methods.

    starts = np.cumsum([0, *map(len, regions)])
    entries = np.ones(starts[-1]), np.concatenate(regions), starts
    members = csc_array(entries, (len(values), len(regions))).tocsr()  # A row for each pixel.
    sums, sizes = members.T @ values, members.sum(0)
    is_left = np.ones(len(values), bool)
    while len(candidates := np.flatnonzero(sizes >= _FEWEST_NEW_PIXELS)):
        best = regions[candidates[(sums[candidates] / sizes[candidates]).argmax()]]
        part = best[is_left[best]]
        is_left[part] = False
        losses = members[part].T
        sums, sizes = sums - losses @ values[part], sizes - losses.sum(1)
        yield part
    if is_left.any():
        yield np.flatnonzero(is_left)


@lru_cache(maxsize=8)  # Benchmarks ask about one image for other classes and other weights.
def _regions(pixels: bytes, shape: tuple[int, ...], dilation: int) -> list[_Region]:
    """Segment a (C, H, W) image of float32 at each scale. The regions overlap."""
    from skimage.segmentation import felzenszwalb
    from skimage.transform import resize

    image = np.moveaxis(np.frombuffer(pixels, np.float32).reshape(shape), 0, -1)
    image = _principal_bands(image) if image.shape[2] > 3 else image
    unit = (image - image.min()) / (np.ptp(image) or 1)
    standard = resize(2 * unit - 1, _SIZE, 3, "constant", anti_aliasing=True)
    regions: list[_Region] = []
    for scale in _SCALES:
        labels = felzenszwalb(standard, scale, _SIGMA, _SMALLEST)
        regions += _dilated(resize(labels, shape[1:], 0, anti_aliasing=False), dilation)
    return regions


def _principal_bands(image: NDArray[np.float32]) -> NDArray[np.float32]:
    """Keep the three mixtures of (H, W, C) bands that vary most: the scales are for colours."""
    centred = np.nan_to_num(image - image.mean((0, 1)))
    rows = centred.reshape(-1, image.shape[2])
    return np.asarray(centred @ np.linalg.eigh(rows.T @ rows)[1][:, -3:])


def _dilated(labels: NDArray[np.intp], radius: int) -> Iterator[_Region]:
    """Give each segment, with the pixels within `radius` of it."""
    from scipy import ndimage

    positions = np.arange(labels.size).reshape(labels.shape)
    for label, box in enumerate(ndimage.find_objects(labels + 1)):
        if box is not None:
            around = tuple(slice(max(0, side.start - radius), side.stop + radius) for side in box)
            distances = ndimage.distance_transform_edt(labels[around] != label)
            yield positions[around][distances <= radius]
