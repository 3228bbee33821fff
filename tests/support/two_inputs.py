"""Small networks that take more than an image."""

import torch
from torch import nn


def seeded(kind, *args):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind(*args).eval()


def tower():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 6, 3, 2, 1))


class Clinical(nn.Module):
    """Its inputs gate the image's features, so every map depends on them."""

    def __init__(self, outputs=3):
        super().__init__()
        self.features, self.site = tower(), nn.Embedding(4, 6)
        self.gate, self.head = nn.Linear(4, 6), nn.Linear(6, outputs)

    def forward(self, images, age, labs, site):
        gate = self.gate(torch.cat([age[:, None] / 50, labs], 1)) + self.site(site)
        return self.head(torch.tanh(4 * self.features(images).mean((2, 3)) * gate + gate / 4))


class TwoViews(nn.Module):
    """One tower sees both views, and the image first."""

    def __init__(self):
        super().__init__()
        self.features, self.head = tower(), nn.Linear(12, 3)

    def forward(self, images, side):
        both = [self.features(view).relu().mean((2, 3)) for view in (images, side)]
        return self.head(torch.tanh(4 * torch.cat(both, 1)))


DEFAULTS = {"age": 50, "labs": [0.0, 0.0, 0.0], "site": 0}
INPUT = {"size": 16, "mean": 0.5, "std": 0.5, "resize": "squash"}
