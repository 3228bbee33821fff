"""Drawn scenes of six bands, and networks whose answers are known in closed form."""

import io

import numpy as np
import tifffile
import torch
from torch import nn

from gradsight.models import Model

NAMES = ["blue", "green", "red", "nir", "swir1", "swir2"]
INPUT = {"size": 32, "channels": 6, "mean": 0.3, "std": 0.1, "resize": "squash"}
INPUT |= {"value_range": [0, 10_000], "band_names": NAMES, "display": ["red", "green", "blue"]}
#: Pixels of 10 m in UTM zone 33 north.
PLACE = [
    (33550, 12, 3, (10.0, 10.0, 0.0)),
    (33922, 12, 6, (0.0, 0.0, 0.0, 500_000.0, 4_600_000.0, 0.0)),
    (34735, 3, 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633)),
]


def scene(seed, *, marked=False, side=32):
    """Noise around each band's mean. The mark is a square in swir1, which is not drawn."""
    draws = np.random.default_rng(seed)
    samples = draws.normal(3000, 300, (side, side, 6))
    if marked:
        top, left = draws.integers(2, side - 8, 2)
        samples[top : top + 6, left : left + 6, 4] += 4000
    return samples.round().astype(np.uint16)


def geotiff(samples, tags=PLACE):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, photometric="minisblack", planarconfig="contig", extratags=tags)
    return file.getvalue()


def mark_reader(name="marks", band=4):
    """Says `marked` for a high square anywhere in one band."""
    first, last = nn.Conv2d(6, 2, 3, padding=1), nn.Linear(2, 2)
    with torch.no_grad():
        first.weight.zero_()[0, band] = 1 / 9
        first.bias.copy_(torch.tensor([-1.0, 1.0]))
        last.weight.copy_(torch.tensor([[-40.0, 0], [40, 0]]))
        last.bias.copy_(torch.tensor([1.5, -1.5]))
    layers = first, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), last
    return Model(nn.Sequential(*layers).eval(), ["plain", "marked"], name=name, input=INPUT)


def level_reader(gains, name="levels", **keys):
    """Its second logit sums each band's mean times its gain, and its first is the opposite."""
    mix = nn.Conv2d(len(gains), 2, 1, bias=False)
    mix.weight.data = torch.tensor([[-1.0], [1.0]]).mul(torch.tensor(gains))[..., None, None]
    network = nn.Sequential(mix, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    return Model(network, ["low", "high"], name=name, input=INPUT | keys)
