"""Two toy models of drawn shapes. `python shapes.py` trains them, and writes pictures to try.

`segmenter.toml` marks discs and squares. `meter.toml` gives the discs' area minus the squares'.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageOps
from torch import nn

from gradsight.app.samples import SAMPLES

MANIFEST = """arch = "shapes.py:{name}"
checkpoint = "{name}.pt"
task = "{task}"
labels = {labels}

[input]
size = [48, 48]
mean = 0
std = 1
resize = "squash"
"""


def features():
    layers = []
    for inputs, stride, dilation in ((3, 1, 1), (16, 2, 1), (16, 1, 2), (16, 1, 2), (16, 1, 1)):
        convolution = nn.Conv2d(inputs, 16, 3, stride, dilation, dilation)
        layers += [convolution, nn.BatchNorm2d(16), nn.ReLU()]
    return layers


def segmenter():
    return nn.Sequential(*features(), nn.Conv2d(16, 3, 1), nn.Upsample(48, mode="bilinear"))


def meter():
    return nn.Sequential(*features(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 1))


def draw(rng, kinds, scale=1):
    """A shape in each quarter, where 1 is a disc and 2 a square. Gives the picture and its mask."""
    picture, mask = (Image.new(mode, (48 * scale, 48 * scale)) for mode in ("RGB", "L"))
    for quarter, kind in enumerate(kinds):
        side = rng.integers(10, 19)
        corner = 24 * np.array(divmod(quarter, 2)) + rng.integers(2, 23 - side, 2)
        box = (np.concatenate([corner, corner + side]) * scale).tolist()
        for image, fill in ((picture, tuple(rng.integers(110, 256, 3))), (mask, int(kind))):
            getattr(ImageDraw.Draw(image), "ellipse" if kind == 1 else "rectangle")(box, fill)
    return picture, mask


def area_loss(output, masks):
    area = (masks == 1).sum((1, 2)) - (masks == 2).sum((1, 2))
    return F.mse_loss(output[:, 0], area / 100)


def train(build, loss, task, labels):
    torch.manual_seed(0)
    network, rng = build(), np.random.default_rng(0)
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=400)
    for _ in range(schedule.total_steps):
        pictures, masks = zip(*(draw(rng, rng.integers(1, 3, 4)) for _ in range(16)), strict=True)
        images = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2) / 255
        optimiser.zero_grad()
        loss(network(images), torch.tensor(np.stack(masks)).long()).backward()
        optimiser.step()
        schedule.step()
    name = build.__name__
    torch.save(network.state_dict(), f"{name}.pt")
    Path(f"{name}.toml").write_text(MANIFEST.format(name=name, task=task, labels=labels))


def mosaic():
    """Gradsight's four sample photos in one picture."""
    tiles = [ImageOps.fit(Image.open(path).convert("RGB"), (256, 256)) for path in SAMPLES.values()]
    return Image.fromarray(np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]))


if __name__ == "__main__":
    train(segmenter, F.cross_entropy, "segmentation", ["background", "disc", "square"])
    train(meter, area_loss, "regression", ["area"])
    draw(np.random.default_rng(1), [1, 2, 2, 1], scale=8)[0].save("shapes.png")
    mosaic().save("mosaic.png")
