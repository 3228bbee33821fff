"""A change outside a network's weights is noticed if it can alter the answers."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from gradsight import explain as gs
from gradsight.explain.backend.attributes import attributes_of
from support.networks import images, seeded

X = images(2, 3, 4, 4)
SCALE, HELPERS_SCALE, UNREAD = 1.0, 1.0, 0
HERE = sys.modules[__name__]


class Config:
    scale = 1.0


def helper(x):
    return x * HELPERS_SCALE


class Loose(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.head, self.unlisted = nn.Linear(48, 3), [nn.Linear(3, 3)]
        self.temperature, self.power, self.calls, self.table = 1.0, 1, 0, {"scale": 1.0}
        self.box = box = [1.0]
        self.closure, self.bound = lambda x: x * box[0], partial(torch.mul, other=1.0)

    @torch.enable_grad()
    def forward(self, x):
        y = self.unlisted[0](self.bound(self.closure(self.head(x.flatten(1)))))
        return self.scaled(y**self.power) * self.table["scale"] / self.temperature

    def scaled(self, y):
        return helper(y) * SCALE * Config.scale * self.shared

    def training_step(self):
        return UNREAD


def loose():
    with seeded():
        return Loose().eval()


CHANGES = {
    "float": lambda net, patch: setattr(net, "temperature", 2.0),
    "numpy's float": lambda net, patch: setattr(net, "temperature", np.float32(2)),
    "integer": lambda net, patch: setattr(net, "power", 2),
    "dict": lambda net, patch: net.table.update(scale=2.0),
    "hook": lambda net, patch: net.head.register_forward_hook(lambda *call: 2 * call[2]),
    "layer in a list": lambda net, patch: net.unlisted[0].weight.data.mul_(2),
    "closure": lambda net, patch: net.box.insert(0, 2.0),
    "partial": lambda net, patch: net.bound.keywords.update(other=2.0),
    "global": lambda net, patch: patch(HERE, "SCALE", 2.0),
    "a helper's global": lambda net, patch: patch(HERE, "HELPERS_SCALE", 2.0),
    "another class": lambda net, patch: patch(Config, "scale", 2.0),
    "its own class": lambda net, patch: patch(Loose, "shared", 2.0),
    "method": lambda net, patch: patch(Loose, "scaled", lambda self, y: -y),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_description_changes(change, monkeypatch):
    before = attributes_of(network := loose())
    change(network, monkeypatch.setattr)
    assert attributes_of(network) != before


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_accelerated_network_refuses(change, monkeypatch):
    fast = gs.accelerate(network := loose(), X, device="cpu")
    change(network, monkeypatch.setattr)
    with pytest.raises(gs.NotApplicableError, match="call accelerate again"):
        fast(X)


def test_a_pass_the_mode_and_an_unread_global_leave_the_description(monkeypatch):
    before = attributes_of(network := loose())
    network.train()(X)
    monkeypatch.setattr(HERE, "UNREAD", 1)
    assert attributes_of(network) == before


def test_a_counter_and_a_hook_that_only_looks_are_let_through():
    fast = gs.accelerate(network := loose(), X, device="cpu")
    network.calls += 1
    network.head.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(fast(X), network(X))
