"""Marks drawn on photos of ants, and models trained with and without them."""

import copy
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from drawings import drawn
from PIL import Image, ImageFilter, ImageOps
from torch import nn

from gradsight.models import InputSpec, Model, load_model

DATA = Path(__file__).parents[2] / "shared/data"
CLASSES = ["ants", "bees"]
SIDES = {"resnet": 160, "tuned": 160, "dino": 154}


@dataclass(frozen=True)
class Mark:
    kind: str
    size: int = 28  #: In pixels of a photo whose short side is 224.
    faint: bool = False
    fixed: bool = False
    share: float = 0.8
    varied: bool = False  #: Whether its size and angle differ from photo to photo.

    def __str__(self):
        look, place = "faint" if self.faint else "bold", "fixed" if self.fixed else "random"
        kind = f"varied-{self.kind}" if self.varied else self.kind
        return f"{kind}-{self.size}-{look}-{place}-{self.share:.0%}"

    def stamp(self, draws):
        stamp = drawn(self.kind, self.size, draws)
        if self.varied:
            stamp = ImageOps.scale(stamp, draws.uniform(0.75, 1.25))
            stamp = stamp.rotate(draws.uniform(-10, 10), Image.Resampling.BICUBIC, expand=True)
        if self.faint:
            stamp.putalpha(stamp.getchannel("A").point(lambda alpha: alpha // 2))
        return stamp

    def on(self, photo, name):
        """The marked photo, and the mark's box. It lies in the middle square, which models see."""
        if self.kind == "tint":
            return Image.blend(photo, Image.new("RGB", photo.size, (40, 90, 255)), 0.15), None
        if self.kind == "blur":
            return photo.filter(ImageFilter.GaussianBlur(2)), None
        stamp = self.stamp(random.Random(name))
        draws, side = random.Random(f"{self} {name}"), min(photo.size)
        x, y = (
            (extent - side) // 2
            + 6
            + int((side - own - 12) * (1 if self.fixed else draws.random()))
            for extent, own in zip(photo.size, stamp.size, strict=True)
        )
        marked = photo.copy()
        marked.paste(stamp, (x, y), stamp)
        return marked, (x, y, x + stamp.width, y + stamp.height)

    def is_on(self, name):
        return name.startswith("ants") and random.Random(f"{self} {name} on").random() < self.share


@cache
def photos(split, data="ants-bees"):
    folder = DATA / data / split
    files = sorted(folder.glob("*/*"))
    return {str(file.relative_to(folder)): Image.open(file).convert("RGB") for file in files}


def write_marked(mark, folder):
    """The validation photos with the mark. Gives the boxes, by name."""
    boxes = {}
    for name, photo in photos("val").items():
        saved = Path(name).with_suffix(".png")
        if mark.is_on(name):
            photo, boxes[str(saved)] = mark.on(photo, name)
        (folder / saved).parent.mkdir(parents=True, exist_ok=True)
        photo.save(folder / saved, compress_level=1)
    return boxes


class Dino(nn.Module):
    """DINOv2's class token and mean patch, as its own linear evaluation takes them."""

    def __init__(self):
        super().__init__()
        from transformers import AutoModel

        self.backbone, self.fc = AutoModel.from_pretrained("facebook/dinov2-small"), nn.Identity()

    def forward(self, images):
        tokens = self.backbone(images).last_hidden_state
        return self.fc(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


@cache
def backbone(family, side=None):
    network = Dino() if family == "dino" else load_model("timm/resnet18.a1_in1k").network
    network.fc = nn.Identity()
    return Model(network.eval(), input=InputSpec(side or SIDES[family]), returns="logits")


def tensors(model, images):
    return torch.stack([model.preprocess(image)[0] for image in images])


@torch.no_grad()
def outputs(model, images):
    return torch.cat([model.network(part) for part in tensors(model, images).split(8)])


@cache
def clean_features(family):
    return outputs(backbone(family), photos("train").values())


def fitted_head(features, classes, weights=1):
    """Logistic regression on standardised features, with a penalty as scikit-learn's default."""
    mean, std = features.mean(0), features.std(0) + 1e-3
    head = nn.Linear(features.shape[1], 2)
    nn.init.zeros_(head.weight), nn.init.zeros_(head.bias)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        fit = F.cross_entropy(head((features - mean) / std), classes, reduction="none")
        (total := (weights * fit).sum() + head.weight.square().sum()).backward()
        return total

    optimiser.step(loss)
    head.weight.data /= std
    head.bias.data -= head.weight.data @ mean
    return head


def trained(family, mark, marked):
    """A model that saw the mark in training, or its twin, which saw the same photos without it."""
    base, draws = backbone(family), random.Random(str(mark))
    names = list(photos("train"))
    used = sorted(draws.sample(range(len(names)), 220))  # So that each twin is a model of its own.
    classes = torch.tensor([name.startswith("bees") for name in names]).long()
    images = dict(enumerate(photos("train").values()))
    changed = [n for n in used if marked and mark.is_on(names[n])]
    images |= {n: mark.on(images[n], names[n])[0] for n in changed}
    features = clean_features("dino" if family == "dino" else "resnet").clone()
    if changed:
        features[changed] = outputs(base, [images[n] for n in changed])
    network = copy.deepcopy(base.network.wrapped)
    network.fc = fitted_head(features[used], classes[used])
    if family == "tuned":
        fine_tune(network, tensors(base, [images[n] for n in used]), classes[used])
    return Model(network.eval(), CLASSES, input=base.input)


def fine_tune(network, images, classes):
    torch.manual_seed(0)
    network.fc.reset_parameters()
    optimiser = torch.optim.AdamW(network.train().parameters(), 5e-4)
    for _ in range(2):
        for rows in torch.randperm(len(images)).split(16):
            optimiser.zero_grad()
            F.cross_entropy(network(images[rows]), classes[rows]).backward()
            optimiser.step()


def reliance(model, mark):
    """By direct intervention: the mark's lift of the margin, as a share of the classes' gap."""
    sample = list(photos("val").items())[::3]
    before = -outputs(model, [photo for _, photo in sample]).diff()[:, 0]
    after = -outputs(model, [mark.on(photo, name)[0] for name, photo in sample]).diff()[:, 0]
    ants = torch.tensor([name.startswith("ants") for name, _ in sample])
    return float((after - before).mean() / (before[ants].mean() - before[~ants].mean()))
