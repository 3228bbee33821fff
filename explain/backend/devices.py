"""Choosing a device."""

import torch

from gradsight.explain.errors import SettingError


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is CUDA where there is a GPU, and otherwise the CPU."""
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    available = [f"cuda:{index}" for index in range(count)]
    wanted = "cuda:0" if name in ("auto", "cuda") else name
    if wanted not in available:
        choices = ", ".join(["auto", "cpu", *available])
        raise SettingError(f"device {name!r} is not available here; use one of {choices}")
    return torch.device(wanted)
