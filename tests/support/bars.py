"""Small pictures whose class is the direction of their bars, and models that learn a red tag."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from gradsight.app.analyses.findings.changes import Paste, Patch
from gradsight.models import InputSpec, Model
from support.networks import seeded

SIDE = 24
SPEC = InputSpec(SIDE, mean=0.5, std=0.25, resize="squash")
LABELS = ["upright", "level", "rising", "falling"]
TAG = Image.new("RGB", (6, 6), (250, 20, 20))
_DIRECTIONS = [(1, 0), (0, 1), (0.7, 0.7), (0.7, -0.7)]


def tag_finding(favours="upright"):
    """A findings file whose one finding, `tag`, pastes the tag."""
    cue = Image.new("RGB", (8, 8), "gray")
    cue.paste(TAG, (1, 1))
    return {"id": "tag", "change": Paste(patches=[Patch.of(cue)], favours=favours).stored()}


def pictures(count, tagged, *, classes=2, contrast=25, seed=0):
    """Give (picture, class) pairs. The classes in `tagged` have the tag on every picture."""
    draws, (y, x) = np.random.default_rng(seed), np.mgrid[:SIDE, :SIDE]
    made = []
    for number in range(count):
        group = number % classes
        across, down = _DIRECTIONS[group]
        bars = np.sin((across * x + down * y) * draws.uniform(1, 1.5) + draws.uniform(0, 7))
        levels = draws.uniform(100, 150) + contrast * bars + draws.normal(0, 12, (SIDE, SIDE))
        picture = Image.fromarray(levels.clip(0, 255).astype(np.uint8)).convert("RGB")
        corner = tuple(draws.integers(1, SIDE - 7, 2).tolist())
        if group in tagged:
            picture.paste(TAG, corner)
        made.append((picture, group))
    return made


def inputs(samples):
    return (torch.tensor(np.stack([p for p, _ in samples])).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25


def network(outputs=2):
    with seeded():
        return nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 12, 3), nn.ReLU(), nn.Conv2d(12, 24, 1), nn.ReLU()),
            *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(24, outputs)),
        )


def trained(net, samples, activation="softmax", epochs=6):
    images, classes = inputs(samples), torch.tensor([group for _, group in samples])
    optimiser = torch.optim.Adam(net.train().parameters(), 0.01)
    with seeded():
        for rows in torch.cat([torch.randperm(len(images)) for _ in range(epochs)]).split(16):
            logits = net(images[rows])
            if activation == "softmax":
                loss = F.cross_entropy(logits, classes[rows])
            else:
                targets = F.one_hot(classes[rows], max(2, logits.shape[1]))[:, -logits.shape[1] :]
                loss = F.binary_cross_entropy_with_logits(logits, targets.float())
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    return net.eval()


@cache
def planted(tagged=(0,), *, classes=2, outputs=None, activation="softmax", contrast=25):
    """A model that was trained with the tag on every picture of these classes."""
    samples = pictures(48 * classes, tagged, classes=classes, contrast=contrast, seed=1)
    net = trained(network(outputs or classes), samples, activation)
    return Model(net, LABELS[:classes], input=SPEC, activation=activation, name="bars")


@torch.no_grad()
def group_accuracies(net, classes=2):
    """Give each class's accuracy on new pictures: a row without the tag, and a row with it."""
    rows = []
    for tagged in ((), range(classes)):
        logits = net(inputs(pictures(60 * classes, tagged, classes=classes, seed=9)))
        answers = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
        rows.append((answers.view(-1, classes) == torch.arange(classes)).float().mean(0))
    return torch.stack(rows)
