"""Models with random weights, for architectures whose pretrained ones are not at hand."""

import json

import timm
import torch
from safetensors.torch import save_file
from torch import nn

from gradsight.models import Model

BANDS = 6
SCAN_SIDE = 48


class WithAge(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images, age):
        return self.network(images) * age[:, None] / 50


def scan_classifier():
    layers = []
    for given, made in ((1, 16), (16, 32), (32, 64), (64, 128)):
        layers += [nn.Conv3d(given, made, 3, padding=1), nn.BatchNorm3d(made), nn.ReLU()]
        layers.append(nn.MaxPool3d(2) if made < 128 else nn.AdaptiveAvgPool3d(1))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 2))


def seeded_network(architecture, side, arguments, seed=0):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        network = timm.create_model(architecture, **arguments)
        # timm starts each block's last scale at or near zero, which would switch the block off.
        for name, weight in network.named_parameters():
            if name.endswith("gamma"):
                weight.clamp_(min=0.1)
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.weight.clamp_(min=0.1)
                layer.momentum = None
        channels = arguments.get("in_chans", 3)
        network(torch.randn(4, channels, side, side))  # Sets the running statistics.
    return network


def seeded_model(folder, architecture, side, arguments, seed=0):
    """Write a timm folder, and give its path."""
    network = seeded_network(architecture, side, arguments, seed)
    folder.mkdir(parents=True)
    save_file(network.state_dict(), folder / "model.safetensors")
    settings = network.pretrained_cfg | {"input_size": [3, side, side]}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def seeded_bands_model(folder, architecture, side, arguments, seed=0):
    """Save a model of 16-bit bands, and give its path."""
    network = seeded_network(architecture, side, arguments | {"in_chans": BANDS}, seed)
    Model(network, input=_input(side) | {"channels": BANDS, "value_range": (0, 10_000)}).save(
        folder
    )
    return str(folder)


def seeded_age_model(folder, architecture, side, arguments, seed=0):
    """Save a model that takes an age beside the image, and give its path."""
    network = WithAge(seeded_network(architecture, side, arguments, seed))
    Model(network, input=_input(side), inputs={"age": 50}).save(folder)
    return str(folder)


def seeded_scan_model(folder, architecture, side, arguments, seed=0):
    """Save a model of CT scans, and give its path. timm has no 3D network, so it is always ours."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = scan_classifier()
    spec = {"size": [SCAN_SIDE] * 3, "channels": 1, "orientation": "RAS", "resize": "squash"}
    Model(network, input=spec | {"value_range": (-1000, 1000)}).save(folder)
    return str(folder)


def _input(side):
    return {"size": side, "mean": 0.5, "std": 0.25, "resize": "squash"}
