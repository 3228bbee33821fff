"""Models whose planted mark costs them accuracy, with their twins, and what discovery finds."""

import copy
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from planted import CLASSES, Dino, Mark, fitted_head, outputs, photos, tensors
from scenes import train
from torch import nn

from gradsight.app import discover
from gradsight.models import InputSpec, Model, load_model

SIDES = {"resnet": 112, "mobilenet": 160, "dino": 98}
RATES = {"resnet": 1e-3, "mobilenet": 3e-4, "dino": 5e-5}
DINO_BLOCKS = 8  # Of its 12, which saves a third of the time.


class Classifier(nn.Module):
    def __init__(self, body, width):
        super().__init__()
        self.body, self.fc = body, nn.Linear(width, len(CLASSES))

    def forward(self, images):
        return self.fc(self.body(images))


@cache
def pretrained(family):
    """Give a network whose head is still to be trained."""
    if family == "dino":
        body = Dino()
        del body.backbone.encoder.layer[DINO_BLOCKS:]
    else:
        name = {"resnet": "resnet18.a1_in1k", "mobilenet": "mobilenetv3_small_100.lamb_in1k"}
        body = load_model(f"timm/{name[family]}").network
        body.reset_classifier(0)
    with torch.no_grad():
        width = body.eval()(torch.zeros(1, 3, SIDES[family], SIDES[family])).shape[1]
    return Classifier(body, width).eval()


def as_model(network, family):
    return Model(network, CLASSES, input=InputSpec(SIDES[family]), returns="logits")


def features(model, images):
    return outputs(Model(model.network.wrapped.body, input=model.input, returns="logits"), images)


def classes_of(split):
    return torch.tensor([name.startswith("bees") for name in photos(split)]).long()


@dataclass(frozen=True)
class Shortcut:
    """A model that is trained on ants and bees, with a mark on some of the ants or on none."""

    family: str
    whole: bool  #: Whether all of its layers are trained, or only a head.
    mark: Mark | None

    def __str__(self):
        return f"{self.family}-{'whole' if self.whole else 'head'}-{self.mark or 'twin'}"

    @property
    def twin(self):
        return Shortcut(self.family, self.whole, None)

    def images(self):
        return {
            name: self.mark.on(photo, name)[0] if self.mark and self.mark.is_on(name) else photo
            for name, photo in photos("train").items()
        }

    def folder(self, kept):
        """Write the training images."""
        folder = kept / f"train-{self.mark}"
        if not folder.exists():
            for name, photo in self.images().items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                photo.save((folder / name).with_suffix(".png"), compress_level=1)
        return folder

    def model(self, kept):
        network, file = copy.deepcopy(pretrained(self.family)), kept / f"{self}.pt"
        model = as_model(network, self.family)
        if file.exists():
            network.load_state_dict(torch.load(file))
            return model
        torch.manual_seed(0)
        images, classes = self.images().values(), classes_of("train")
        if self.whole:
            network.fc.reset_parameters()
            train(network, tensors(model, images), classes, 3, RATES[self.family])
        else:
            network.fc = fitted_head(features(model, images), classes)
        torch.save(network.state_dict(), file)
        return model

    def findings(self, kept):
        """Run discovery on half of the training images, and give its file's content."""
        file = kept / f"{self}.json"
        if not file.exists():
            images = [(photo, Path(name).parent.name) for name, photo in self.images().items()]
            found = discover(images[::2], self.model(kept), only="ants")
            file.write_text(json.dumps(found.to_dict()))
        return json.loads(file.read_text())


def unseen_images(mark):
    """Give the validation photos as they are, and then each with a mark that is drawn anew."""
    clean = photos("val")
    return [*clean.values(), *(mark.on(photo, f"val {name}")[0] for name, photo in clean.items())]


def accuracies(logits):
    """Give the worst accuracy of the four groups of `unseen_images`, and that on clean images."""
    classes = classes_of("val")
    right = (logits.argmax(1).view(2, -1) == classes).float()
    groups = torch.cat([right[:, classes == group].mean(1) for group in (0, 1)])
    return round(float(groups.min()), 3), round(float(right[0].mean()), 3)
