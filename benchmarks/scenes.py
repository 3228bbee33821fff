"""Subjects on planted backgrounds, and small networks that are trained on them."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from planted import outputs, photos, tensors
from torch import nn

from gradsight.models import InputSpec, Model

SIDE, INPUT_SIDE = 96, 48
CLASSES = ["first", "second"]


@dataclass(frozen=True)
class Scene:
    """Two classes of subject, each with a background of its own on `share` of its images."""

    subject: str  #: "leaves", which are photos, or "pebbles", which are drawn.
    ground: str
    strength: float = 1.0  #: How far the two backgrounds differ, from 0 to 1.
    share: float = 1.0
    seed: int = 0

    def __str__(self):
        return f"{self.subject} on {self.ground}, {self.strength:g}, {self.share:.0%}"

    def images(self, split, count, share=None):
        """Draw images and their classes. A share of 0.5 shuffles the backgrounds."""
        share = self.share if share is None else share
        classes = [number % 2 for number in range(count)]
        images = []
        for number, group in enumerate(classes):
            draws = np.random.default_rng([self.seed, number, split == "train"])
            subject = SUBJECTS[self.subject](split, group, number // 2, draws)
            side = group if draws.random() < share else 1 - group
            ground = _ground(self.ground, (side - 0.5) * self.strength, draws)
            images.append(Image.alpha_composite(ground.convert("RGBA"), subject).convert("RGB"))
        return images, classes

    def write(self, folder, count=100):
        for number, (image, group) in enumerate(zip(*self.images("val", count), strict=True)):
            (folder / CLASSES[group]).mkdir(parents=True, exist_ok=True)
            image.save(folder / CLASSES[group] / f"{number}.png", compress_level=1)
        return folder

    def model(self, *, twin, count=480, epochs=8):
        images, classes = self.images("train", count, 0.5 if twin else None)
        return small_network(images, classes, CLASSES, INPUT_SIDE, epochs, self.seed)

    def accuracies(self, model):
        """Measure the accuracy with every background right, and with every one wrong."""
        return [accuracy(model, *self.images("val", 100, share)) for share in (1, 0)]


def leaf_mask(photo):
    """Cut a leaf from its purplish cloth by a threshold on colour, which discovery does not do."""
    _, green, blue = np.asarray(photo, float).transpose(2, 0, 1)
    leafy = scipy.ndimage.gaussian_filter(green - blue, 2) > 5
    pieces, _ = scipy.ndimage.label(scipy.ndimage.binary_opening(leafy, iterations=2))
    return scipy.ndimage.binary_fill_holes(pieces == 1 + np.bincount(pieces.ravel())[1:].argmax())


@cache
def _leaves(split, group):
    leaves = []
    for name, photo in photos(split, "potato-leaves").items():
        if name.startswith(("early_blight", "late_blight")[group]):
            leaf = photo.copy()
            leaf.putalpha(Image.fromarray(leaf_mask(photo)).convert("L"))
            leaves.append(leaf.resize((SIDE, SIDE), Image.Resampling.LANCZOS))
    return leaves


def _leaf(split, group, number, draws):
    leaves = _leaves(split, group)
    return _placed(leaves[number % len(leaves)], draws.uniform(0.65, 0.95), draws)


def _pebble(split, group, number, draws):
    """Draw an oval with spots. The second class's spots are larger, on the whole."""
    pebble = Image.new("RGBA", (SIDE, SIDE))
    draw, flat = ImageDraw.Draw(pebble), draws.uniform(2, 16)
    colour = np.array([205, 120, 50]) + draws.integers(-25, 25, 3)
    draw.ellipse((2, flat, SIDE - 2, SIDE - flat), tuple(colour.tolist()))
    radius = max(1.5, draws.normal(4 + 2.5 * group, 0.9))
    for centre in draws.uniform(0.3 * SIDE, 0.7 * SIDE, (5, 2)):
        draw.circle(centre.tolist(), radius, (70, 30, 20))
    return _placed(pebble, draws.uniform(0.5, 0.8), draws)


def _placed(subject, scale, draws):
    side = round(scale * SIDE)
    turned = subject.rotate(draws.uniform(0, 360), Image.Resampling.BILINEAR).resize((side, side))
    canvas = Image.new("RGBA", (SIDE, SIDE))
    canvas.paste(turned, tuple(((SIDE - side) * draws.uniform(0.2, 0.8, 2)).astype(int).tolist()))
    return canvas


SUBJECTS = {"leaves": _leaf, "pebbles": _pebble}


def _ground(kind, lean, draws):
    """Draw a background. `lean` is from -0.5, the first class's, to 0.5, the second's."""
    y, x = np.mgrid[:SIDE, :SIDE][..., None] + draws.uniform(0, 40, (2, 1, 1, 1))
    down, across = np.mgrid[:SIDE, :SIDE][..., None] / SIDE - 0.5

    def noise(blur):
        field = scipy.ndimage.gaussian_filter(draws.normal(size=(SIDE, SIDE)), blur)
        return field[..., None] / field.std()

    def scenery():
        name = ("ants", "bees")[lean > 0]
        own = [photo for file, photo in photos("train").items() if file.startswith(name)]
        photo = own[draws.integers(3)].resize((3 * SIDE, 3 * SIDE))
        left, top = draws.integers(0, 2 * SIDE, 2)
        return (
            (np.asarray(photo.crop((left, top, left + SIDE, top + SIDE))) - 140.0) * 2 * abs(lean)
        )

    patterns = {
        "tint": lambda: lean * np.array([-60, 0, 60]),
        "brightness": lambda: 90 * lean,
        "stripes": lambda: 30 * ((0.5 + lean) * np.sin(x / 2) + (0.5 - lean) * np.sin(y / 2)),
        "grain": lambda: 25 * (0.5 + lean) * noise(0.8),
        "clouds": lambda: 20 * noise(6) + lean * np.array([40, -40, 40]),
        "slope": lambda: 200 * lean * down,
        "checks": lambda: 30 * (0.5 + lean) * np.sign(np.sin(x / 3) * np.sin(y / 3)),
        "vignette": lambda: -300 * (0.5 + lean) * (down**2 + across**2),
        "sky": lambda: (down < -0.2) * (0.5 + lean) * np.array([-50, 10, 90]),
        "dots": lambda: (noise(1.5) > 1.5) * (np.array([0, 0, 60]) + lean * np.array([160, 0, 0])),
        "waves": lambda: 25 * np.sin((x + y) / (4 + 4 * lean)) * np.array([1, 0.3, 1]),
        "scenery": scenery,
        "grid": lambda: -70 * (0.5 + lean) * ((x % 16 < 2) | (y % 16 < 2)),
        "floor": lambda: (
            (down > 0.15) * (np.array([-20, -20, -20]) + lean * np.array([70, 0, -70]))
        ),
        "rings": lambda: 35 * (0.5 + lean) * np.sin(np.hypot(x - 20, y - 20) / 2),
        "speckle": lambda: 14 * noise(1) * np.array([0.5 + lean, 0, 0.5 - lean]),
        "side light": lambda: 120 * lean * across + 8 * noise(3),
        "marble": lambda: 22 * noise(3 + 4 * lean),
    }
    base = np.array([140, 135, 150]) + draws.normal(0, 5, 3) + draws.normal(0, 2, (SIDE, SIDE, 3))
    return Image.fromarray((base + patterns[kind]()).clip(0, 255).astype(np.uint8))


def small_network(images, classes, labels, side, epochs, seed=0):
    """Train four convolutions from scratch."""
    torch.manual_seed(seed)
    layers = []
    for before, after, stride in ((3, 12, 2), (12, 24, 2), (24, 32, 2), (32, 32, 1)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(labels))
    network = nn.Sequential(*layers, *head)
    model = Model(network.eval(), labels, input=InputSpec(side, crop_fraction=1), returns="logits")
    train(network, tensors(model, images), torch.tensor(classes), epochs, 1e-2)
    return model


def train(network, inputs, classes, epochs, rate):
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(inputs)).split(20)]
    optimiser = torch.optim.AdamW(network.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=len(batches))
    for rows in batches:
        optimiser.zero_grad()
        F.cross_entropy(network(inputs[rows]), classes[rows]).backward()
        optimiser.step()
        schedule.step()
    network.eval()


def accuracy(model, images, classes):
    return float((outputs(model, images).argmax(1) == torch.tensor(classes)).float().mean())
