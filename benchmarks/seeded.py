"""Models with random weights, for architectures whose pretrained ones are not at hand."""

import json

import timm
import torch
from safetensors.torch import save_file


def seeded_model(folder, architecture, side, arguments, seed=0):
    """Write a timm folder, and give its path."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        network = timm.create_model(architecture, **arguments)
        # timm starts each block's last scale at or near zero, which would switch the block off.
        for name, weight in network.named_parameters():
            if name.endswith("gamma"):
                weight.clamp_(min=0.1)
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.clamp_(min=0.1)
                layer.momentum = None
        network(torch.randn(4, 3, side, side))  # Sets the running statistics.
    folder.mkdir(parents=True)
    save_file(network.state_dict(), folder / "model.safetensors")
    settings = network.pretrained_cfg | {"input_size": [3, side, side]}
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
