"""What a watermark does to a pretrained network, and what a what-if costs in time and memory.

The photos are `photos` and `photos-more` in the data folder. Times are CPU times, on one thread.

`watermark` pastes it anywhere on ImageNet photos with no class named, and then a gray square and a
square of noise, which should have no effect. The scale of the verdict's bounds was chosen with
these three in view, on half of the photos. The ranking of the classes does not depend on it.
"""

import argparse
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import measuring
import numpy as np
import torch
from PIL import Image

from gradsight.app import what_if
from gradsight.explain import Runner
from gradsight.models import Model, load_model

MODEL = "timm/resnet18.a1_in1k"
CPU = torch.device("cpu")


def gathered(data, folder, copies=1):
    """Put both sets of photos in one folder. Bytes after a JPEG's end make each copy distinct."""
    folder.mkdir()
    lines = ["file,wnid"]
    for part in ("photos", "photos-more"):
        for line in (data / part / "labels.csv").read_text().splitlines()[1:]:
            name, _, wnid, *_ = line.split(",")
            for copy in range(copies):
                (folder / f"{copy}-{name}").write_bytes(
                    (data / part / name).read_bytes() + bytes(copy)
                )
                lines.append(f"{copy}-{name},{wnid}")
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder


@torch.no_grad()
def bare_passes(model, count):
    """Run the network alone, in batches of the size that Gradsight uses."""
    size = Runner.of(model.network).batch_size(torch.empty(0, 0, *model.input.size))
    batch = torch.randn(size, 3, *model.input.size)
    for _ in range(count // size):
        model.network(batch)


def watermark(data, scratch, model):
    """The watermark with no class named, and two pastes that show nothing in particular."""
    folder = gathered(data, scratch / "photos")
    noise = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
    pastes = {
        "watermark": data / "watermark.png",
        "gray square": Image.new("RGB", (48, 48), "gray"),
        "square of noise": noise,
    }
    for name, paste in pastes.items():
        found = what_if(folder, model, paste=paste)
        print(f"{name}: {found.verdict}. {found.summary} {found.record.reason}")
        print("  ", [(pull.label, pull.effect, pull.ci95) for pull in found.pulled_toward[:5]])


def swaps(data, scratch, model):
    """On labelled leaves, with a new head. An image that is left out needs only one bare pass."""
    model.network.reset_classifier(3)
    folder = data / "potato-leaves" / "val"
    leaves = Model(model.network, sorted(each.name for each in folder.iterdir()), input=model.input)
    what_if([torch.zeros(3, *model.input.size)], leaves, transform="noise")  # It screens the model.
    passes = {}

    def swap(kind):
        found = what_if(folder, leaves, swap=kind)
        passes[kind] = len(found.rows) + 2 * found.record.tested

    works = [
        partial(bare_passes, leaves, 512),
        *(partial(swap, k) for k in ("background", "border")),
    ]
    floor, *times = measuring.medians(works, 3, CPU)
    for (kind, count), seconds in zip(passes.items(), times, strict=True):
        print(
            f"{kind}: {seconds:.2f} s for {count} passes, {seconds / count / floor * 512:.2f} times"
        )


def memory(data, scratch, model):
    for copies in (1, 10):
        folder = gathered(data, scratch / f"{copies}", copies)
        work = partial(what_if, folder, model, paste=data / "watermark.png")
        found, megabytes = measuring.with_peak_megabytes(work, CPU)
        print(f"{found.record.tested:,} images: {megabytes:.0f} MB above the loaded model")
        shutil.rmtree(folder)


PARTS = {"watermark": watermark, "swaps": swaps, "memory": memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    measuring.clock = time.process_time
    with tempfile.TemporaryDirectory() as scratch:
        PARTS[arguments.part](arguments.data, Path(scratch), load_model(MODEL))


if __name__ == "__main__":
    main()
