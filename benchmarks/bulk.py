"""A folder's maps: throughput against the library on tensors, and memory against the folder's size.

python benchmarks/bulk.py speed [MODEL...]
python benchmarks/bulk.py memory
"""

import io
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measuring import with_peak_megabytes
from PIL import Image
from torch import nn

from gradsight.app.calls.backend import Observer
from gradsight.app.calls.batches import draw_maps
from gradsight.app.calls.local import LocalBackend
from gradsight.app.samples import SAMPLES
from gradsight.app.settings import read_settings
from gradsight.explain import Gradient
from gradsight.models import InputSpec, Model

MODELS = ("timm/resnet50.a1_in1k", "timm/resnet18.a1_in1k")
IMAGES, ROUNDS = 60, 3


def write_photos(folder: Path, count: int, size: tuple[int, int]) -> Path:
    files = []
    for path in SAMPLES.values():
        Image.open(path).convert("RGB").resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    folder.mkdir()
    for number, data in zip(range(count), itertools.cycle(files)):
        (folder / f"{number:05d}.jpg").write_bytes(data)
    return folder


def explain_folder(backend: LocalBackend, folder: Path, out: Path) -> None:
    """All that `gradsight explain FOLDER --method gradient --npy` does once its model is loaded."""
    errors = []
    draw_maps(
        backend,
        folder,
        {"out": out, "method": "gradient"},
        out,
        lambda row, _: errors.append(row.error),
        Observer(),
    )
    assert not any(errors)


def speed(model: str, scratch: Path) -> None:
    """The library gets its tensors ready made, and keeps its maps in memory."""
    folder = write_photos(scratch / "photos", IMAGES, (500, 375))
    backend = LocalBackend(model, read_settings())
    backend.card()  # It calibrates the model.
    served = backend.served
    tensors = torch.stack([served.reader.prepare(path).tensor for path in folder.iterdir()])
    explainer, outs = Gradient(served.network), (scratch / str(n) for n in itertools.count())
    works = {
        "library": lambda: explainer(tensors),
        "folder": lambda: explain_folder(backend, folder, next(outs)),
    }
    taken = {(name, clock): [] for name in works for clock in ("wall", "CPU")}
    for number in range(ROUNDS):
        for name in sorted(works, reverse=number % 2 == 0):
            wall, cpu = time.perf_counter(), time.process_time()
            works[name]()
            taken[name, "wall"].append(time.perf_counter() - wall)
            taken[name, "CPU"].append(time.process_time() - cpu)
    print(f"{model}, {served.network.plan.name}, {torch.get_num_threads()} threads")
    for clock in ("wall", "CPU"):
        library, ours = (1000 * statistics.median(taken[name, clock]) / IMAGES for name in works)
        print(f"  {clock}: library {library:.1f} ms a map, folder {ours:.1f}: {library / ours:.0%}")


def memory(count: int, scratch: Path) -> None:
    """Each image's tensor, map and overlay take 170 kB, so keeping any of them would show."""
    layers = (
        nn.Conv2d(3, 4, 5, 4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )
    model = Model(nn.Sequential(*layers), ["a", "b", "c"], input=InputSpec(size=(96, 96)))
    folder = write_photos(scratch / "photos", count, (128, 96))
    backend = LocalBackend(model, read_settings())
    assert backend.served.identity  # Taken once for a loaded model.
    _, peak = with_peak_megabytes(
        lambda: explain_folder(backend, folder, scratch / "out"), torch.device("cpu")
    )
    print(f"{count:,} images: a peak of {peak:.0f} MB above the loaded model's")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speed", *models]:
            for model in models or MODELS:
                with tempfile.TemporaryDirectory() as scratch:
                    speed(model, Path(scratch))
        case ["memory", count]:
            with tempfile.TemporaryDirectory() as scratch:
                memory(int(count), Path(scratch))
        case ["memory"]:
            for count in ("1000", "10000"):
                subprocess.run([sys.executable, __file__, "memory", count], check=True)
        case _:
            sys.exit(__doc__)
