"""A drawn scan, clip, scene, mole and slide, each with a toy model. `python drawn.py` saves them.

The weights are set by hand, so what each model looks for is known.
"""

from pathlib import Path

import nibabel
import numpy as np
import tifffile
import torch
from PIL import Image, ImageDraw
from torch import nn

from gradsight.models import Model

rng = np.random.default_rng(0)
PLAIN = {"mean": 0, "std": 1, "resize": "squash"}


class Finder(nn.Module):
    """Its second logit grows with the area in which a mix of the channels passes a threshold."""

    def __init__(self, mix, threshold, gain, convolution=nn.Conv2d):
        super().__init__()
        self.mix, self.head = convolution(len(mix), 1, 1), nn.Linear(1, 2)
        self.mix.weight.data.view(-1).copy_(torch.tensor(mix))
        self.mix.bias.data.fill_(-threshold)
        self.head.weight.data = torch.tensor([[0.0], [gain]])
        self.head.bias.data = torch.tensor([0.0, -2.0])

    def forward(self, images):
        return self.head(self.mix(images).relu().flatten(2).mean(2))


class Risk(nn.Module):
    """The risk grows with the area that is very dark, and with age."""

    def __init__(self):
        super().__init__()
        self.dark, self.years = Finder([-1.0, 0, 0], 0.1, 200), nn.Linear(1, 2, bias=False)
        self.years.weight.data = torch.tensor([[0.0], [0.02]])

    def forward(self, images, age):
        return self.dark(images) + self.years(age[:, None])


def scan():
    """A head with a bright lesion on the patient's left, in voxels of 2 x 2 x 4 mm."""
    x, y, z = np.ogrid[-96:96:2, -112:112:2, -80:80:4]
    radius = np.sqrt((x / 80) ** 2 + (y / 100) ** 2 + (z / 76) ** 2)
    values = np.select([radius < 0.15, radius < 0.9, radius < 1], [150, 380, 520])
    values[(x - 34) ** 2 + (y + 30) ** 2 + (z - 12) ** 2 < 16**2] = 900
    values = (values + rng.normal(0, 15, values.shape)).astype("int16")
    nibabel.save(nibabel.Nifti1Image(values, np.diag([-2.0, -2, 4, 1])), "head.nii.gz")
    spec = {"size": (48, 56, 40), "orientation": "RAS", "spacing": 4, "resize": "none"}
    spec["value_range"] = (0, 1000)
    Model(Finder([1.0], 0.6, 12_000, nn.Conv3d), ["clear", "lesion"], input=spec).save("lesions")


def clip():
    """A ball that rolls past, and is red for a third of the way."""
    frames = [Image.new("RGB", (128, 96), "slategray") for _ in range(24)]
    for time, frame in enumerate(frames):
        colour = "red" if 12 <= time < 20 else "white"
        ImageDraw.Draw(frame).circle((12 + 4.5 * time, 30 + 1.5 * time), 11, colour)
    frames[0].save("ball.gif", save_all=True, append_images=frames[1:])
    network = Finder([1.0, -1, 0], 0.2, 600, nn.Conv3d)
    Model(network, ["white", "red"], input={"size": (12, 48, 64), **PLAIN}).save("flashes")


def scene():
    """Sixteen fields in six bands. Two are bright in the near infrared, which no eye sees."""
    fields = rng.normal([900, 1300, 1100, 2000, 2200, 1500], 170, (4, 4, 6))
    fields[[1, 3], [2, 0], 3] += 3500
    samples = fields.repeat(64, 0).repeat(64, 1) + rng.normal(0, 50, (256, 256, 6))
    place = [  # Pixels of 10 m, in UTM zone 33 north.
        (33550, "d", 3, (10, 10, 0)),
        (33922, "d", 6, (0, 0, 0, 500_000, 4_600_000, 0)),
        (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)),
    ]
    layout = {"photometric": "minisblack", "planarconfig": "contig", "extratags": place}
    tifffile.imwrite("scene.tif", samples.astype("uint16"), **layout)
    spec = {"size": 64, "channels": 6, "resize": "squash", "value_range": (0, 10_000)}
    spec["mean"], spec["std"] = (0.09, 0.13, 0.11, 0.2, 0.22, 0.15), 0.02
    spec["band_names"] = ("blue", "green", "red", "nir", "swir1", "swir2")
    spec["display"] = ("red", "green", "blue")
    Model(Finder([0, 0, -1.0, 1, 0, 0], 5, 3), ["bare", "crop"], input=spec).save("crops")


def moles():
    """Three moles, of which two have a dark part, and their patients' ages."""
    Path("moles").mkdir(exist_ok=True)
    for name, dark in (("a", 26), ("b", 14), ("c", 0)):
        picture = Image.new("RGB", (256, 256), "#e6b99b")
        ImageDraw.Draw(picture).ellipse((56, 70, 204, 190), "#a8704c")
        ImageDraw.Draw(picture).circle((160, 116), dark, "#2a1a14" if dark else "#a8704c")
        picture.save(f"moles/{name}.png")
    Path("patients.csv").write_text("file,age\na.png,70\nb.png,34\nc.png,58\n")
    spec = {**PLAIN, "size": 64, "mean": 0.5}
    Model(Risk(), ["low", "high"], inputs={"age": 50}, input=spec).save("risk")


def slide():
    """Thousands of pale cells, and a cluster of dark ones."""
    picture = Image.new("RGB", (1536, 1024), "#f3d5e2")
    pen = ImageDraw.Draw(picture)
    for centre in rng.uniform(0, picture.size, (2500, 2)):
        pen.circle(tuple(centre), 7, "#c795c0")
    for centre in rng.normal((1080, 340), 70, (60, 2)):
        pen.circle(tuple(centre), 10, "#4b2a78")
    picture.save("slide.tif")
    network = Finder([-1.0, 0, 0], -0.5, 200)
    Model(network, ["normal", "tumour"], input={"size": 128, **PLAIN}).save("tumours")


if __name__ == "__main__":
    for make in (scan, clip, scene, moles, slide):
        make()
