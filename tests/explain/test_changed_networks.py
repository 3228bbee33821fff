"""Nothing that was found or copied from a network answers for it once it has changed."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from gradsight import explain as gs
from gradsight.explain.backend.changes import state_of
from support.networks import images

X = images(2, 3, 16, 16)


def small():
    torch.manual_seed(0)
    stem = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.LeakyReLU()]
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)).eval()


def step(network, **options):
    network(X).square().sum().backward()
    torch.optim.SGD(network.parameters(), lr=0.5, **options).step()


CHANGES = {
    "step": step,
    "fused step": lambda network: step(network, fused=True),
    "load": lambda network: network.load_state_dict(
        {name: value * 2 for name, value in network.state_dict().items()}
    ),
    "statistics": lambda network: network.train()(X),
    "data": lambda network: network[5].weight.data[1].neg_(),
    "new data": lambda network: setattr(network[0].bias, "data", torch.ones(8)),
    "head": lambda network: network.__setitem__(5, nn.Linear(8, 3)),
    "activation": lambda network: network.__setitem__(2, nn.Tanh()),
    "setting": lambda network: setattr(network[2], "negative_slope", 0.5),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_accelerated_network_refuses_once_its_source_has_changed(change):
    fast = gs.accelerate(network := small(), X, device="cpu", precision="exact")
    cam = gs.GradCAM(fast, sign="signed")
    cam(X)
    change(network)
    for use in (fast, cam, gs.Gradient(fast), lambda x: gs.Sparseness().evaluate(cam, x)):
        with pytest.raises(gs.NotApplicableError, match="call accelerate again"):
            use(X)


def test_what_changes_no_value_is_let_through():
    fast = gs.accelerate(network := small(), X, device="cpu", precision="exact")
    network.load_state_dict(copy.deepcopy(network.state_dict()))
    network.to(memory_format=torch.channels_last)(X).sum().backward()
    network.train()
    torch.testing.assert_close(gs.Gradient(fast)(X), gs.Gradient(network)(X))


@pytest.mark.parametrize("shape", [(300, 64), (64, 300), (96, 32, 3, 3)])
def test_an_uncounted_write_to_any_row_or_column_is_noticed(shape):
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.zeros(shape))
    values = layer.weight.data.flatten(1)
    for line in (*values, *values.T):
        before = state_of(layer)
        line += 1
        assert state_of(layer) != before


def test_an_explainer_that_is_kept_scores_the_trained_network():
    kept, benchmark = gs.Gradient(network := small()), gs.Randomisation()
    benchmark.evaluate(kept, X)
    step(network)
    fresh = gs.Randomisation().evaluate(gs.Gradient(copy.deepcopy(network)), X)
    np.testing.assert_allclose(benchmark.evaluate(kept, X), fresh, rtol=1e-5)


class Switchable(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.frozen = small(), small(), False

    def forward(self, x):
        return self.first(x.detach() if self.frozen else x) + self.second(x)


def test_a_changed_attribute_is_screened_again():
    explainer = gs.Gradient(network := Switchable())
    explainer(X)
    network.frozen = True
    with pytest.warns(gs.ExplanationWarning, match="detach"):
        explainer(X)
