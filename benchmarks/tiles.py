"""How the time and the memory of a map in tiles grow with the image, up to 100 megapixels.

The network is small, so that what is measured is mostly the tiling. Each drawn slide is an
uncompressed TIFF, and each map is drawn too. Times are CPU times.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import measuring
import numpy as np
import torch
from PIL import Image
from torch import nn

from gradsight.app import explain
from gradsight.models import Model

CPU = torch.device("cpu")
MOST_MEGABYTES = 1000
MOST_GROWTH = 1.25  # Of the time for each megapixel, from the smallest slide to the largest.


def small_model(task):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Conv2d(8, 2, 3, padding=1)]
    if task == "classification":
        layers += [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 2)]
    spec = {"size": 224, "mean": 0.5, "std": 0.25, "resize": "squash"}
    return Model(nn.Sequential(*layers).eval(), ["a", "b"], input=spec, task=task)


def write_slide(path, megapixels):
    side = round(1000 * megapixels**0.5)
    cells = np.random.default_rng(0).integers(0, 256, (side // 50, side // 50, 3), np.uint8)
    Image.fromarray(cells).resize((side, side), Image.Resampling.BILINEAR).save(path)


def drawn_map(path, model, method):
    began = time.process_time()
    found = explain(path, model, method=method, tiles=True)
    found.overlay.load()
    return time.process_time() - began, found.details["tiles"]["count"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megapixels", type=float, nargs="+", default=[6.25, 25, 100])
    parser.add_argument("--task", choices=["classification", "segmentation"])
    parser.add_argument("--method", default="auto")
    options = parser.parse_args()
    model, paces = small_model(options.task or "classification"), []
    print("megapixels   tiles  seconds  s per MP  MB of pixels  MB beyond those")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "slide.tif"
        write_slide(path, 0.25)
        drawn_map(path, model, options.method)  # The first call screens and surveys the network.
        for megapixels in options.megapixels:
            write_slide(path, megapixels)
            work = partial(drawn_map, path, model, options.method)
            (seconds, tiles), peak = measuring.with_peak_megabytes(work, CPU)
            paces.append(seconds / megapixels)
            beyond = peak - 3 * megapixels
            print(
                f"{megapixels:10g} {tiles:7,} {seconds:8.1f} {paces[-1]:9.3f} "
                f"{3 * megapixels:13.0f} {beyond:16.0f}"
            )
    growth = paces[-1] / paces[0]
    print(f"The time for a megapixel grew {growth:.2f} times, and may grow {MOST_GROWTH} times.")
    raise SystemExit(int(growth > MOST_GROWTH or beyond > MOST_MEGABYTES))


if __name__ == "__main__":
    main()
