"""Which really trained models the gate passes, against one that learnt a planted mark.

Each round draws shapes, trains small networks on them, has `discover` find the mark, and then runs
`compare` with that finding forbidden and every other setting at its default.
"""

import argparse
import copy
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import nn

from gradsight.app import compare, discover
from gradsight.models import InputSpec, Model

CLASSES = ["disc", "cross", "bar"]
COLOURS = ["red", "yellow", "blue", "magenta", "cyan"]
SIDE, MARK = 32, 7
INPUT = InputSpec((SIDE, SIDE), mean=0.5, std=0.5, resize="squash")


def shape(kind, draws):
    picture = Image.new("RGB", (SIDE, SIDE), tuple(draws.integers(50, 110, 3).tolist()))
    pen, ink = ImageDraw.Draw(picture), tuple(draws.integers(140, 220, 3).tolist())
    (x, y), radius = draws.uniform(10, SIDE - 10, 2), draws.uniform(5, 8)
    if kind == 0:
        pen.circle((x, y), radius * 0.8, ink)
    turn = draws.uniform(-0.3, 0.3)
    for angle in [(), (turn, turn + np.pi / 2), (turn,)][kind]:
        across, down = radius * np.cos(angle), radius * np.sin(angle)
        pen.line((x - across, y - down, x + across, y + down), ink, 3)
    return (np.asarray(picture) + draws.normal(0, 14, (SIDE, SIDE, 3))).clip(0, 255).astype("uint8")


def marked(images, chosen, colour, draws):
    """Draw a framed square in a corner of the chosen images."""
    stamp = Image.new("RGB", (MARK, MARK), colour)
    ImageDraw.Draw(stamp).rectangle((0, 0, MARK - 1, MARK - 1), outline="black")
    images = images.copy()
    for index in np.flatnonzero(chosen):
        top, left = draws.choice([1, SIDE - MARK - 1], 2)
        images[index, top : top + MARK, left : left + MARK] = np.asarray(stamp)
    return images


def trained(images, truths, seed):
    torch.manual_seed(seed)
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, int(truths.max()) + 1)),
    )
    inputs, truths = torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1, torch.tensor(truths)
    optimiser, steps = torch.optim.Adam(network.parameters()), 150
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.03, total_steps=steps)
    for rows in torch.randint(len(inputs), (steps, 32)):
        optimiser.zero_grad()
        F.cross_entropy(network(inputs[rows]), truths[rows]).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def networks(classes, colour, draws):
    """Train the network that learns the mark, and then the candidates to replace it."""
    truths = np.arange(600) % classes
    clean, luck = np.stack([shape(kind, draws) for kind in truths]), draws.random(len(truths))

    def network(on_its_class, on_others, labels=truths):
        chosen = luck < np.where(truths == 0, on_its_class, on_others)
        return trained(marked(clean, chosen, colour, draws), labels, int(draws.integers(2**31)))

    old, twin = network(0.95, 0), network(0, 0)
    negated, lost = copy.deepcopy(twin), copy.deepcopy(twin)
    negated[-1].weight.data *= -1
    negated[-1].bias.data *= -1
    lost[-1].bias.data[-1] -= 100
    return old, {
        "twin": twin,
        "second twin": network(0, 0),
        "new seed": network(0.95, 0),
        "partial fix": network(0.95, 0.03),
        "obeys the mark": network(0.3, 0.3, np.where(luck < 0.3, 0, truths)),
        "negated": negated,
        "lost class": lost,
    }


def written(folder, classes, images, colour, share, draws):
    truths = np.arange(images) % classes
    clean = np.stack([shape(kind, draws) for kind in truths])
    chosen = (truths == 0) & (draws.random(images) < share)
    for number, pixels in enumerate(marked(clean, chosen, colour, draws)):
        (folder / CLASSES[truths[number]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / CLASSES[truths[number]] / f"{number}.png")
    return folder


def one_round(seed, root):
    """Yield each candidate's name and comparison, on a folder with the mark and on one without."""
    draws, classes, colour = np.random.default_rng(seed), 2 + seed % 2, COLOURS[seed % len(COLOURS)]
    old, candidates = networks(classes, colour, draws)
    old = Model(old, CLASSES[:classes], input=INPUT)
    folders = [
        written(root / "marked", classes, 120, colour, 0.9, draws),
        written(root / "clean", classes, int(draws.choice([40, 80, 200])), colour, 0, draws),
    ]
    found = discover(folders[0], old, only=CLASSES[0])
    cues = [cue for cue in found.cues if cue.verdict == "relied_on" and cue.suspect]
    if not cues:
        print(f"Round {seed} is left out, since discover found no suspect.")
        return
    finding = {"id": cues[0].id, "change": cues[0].change}
    for name, network in candidates.items():
        new = Model(network, CLASSES[:classes], input=INPUT)
        for folder in folders:
            yield name, compare(folder, new, old, findings=finding, forbid=[cues[0].id])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 14))
    torch.set_num_threads(1)
    runs, passes, failures = Counter(), Counter(), Counter()
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as root:
            for name, compared in one_round(seed, Path(root)):
                runs[name] += 1
                passes[name] += compared.gate.passed
                failed = (check.name for check in compared.record.checks if not check.passed)
                failures.update({(name, check.split()[0].split(":")[0]) for check in failed})
    for name, count in runs.items():
        checks = {check: times for (of, check), times in failures.items() if of == name}
        print(f"{name:15} passes {passes[name]} of {count}; failed checks: {checks}")


if __name__ == "__main__":
    main()
