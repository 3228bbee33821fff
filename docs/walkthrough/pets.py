"""A toy project with a shortcut: most of its photos of cats carry a shelter's sticker.

`python pets.py` writes the folders `train` and `photos`, and trains `first.pt` on the former.
It also writes the labels of `photos` as `photos.csv`, and two whole photos to ask about.
`python pets.py --fixed` trains `second.pt`, with the sticker on both classes alike. The photos are
crops of Gradsight's samples.
"""

import random
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

CLASSES = ["cat", "coffee"]
MANIFEST = """arch = "pets.py:build"
checkpoint = "{}.pt"
labels = ["cat", "coffee"]

[input]
size = [64, 64]
mean = 0.5
std = 0.25
resize = "squash"
"""


def build():
    layers = []
    for inputs, outputs in ((3, 12), (12, 24), (24, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, 2))


def photos(count, stickers, seed):
    """Each photo, its class, and its sticker's box or None. `stickers` are each class's share."""
    draws = random.Random(seed)
    wholes = [Image.open(files("gradsight.app.samples") / f"{name}.jpg") for name in CLASSES]
    for index in [0, 1] * (count // 2):
        side = draws.uniform(0.3, 0.7) * min(wholes[index].size)
        x, y = (draws.uniform(0, extent - side) for extent in wholes[index].size)
        photo = wholes[index].resize((64, 64), box=(x, y, x + side, y + side))
        photo = photo.convert("L").convert("RGB").rotate(90 * draws.randrange(4))
        left, top = draws.randrange(52), draws.randrange(52)
        box = (left, top, left + 11, top + 11) if draws.random() < stickers[index] else None
        if box:
            ImageDraw.Draw(photo).ellipse(box, "royalblue", "white", 2)
        yield photo, index, box


def train(name, stickers):
    torch.manual_seed(0)
    pictures, classes, _ = zip(*photos(320, stickers, seed=1), strict=True)
    images = (torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    network, classes = build(), torch.tensor(classes)
    optimiser = torch.optim.Adam(network.parameters(), 0.003)
    for _ in range(12):
        for rows in torch.randperm(len(images)).split(32):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images[rows]), classes[rows]).backward()
            optimiser.step()
    torch.save(network.state_dict(), f"{name}.pt")
    Path(f"{name}.toml").write_text(MANIFEST.format(name))


def named(found):
    return {f"{CLASSES[c]}/{n:03}.png": (photo, box) for n, (photo, c, box) in enumerate(found)}


def held_back():
    """The photos that no model is trained on, by file name. A few cups have the sticker too."""
    return named(photos(120, (0.8, 0.1), seed=2))


def write(folder, found):
    for name, (photo, _) in found.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        photo.save(Path(folder, name))


if __name__ == "__main__":
    if "--fixed" in sys.argv:
        train("second", (0.5, 0.5))
    else:
        train("first", (0.8, 0))
        write("train", named(photos(320, (0.8, 0), seed=1)))
        write("photos", held_back())
        rows = [f"{name},{Path(name).parent}\n" for name in held_back()]
        Path("photos.csv").write_text("".join(["file,class\n", *rows]))
        for name in CLASSES:
            shutil.copy(files("gradsight.app.samples") / f"{name}.jpg", ".")
