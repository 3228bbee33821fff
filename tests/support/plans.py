"""A network large enough to be accelerated, and ways to run it by a chosen plan."""

import pytest
import torch
from timm.models.resnet import BasicBlock, ResNet
from torch import nn

from gradsight.explain import Accelerated, Plan
from gradsight.explain.accelerate import calibration
from gradsight.explain.accelerate.building import build
from gradsight.explain.accelerate.plans import FOLDED, Recipe, has_bfloat16
from support.networks import images, seeded

SAMPLES = images(4, 3, 32, 32)
FUSED = Recipe(folded=True, channels_last=True, fused=True)
MIXED = Recipe(folded=True, channels_last=True, fused=True, backward="bfloat16")
HALF = Recipe(folded=True, forward="float16", backward="float16")


def needs_type(name):
    if name == "bfloat16" and not has_bfloat16(torch.device("cpu")):
        pytest.skip("this CPU has no bfloat16 kernels")


def with_statistics(network):
    """In eval mode, with batch norms that do something: new ones are the identity, or zero."""
    with seeded(), torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                for scale in (layer.weight, layer.running_var):
                    if scale is not None:
                        scale.uniform_(0.5, 1.5)
                for shift in (layer.bias, layer.running_mean):
                    if shift is not None:
                        shift.normal_(0, 0.1)
    return network.eval()


def small_resnet():
    with seeded():
        network = ResNet(BasicBlock, (1, 1, 1, 1), num_classes=6, channels=(16, 32, 48, 64))
    return with_statistics(network)


def let_folding_win(monkeypatch):
    """In place of the clock, `FOLDED` beats the plain network. Graphs are for 1 image and 4."""
    monkeypatch.setattr(calibration, "recipes", lambda *_: [FOLDED])
    monkeypatch.setattr(calibration.Calibration, "_takes_at_most", lambda *_, **__: False)
    monkeypatch.setattr(calibration.Calibration, "_beats_plain", lambda *_: True)
    monkeypatch.setattr("gradsight.explain.backend.runner._MOST_IMAGES", 5)


def planned(network, recipe, samples=SAMPLES):
    """`network`, run by `recipe` with no race and no check."""
    built = build(recipe, network, samples, 8)
    return Accelerated(network, built, Plan(recipe.name, "auto", None), samples)
