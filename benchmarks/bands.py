"""Time a map of an image of bands, with each band's effect, through every way in.

    python benchmarks/bands.py [--cpu-time]

The floor is what no program can avoid: decoding the file with tifffile, one gradient, and one
forward pass for each band. The other figures are multiples of it.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import measuring
import numpy as np
import tifffile
import timm
import torch
from width import CPU, EXPLAIN, WAYS, Feature, Ways, serving

from gradsight.explain import compute_gradients
from gradsight.models import Model

#: The bands, the file's side and the input's side.
CASES = {"chip": (13, 64, 64), "scene": (6, 2000, 224), "hyperspectral": (200, 32, 32)}
MAP = Feature(EXPLAIN, {"method": "gradient"})


def write_image(path: Path, bands: int, side: int) -> Path:
    samples = np.random.default_rng(0).integers(2000, 2256, (side, side, bands), np.uint16)
    options = {"photometric": "minisblack", "planarconfig": "contig", "compression": "zlib"}
    tifffile.imwrite(path, samples, **options)
    return path


def bare(network: torch.nn.Module, image: Path, bands: int, side: int) -> None:
    tifffile.imread(image, maxworkers=1)
    compute_gradients(network, torch.randn(1, bands, side, side), 0)
    with torch.no_grad():
        for part in torch.zeros(1, bands, side, side).expand(bands, -1, -1, -1).split(8):
            network(part)


def print_row(name: str, scratch: Path) -> None:
    bands, file_side, side = CASES[name]
    torch.manual_seed(0)
    network = timm.create_model("resnet10t", in_chans=bands, num_classes=10).eval()
    stated = {"size": side, "resize": "squash", "channels": bands, "mean": 0.2, "std": 0.01}
    stated["value_range"] = (0, 10_000)
    # `Ways` holds a second model, for comparisons.
    models = [Model(network, name=each, input=stated) for each in ("new", "old")]
    sources = [str(model.save(scratch / model.name)) for model in models]
    image = write_image(scratch / "image.tif", bands, file_side)
    with serving(sources, scratch / "data") as url:
        ways = Ways(sources, url, scratch)
        works = [partial(way, ways, MAP, image) for way in WAYS.values()]
        for work in works:
            work()
        floor, *times = measuring.medians(
            [partial(bare, network, image, bands, side), *works], 3, CPU
        )
    cells = [name, f"{bands} x {file_side} x {file_side}", f"{1000 * floor:,.0f}"]
    print("|", " | ".join([*cells, *(f"{each / floor:.1f}" for each in times)]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="one thread's, on a busy machine")
    if parser.parse_args().cpu_time:
        torch.set_num_threads(1)
        measuring.clock = time.process_time
    columns = ["Case", "File", "Floor, ms", *WAYS]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            print_row(name, Path(scratch))


if __name__ == "__main__":
    main()
