"""Occlusion under a plan computes only the patch of each layer that a window can reach."""

import random

import pytest
import torch
from torch import nn

from gradsight import explain as gs
from gradsight.explain.accelerate import patches
from gradsight.explain.accelerate.plans import FOLDED
from gradsight.explain.accelerate.replay.products import Products
from support import relative_error
from support.networks import Function, images, seeded
from support.plans import FUSED, planned, small_resnet


class Residual(nn.Sequential):
    def forward(self, x):
        return torch.relu(x + super().forward(x))


def random_network(rng):
    def convolution():
        kernel, stride = ((rng.randint(1, most), rng.randint(1, most)) for most in (4, 2))
        padding = rng.randint(0, 2), rng.randint(0, 2)
        dilation, groups = rng.choice([1, 1, 2]), rng.choice([1, 4])
        return nn.Conv2d(4, 4, kernel, stride, padding, dilation, groups)

    kinds = [
        convolution,
        convolution,
        lambda: nn.MaxPool2d(3, rng.randint(1, 2), rng.randint(0, 1)),
        lambda: nn.MaxPool2d(2, ceil_mode=True),
        lambda: Residual(nn.Conv2d(4, 4, 3, padding=1)),
        lambda: Function(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()),
        lambda: Function(lambda x: x * torch.linspace(1, 2, x.shape[3])),
        lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.SiLU,
    ]
    layers = [rng.choice(kinds)() for _ in range(3)]
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), *layers, nn.Flatten()).requires_grad_(False)


@pytest.mark.parametrize("seed", range(24))
def test_patches_give_the_whole_passes_output_for_any_layers_and_windows(seed):
    rng = random.Random(seed)
    with seeded(seed):
        network, image = random_network(rng), torch.randn(3, 45, 38)
    copies = image.repeat(5, 1, 1, 1)
    corners = [(0, 0), (43, 36), (rng.randrange(45), rng.randrange(38)), (20, 0)]
    for each, (top, left) in zip(copies, corners, strict=False):  # The last stays unchanged.
        each[:, top : top + rng.randint(1, 6), left : left + rng.randint(1, 6)] = 3
    found, work = patches.PatchGraph(network, copies, Products())(image, copies, {})
    torch.testing.assert_close(found, network(copies))
    assert work < 1


@pytest.mark.parametrize(("recipe", "fill"), [(FOLDED, "zero"), (FUSED, "blur")])
def test_occlusion_is_the_same_with_few_whole_passes(recipe, fill):
    network, x = small_resnet(), images(2, 3, 96, 96)
    fast = planned(network, recipe, x)
    whole, logits = [], fast.runner.logits
    fast.runner.logits = lambda inputs: whole.append(len(inputs)) or logits(inputs)

    def occlusion(each):
        method = gs.Occlusion(each, nn.Softmax(-1), 5, window=12, stride=21, fill=fill)
        return method.explain(x).maps

    found = occlusion(fast)
    assert sum(whole) == len(x) + 5  # The images, and one batch for the check.
    assert relative_error(found, occlusion(network)) < 0.002
    assert torch.equal(occlusion(fast), found)


def test_a_graph_that_disagrees_is_not_used(monkeypatch):
    network, x = small_resnet(), images(1, 3, 64, 64)
    monkeypatch.setattr(patches, "_paste", lambda *_: None)
    found, wanted = (
        gs.Occlusion(each, nn.Softmax(-1), window=16)(x)
        for each in (planned(network, FOLDED, x), network)
    )
    assert relative_error(found, wanted) < 0.002
