"""How the time and the memory of a map in tiles grow with the image, up to 100 megapixels.

The network is small, so that what is measured is mostly the tiling. Each drawn slide is an
uncompressed TIFF, and each map is drawn too. Times are CPU times. With `--http`, the slide is
uploaded to a server on Linux, whose memory is measured, and times are those of the clock.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import measuring
import numpy as np
import service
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


def drawn_map(model, method, path):
    """Give the seconds that a slide's map takes, and its peak in megabytes."""

    def work():
        began = time.process_time()
        explain(path, model, method=method, tiles=True).overlay.load()
        return time.process_time() - began

    return measuring.with_peak_megabytes(work, CPU)


def served_map(client, fields, path):
    """Do as `drawn_map` does, on a server."""
    Path(f"/proc/{client.process.pid}/clear_refs").write_text("5")  # Resets the high-water mark.
    before, began = service.megabytes(client), time.perf_counter()
    with path.open("rb") as file:
        client.post("/v1/saliency", params=fields, files={"image": file}).raise_for_status()
    return time.perf_counter() - began, service.megabytes(client, "VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megapixels", type=float, nargs="+", default=[6.25, 25, 100])
    parser.add_argument("--task", choices=["classification", "segmentation"])
    parser.add_argument("--method", default="auto")
    parser.add_argument("--http", metavar="FORMAT", help="such as json, npy or pyramid")
    options = parser.parse_args()
    model, paces = small_model(options.task or "classification"), []
    print("megapixels  seconds  s per MP  MB of pixels  MB beyond those")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        measure = partial(drawn_map, model, options.method)
        if options.http:
            command = ["gradsight", "serve", str(model.save(folder / "model"))]
            fields = {"tiles": True, "method": options.method, "format": options.http}
            measure = partial(served_map, stack.enter_context(service.server(command)), fields)
        write_slide(path := folder / "slide.tif", 0.25)
        measure(path)  # The first call screens and surveys the network.
        for megapixels in options.megapixels:
            write_slide(path, megapixels)
            seconds, peak = measure(path)
            paces.append(seconds / megapixels)
            beyond = peak - 3 * megapixels
            print(
                f"{megapixels:10g} {seconds:8.1f} {paces[-1]:9.3f} {3 * megapixels:13.0f} "
                f"{beyond:16.0f}"
            )
    growth = paces[-1] / paces[0]
    print(f"The time for a megapixel grew {growth:.2f} times, and may grow {MOST_GROWTH} times.")
    raise SystemExit(int(growth > MOST_GROWTH or beyond > MOST_MEGABYTES))


if __name__ == "__main__":
    main()
