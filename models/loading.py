"""`load_model`: from whatever the user names to a `Model`."""

from collections.abc import Sequence
from pathlib import Path

import torch

from . import hub
from .errors import ModelError
from .model import Model


def load_model(
    source: str | Path,
    *,
    arch: str | None = None,
    labels: str | Path | Sequence[str] | None = None,
    name: str | None = None,
) -> Model:
    """Load a timm classifier from the Hub, on the CPU, in float32 and evaluation mode."""
    import timm
    from safetensors.torch import load_file

    match = hub.HUB_ID.fullmatch(str(source))
    if not match:
        raise ModelError(f"{source} is not a Hub id. Give one such as timm/resnet50.a1_in1k.")
    folder = hub.fetch(match["repository"], match["revision"])
    with torch.random.fork_rng(devices=[]):
        network = timm.create_model(f"local-dir:{folder}")
    network.load_state_dict(load_file(folder / "model.safetensors"))
    return Model(network.eval(), labels, name=name or match["name"], source=str(source), arch=arch)
