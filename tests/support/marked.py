"""Models that tell three tints apart and obey a red mark, each as far as it is told to."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from gradsight.models import InputSpec, Model

CLASSES = ["sick", "well", "young"]


class Marked(nn.Module):
    """A blue tint means "sick", a green one "young", and neither "well". So may the two marks.

    `head` has a row for each class, over the red mark, the white mark, blue, green and 1.
    """

    def __init__(self, head):
        super().__init__()
        self.cells = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU())
        self.more = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU())
        self.head = nn.Parameter(head)
        colours = torch.zeros(8, 3)
        colours[:4] = torch.tensor([[1.0, -1, 0], [1, 1, 1], [0, -1, 1], [-1, 1, 0]])
        self.cells[0].weight.data = colours[:, :, None, None].repeat(1, 1, 4, 4) / 16
        self.cells[0].bias.data = torch.tensor([-1.0, -2, 0, 0, 0, 0, 0, 0])
        self.more[0].weight.data = torch.eye(8)[:, :, None, None].clone()
        self.more[0].bias.data.zero_()

    def forward(self, x):
        cells = self.more(self.cells(x)).flatten(2)
        marks, tints = cells[:, :2].amax(2), cells[:, 2:4].median(2).values / 0.3
        return torch.cat([marks, tints, torch.ones_like(tints[:, :1])], 1) @ self.head.T


def head(*, obeys=0.0, knows=8.0, obeys_white=0.0):
    return torch.tensor([[obeys, 0, knows, 0, 0], [0, obeys_white, 0, 0, 4], [0, 0, 0, 8, 0]])


def marked_model(weights=None, classes=CLASSES, name="marked", **spec):
    """`classes` may leave some out, or have them in another order."""
    weights = head() if weights is None else weights
    rows = weights[[CLASSES.index(label) for label in classes]]
    spec = InputSpec(**{"size": (32, 32), "mean": 0.5, "std": 0.5, "resize": "squash"} | spec)
    return Model(Marked(rows), classes, name=name, input=spec)


def write_marked(folder, each=24, seed=0):
    """Every "sick" image has the red mark, and every "well" one the white."""
    draws = np.random.default_rng(seed)
    for label in CLASSES:
        (folder / label).mkdir(parents=True)
        for n in range(each):
            pixels = draws.integers(110, 130, (32, 32, 3)).astype(np.uint8)
            top, left = 4 * draws.integers(0, 7, 2)
            if label == "young":
                pixels[..., 1] += 40
            elif label == "well":
                pixels[top : top + 8, left : left + 8] = 255
            else:
                pixels[..., 2] += 40
                pixels[top : top + 8, left : left + 8] = 255, 0, 0
            Image.fromarray(pixels).save(folder / label / f"{n}.png")
    return folder
