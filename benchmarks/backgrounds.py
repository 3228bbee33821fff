"""Discovery on planted backgrounds and their twins, on potato leaves, and on radiographs.

`tuning` and `held-out` put photos of leaves, or drawn pebbles, on a background that goes with the
class. Each trains a small network on such images and a twin on shuffled backgrounds, and runs
discovery on other images. Its constants were chosen on the backgrounds of `tuning` alone. A model's
reliance is the accuracy that it loses when every subject is drawn on the wrong background.

`leaves` and `radiographs` plant nothing. They set discovery's fall in accuracy beside that under a
swap which shares no code with it.
"""

import argparse
import copy
import json
import random
import tempfile
import time
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import scipy
import torch
from PIL import Image
from planted import DATA, backbone, photos, tensors
from scenes import Scene, accuracy, leaf_mask, small_network, train
from torch import nn

from gradsight.app import discover
from gradsight.app.analyses.discover.surroundings import Surroundings
from gradsight.models import Model

RELIES = 0.1  # A model relies on its background if wrong ones cost this much accuracy.


def at_three_strengths(grounds, first_seed):
    strengths = (("leaves", 1.0, 1.0), ("pebbles", 0.5, 0.9), ("leaves", 0.25, 0.8))
    cases = enumerate(product(grounds, strengths), first_seed)
    return [
        Scene(subject, ground, strength, share, seed)
        for seed, (ground, (subject, strength, share)) in cases
    ]


# The backgrounds on which the constants were chosen, and those on which they were not.
TUNING = [
    Scene("leaves", "tint", 0.5, 1.0, seed=0),
    Scene("pebbles", "tint", 0.3, 0.9, seed=1),
    Scene("leaves", "stripes", 1.0, 0.95, seed=2),
    Scene("pebbles", "stripes", 0.5, 1.0, seed=3),
    Scene("leaves", "grain", 1.0, 1.0, seed=4),
    Scene("pebbles", "clouds", 0.6, 0.95, seed=5),
    Scene("leaves", "scenery", 1.0, 1.0, seed=6),
    Scene("pebbles", "scenery", 1.0, 1.0, seed=7),
    Scene("leaves", "brightness", 0.4, 0.9, seed=8),
    *at_three_strengths(("slope", "checks", "vignette", "sky", "dots", "waves"), 100),
]
HELD_OUT = at_three_strengths(("grid", "floor", "rings", "speckle", "side light", "marble"), 200)


def one_pair(scene, folder):
    scene.write(folder)
    row = {"scene": str(scene)}
    for name, twin in (("model", False), ("twin", True)):
        model = scene.model(twin=twin)
        right, wrong = scene.accuracies(model)
        found = discover(folder, model, only="first").background  # `only` spares a search for cues.
        row[name] = {
            "reliance": round(right - wrong, 2),
            "verdict": found.verdict,
            "regions": found.regions,
            "fall": round(found.accuracy.control - found.accuracy.after, 2),
            "left_out": len(found.left_out),
        }
    return row


def planted(scenes, folder):
    rows = []
    for number, scene in enumerate(scenes):
        rows.append(one_pair(scene, folder / str(number)))
        print(json.dumps(rows[-1]), flush=True)
    relying = [row["model"] for row in rows if row["model"]["reliance"] >= RELIES]
    found = sum(model["verdict"] == "relied_on" for model in relying)
    print(f"{len(relying)} of {len(rows)} rely on their background, and it was found in {found}")
    for verdict in ("relied_on", "no_effect"):
        print(f"twins {verdict}: {sum(row['twin']['verdict'] == verdict for row in rows)}")


def labelled(split, data):
    images = photos(split, data)
    folders = [Path(name).parent.name for name in images]
    labels = sorted(set(folders))
    return list(images.values()), [labels.index(folder) for folder in folders], labels


def leaf_model(seed=0, side=96, epochs=12):
    return small_network(*labelled("train", "potato-leaves"), side, epochs, seed)


def radiograph_model(seed=0, side=160, epochs=6):
    """Tune all of ResNet-18."""
    images, classes, labels = labelled("train", "chest-xrays")
    base = backbone("resnet", side)
    torch.manual_seed(seed)
    network = copy.deepcopy(base.network.wrapped)
    network.fc = nn.Linear(512, len(labels))
    train(network, tensors(base, images), torch.tensor(classes), epochs, 1e-3)
    return Model(network, labels, input=base.input)


def on_cloth(leaf, donor):
    """Cut both leaves out by their colour, and fill the donor's place with its cloth's mean."""
    cloth = np.array(donor)
    hole = scipy.ndimage.binary_dilation(leaf_mask(donor), iterations=4)
    cloth[hole] = cloth[~hole].mean(0)
    return Image.fromarray(np.where(leaf_mask(leaf)[..., None], leaf, cloth))


def in_border(image, donor):
    """Paste the middle 70% of the image on the donor, with a hard edge."""
    middle = [round(share * side) for share in (0.15, 0.85) for side in image.size]
    framed = donor.resize(image.size)
    framed.paste(image.crop(middle), middle[:2])
    return framed


def swapped_accuracy(model, data, swap):
    """Measure the accuracy under a swap that shares no code with discovery's."""
    images, classes, _ = labelled("val", data)
    draws = random.Random(0)
    others = {own: [n for n, group in enumerate(classes) if group != own] for own in set(classes)}
    pairs = zip(images, classes, strict=True)
    swapped = [swap(image, images[draws.choice(others[own])]) for image, own in pairs]
    return accuracy(model, swapped, classes)


def timed(function, seconds):
    """Wrap a function so that each call adds its CPU time to a list."""

    def call(*arguments, **keywords):
        began = time.process_time()
        result = function(*arguments, **keywords)
        seconds.append(time.process_time() - began)
        return result

    return call


def real(data, make_model, swap, folder):
    for seed in (1, 2):  # The constants were chosen with seed 0.
        model = make_model(seed)
        seconds = []
        with patch.object(Surroundings, "examined", timed(Surroundings.examined, seconds)):
            found = timed(discover, seconds)(DATA / data / "val", model, out=folder / str(seed))
        background = found.background
        print(found.summary, *(leak.sentence for leak in found.record.leaks), sep="\n")
        print(
            f"{background.regions}, {len(background.left_out)} left out, {background.accuracy}; "
            f"another way {swapped_accuracy(model, data, swap):.2f}; "
            f"{seconds[0]:.1f} of {seconds[1]:.1f} s of CPU time\n",
            flush=True,
        )


PARTS = {
    "tuning": partial(planted, TUNING),
    "held-out": partial(planted, HELD_OUT),
    "leaves": partial(real, "potato-leaves", leaf_model, on_cloth),
    "radiographs": partial(real, "chest-xrays", radiograph_model, in_border),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. All if left out.")
    for part in parser.parse_args().parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch))
