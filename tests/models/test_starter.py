"""The starter, saved as printed, loads its checkpoint once every gap is filled, and not before."""

import re
import sys
import traceback
import types

import pytest
import timm
import torch
from torch import nn

from gradsight.app.cli import main
from gradsight.models import ModelError, load_model
from support.loading import load_stated

GAP = re.compile(r'(?<!def )todo\(".*?"\)')
TINY = "timm:test_resnet"


class TwoParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = timm.create_model("test_resnet", num_classes=0)
        self.head = nn.Linear(96, 3)
        self.gain = nn.Parameter(torch.rand(3))

    def forward(self, x):
        return self.head(self.model(x)) * self.gain


def refusal(path, arch):
    with pytest.raises(ModelError) as caught:
        load_model(path, arch=arch)
    return caught.value


@pytest.fixture
def check(tmp_path, same_logits):
    def loads_only_when_filled(error, fillings, network):
        code, manifest = re.split(r"(?=# ---- model\.toml)", error.starter)
        assert len(GAP.findall(code)) == len(fillings)
        (folder := tmp_path / "starter").mkdir()
        (folder / "model.toml").write_text(manifest)

        def load(left_open=None):
            gaps = iter(enumerate(fillings))

            def filled(gap):
                index, filling = next(gaps)
                return gap[0] if index == left_open else filling

            (folder / "net.py").write_text(GAP.sub(filled, code))
            return load_stated(folder / "model.toml")

        for index in range(len(fillings)):
            with pytest.raises(ModelError, match="replace this todo"):
                load(left_open=index)
        same_logits(load(), network)

    return loads_only_when_filled


@pytest.fixture(autouse=True)
def no_bytecode(monkeypatch):
    """Python would take a net.py that is rewritten within a second for the cached one."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def test_fastais_layout(trained, saved, check):
    body = nn.Sequential(*[*timm.create_model("test_resnet").children()][:-2])
    head = nn.Sequential(nn.AdaptiveMaxPool2d((2, 1)), nn.Flatten(), nn.BatchNorm1d(192))
    network = trained(nn.Sequential(body, head.append(nn.Linear(192, 3, bias=False))))
    error = refusal(saved({"model": network.state_dict(), "opt": {}}), TINY)
    assert "other names" in str(error)
    assert "channels" not in str(error)
    pools = ["nn.AdaptiveMaxPool2d((2, 1))", "nn.Flatten()"]
    check(error, ["stock.act1", "stock.maxpool", "[]", *pools, "[]", "[]"], network)


@pytest.mark.parametrize("whole", [False, True])
def test_a_backbone_inside_the_users_class(whole, trained, saved, check, monkeypatch):
    monkeypatch.setitem(sys.modules, "training", types.SimpleNamespace(TwoParts=TwoParts))
    monkeypatch.setattr(TwoParts, "__module__", "training")
    network = trained(TwoParts())
    state = {"state_dict": nn.DataParallel(network).state_dict()}
    error = refusal(saved(network if whole else state), TINY)
    forward = "self.head(self.model(x)) * self.gain"
    check(error, [forward] if whole else [forward, "nn.Identity()"], network)


def test_a_changed_stem(trained, saved, check):
    network = timm.create_model("test_resnet", num_classes=3)
    network.conv1[0] = nn.Conv2d(3, network.conv1[0].out_channels, 5, 1, 2)
    check(refusal(saved(trained(network).state_dict()), TINY), ["dict(padding=2)"], network)


def test_a_small_network_with_no_architecture(trained, saved, check):
    layers = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network = trained(nn.Sequential(*layers, nn.Linear(4, 2)))
    fillings = ["dict(stride=2)", "nn.AdaptiveAvgPool2d(1)", "nn.Flatten()", "[]"]
    check(refusal(saved(network.state_dict()), None), fillings, network)


def test_a_large_network_may_only_lack_its_name(resnet, saved):
    assert refusal(saved(resnet().state_dict()), None).starter is None


def test_text_from_the_file_never_becomes_code(saved):
    pool = nn.AdaptiveAvgPool2d("print('ran')")
    network = nn.Sequential(nn.Conv2d(3, 4, 3), pool, timm.layers.LayerNorm2d(4))
    assert "print" not in refusal(saved(network), TINY).starter


def test_the_starter_is_shown_below_a_one_line_message(saved, capsys):
    path = saved(TwoParts().state_dict())
    error = refusal(path, TINY)
    assert "\n" not in str(error)
    assert error.starter in "".join(traceback.format_exception(error))
    assert main(["check", str(path), "--arch", TINY]) == 1
    assert capsys.readouterr().err == f"gradsight: {error}\n\n{error.starter}\n"
