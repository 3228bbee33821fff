"""A model whose answers to any change have a closed form, and images for it."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from gradsight.models import InputSpec, Model

CORNER = (0, 0, 0.25, 0.25)
RED = Image.new("RGB", (8, 8), "red")


class Tagged(nn.Module):
    """The margin of "light" is 20 times the middle's green above 0.5, and `tag` times how much
    redder than green the top left corner is."""

    def __init__(self, tag):
        super().__init__()
        self.tag = nn.Parameter(torch.tensor(float(tag)))

    def forward(self, x):
        middle = 20 * (x[:, 1, 12:20, 12:20].mean((1, 2)) - 0.5)
        margin = middle + self.tag * (x[:, 0] - x[:, 1])[:, :8, :8].mean((1, 2))
        return torch.stack([torch.zeros_like(margin), margin], 1)


def tagged_model(tag=10, **spec):
    spec = InputSpec(**{"size": (32, 32), "mean": 0, "std": 1, "resize": "squash"} | spec)
    return Model(Tagged(tag), ["dark", "light"], name="tagged", input=spec)


def grays(count=20, size=(32, 32)):
    """Plain gray images with their labels, whose margins are 2 to 4 either side of 0."""
    levels = [(100 - n // 2, 155 + n // 2)[n % 2] for n in range(count)]
    return [(Image.new("RGB", size, (level,) * 3), int(level > 128)) for level in levels]


def with_tags(images):
    """Put the tag on the light images, and darken them so that only the tag tells the classes."""
    made = []
    for image, label in images:
        copy = Image.fromarray(np.asarray(image) - np.uint8(60 * label))
        if label:
            copy.paste(RED)
        made.append((copy, label))
    return made
