"""The fastest way to run a network that still gives its true gradients."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.explain.autodiff.class_gradients import compute_gradients
from gradsight.explain.autodiff.float64 import InFloat64, float64_copy
from gradsight.explain.backend.devices import pick_device
from gradsight.explain.backend.plans import Plan, Precision
from gradsight.explain.backend.runner import Runner


class Accelerated(nn.Module):
    """A network that runs by its `plan`. `original` is the plain one, on the same device."""

    original: nn.Module

    def __init__(self, original: nn.Module, plan: Plan) -> None:
        super().__init__()
        vars(self)["original"] = original
        self.plan = plan
        self.runner = Runner(self, original)
        self.eval()

    def forward(self, images: Tensor) -> Any:
        return self.original(images)


def accelerate(
    network: nn.Module,
    samples: Tensor,
    *,
    device: str | torch.device = "auto",
    precision: Precision = "auto",
    cache_dir: Path | None = None,
    weights_id: str | None = None,
) -> Accelerated:
    """A copy of `network` on `device`, with its gradient's error measured on `samples`."""
    original = copy.deepcopy(network).to(pick_device(str(device))).eval()
    images = Runner(original).place(samples)
    found = compute_gradients(original, images, 0)
    with InFloat64():
        true = compute_gradients(float64_copy(original), images.double(), 0)
    errors = (found - true).flatten(1).norm(dim=1) / true.flatten(1).norm(dim=1)
    return Accelerated(original, Plan("plain", precision, float(errors.nan_to_num().median())))
