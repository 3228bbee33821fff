import copy
import runpy
from functools import cache

import pytest
import torch
import torchvision

NET = """
from torch import nn


class Net(nn.Module):
    def __init__(self, classes=4, channels=3):
        super().__init__()
        self.conv = nn.Conv2d(channels, 6, 3)
        self.bn = nn.BatchNorm2d(6)
        self.relu = nn.ReLU(inplace=True)
        self.pool = nn.AdaptiveAvgPool2d(2)
        self.fc = nn.Linear(24, classes)

    def forward(self, x):
        x = self.pool(self.relu(self.bn(self.conv(x))))
        return self.fc(x.view(x.size(0), -1))


def build(**options):
    return Net(**options)
"""


@pytest.fixture
def arch(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    return f"{tmp_path / 'net.py'}:build"


@pytest.fixture
def trained():
    """Gives a network batch-norm statistics of its own, so that a test sees whether they load."""

    def train(network):
        for name, value in network.state_dict().items():
            if name.endswith(("running_mean", "running_var")):
                value.uniform_(0.5, 1.0)
            elif value.is_floating_point() and value.ndim == 1:
                value.add_(0.1 * torch.randn_like(value))
        return network.eval()

    return train


@pytest.fixture
def make_net(arch, tmp_path, trained):
    """Makes networks of the architecture `arch`, each with different weights."""
    build = runpy.run_path(str(tmp_path / "net.py"))["build"]
    return lambda **options: trained(build(**options))


@pytest.fixture
def net(make_net):
    return make_net()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="best.pt", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture
def manifest(tmp_path, arch):
    def write(text):
        (tmp_path / "model.toml").write_text(text, encoding="utf-8")
        return tmp_path / "model.toml"

    return write


@pytest.fixture
def same_logits():
    @torch.no_grad()
    def check(model, network, size=(32, 32), atol=0.0):
        images = torch.randn(2, model.input.channels, *size)
        torch.testing.assert_close(model.network(images), network(images), rtol=0, atol=atol)

    return check


@pytest.fixture
def resnet(trained):
    """Makes a small torchvision network, whose architecture is torchvision:resnet18."""
    return lambda: trained(copy.deepcopy(_resnet18()))


@cache
def _resnet18():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return torchvision.models.resnet18(num_classes=3)
