"""The memory that a folder's maps take, against the folder's size.

A tiny network draws 1,000 images and then 10,000, each in a process of its own. The figure is the
peak above that of the loaded model.
"""

import io
import itertools
import subprocess
import sys
import tempfile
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
from gradsight.models import InputSpec, Model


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
    if len(sys.argv) > 1:
        with tempfile.TemporaryDirectory() as scratch:
            memory(int(sys.argv[1]), Path(scratch))
    else:
        for count in ("1000", "10000"):  # Each has a process, whose peak is its own.
            subprocess.run([sys.executable, __file__, count], check=True)
