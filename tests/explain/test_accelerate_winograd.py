"""Winograd's convolutions agree with direct ones, and no gradient is taken through them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradsight.explain import Gradient, HiResCAM
from gradsight.explain.accelerate import plans
from gradsight.explain.accelerate.building import build
from gradsight.explain.accelerate.replay.products import Convolution
from gradsight.explain.accelerate.replay.winograd import Winograd
from support import relative_error
from support.networks import images, seeded
from support.plans import FUSED, planned

WINOGRAD = replace(FUSED, winograd=True)


@pytest.fixture
def calls(monkeypatch):
    """The shapes of the inputs that Winograd's form is given."""
    shapes, usual = [], Winograd.__call__
    monkeypatch.setattr(
        Winograd, "__call__", lambda self, x, *rest: shapes.append(x.shape) or usual(self, x, *rest)
    )
    return shapes


def pooling_network():
    with seeded():
        first = nn.Sequential(nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1))
        head = nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 8 * 8, 4)
        return nn.Sequential(first, *head).eval()


@pytest.mark.parametrize("shape", [(1, 16, 16), (2, 13, 18), (3, 1, 7), (3, 55, 57)])
@pytest.mark.parametrize("has_extras", [False, True])
def test_it_agrees_with_float64_at_any_size(shape, has_extras):
    count, *size = shape
    with seeded():
        weight, bias = torch.randn(72, 64, 3, 3), torch.randn(72) * 10
        x, addend = torch.randn(count, 64, *size), torch.randn(count, 72, *size)
    true = F.conv2d(x.double(), weight.double(), padding=1)
    if has_extras:
        true = (true + bias[:, None, None] + addend).relu()
        found = Winograd(weight, bias)(x, addend, relu=True)
    else:
        found = Winograd(weight, None)(x)
    assert relative_error(found.double(), true) < 3e-6


@pytest.mark.parametrize(
    "geometry", [{"stride": (2, 2)}, {"padding": (0, 0)}, {"dilation": (2, 2)}, {"groups": 2}]
)
def test_other_convolutions_have_no_such_form(geometry):
    weight = torch.ones(128, 64, 3, 3)
    assert Convolution(weight, padding=(1, 1)).winograd
    assert Convolution(weight, **{"padding": (1, 1), **geometry}).winograd is None


def test_it_runs_backward_and_where_no_gradient_is_taken(calls):
    network, x = pooling_network(), images(2, 3, 16, 16)
    engine = build(WINOGRAD, network, x, 8).engine
    engine.logits(x), engine.record(x)
    calls.clear()
    _, pull = engine.record(x)
    assert len(calls) == 0
    pull(torch.ones(2, 4))
    assert len(calls) == 1
    assert relative_error(engine.logits(x), network(x).detach()) < 1e-5
    assert len(calls) == 2


@pytest.mark.parametrize("method", [Gradient, lambda network: HiResCAM(network, layer="0")])
def test_a_flat_region_keeps_the_winners_of_its_pooling(method):
    network, x = pooling_network(), images(2, 3, 16, 16)
    fast = planned(network, WINOGRAD, x)
    x[:, :, :12] = 0.7
    assert relative_error(method(fast)(x, 1), method(network)(x, 1)) < 1e-4


@pytest.mark.parametrize(
    ("bfloat16", "precision", "is_tried"),
    [(False, "auto", True), (False, "exact", False), (True, "auto", False)],
)
def test_it_is_tried_only_without_bfloat16(monkeypatch, bfloat16, precision, is_tried):
    monkeypatch.setattr(plans, "has_bfloat16", lambda _: bfloat16)
    assert (WINOGRAD in plans.recipes(torch.device("cpu"), precision)) == is_tried
