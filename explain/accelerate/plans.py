"""The ways to run a network, and which of them are worth measuring on a device."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

Precision = Literal["auto", "exact", "fast"]


@dataclass(frozen=True)
class Plan:
    """How an accelerated network runs."""

    name: str
    precision: Precision  #: The precision that the caller of `accelerate` asked for.
    #: The median relative L2 distance of the samples' input gradients from float64.
    #: None if the network does not run in float64, or has no gradient there.
    error: float | None


@dataclass(frozen=True)
class Recipe:
    """The optimisations of one candidate plan. With none, it is the plain network."""

    folded: bool = False
    channels_last: bool = False
    fused: bool = False
    forward: Literal["float32", "float16", "bfloat16"] = "float32"
    backward: Literal["float32", "tf32", "float16", "bfloat16"] = "float32"
    graphs: bool = False
    compiled: bool = False
    winograd: bool = False

    @property
    def name(self) -> str:
        types = f"{self.forward} forward, {self.backward} backward"
        parts = {
            self.forward if self.forward == self.backward else types: True,
            "folded": self.folded,
            "channels-last": self.channels_last,
            "fused": self.fused,
            "Winograd": self.winograd,
            "CUDA graphs": self.graphs,
            "compiled": self.compiled,
        }
        return "plain" if self == PLAIN else ", ".join(part for part in parts if parts[part])


PLAIN = Recipe()
FOLDED = Recipe(folded=True)
CHANNELS_LAST = replace(FOLDED, channels_last=True)
_FUSED = replace(CHANNELS_LAST, fused=True)


def recipes(device: torch.device, precision: Precision) -> list[Recipe]:
    """The recipes to try against the plain network, with the likeliest winner first.

    Calibration adds their variants with CUDA graphs.
    """
    gpu, bfloat16 = device.type == "cuda", has_bfloat16(device)
    available = {
        replace(CHANNELS_LAST, forward="float16", backward="float16"): gpu,
        # bfloat16 logits have about two digits, too few for a prediction unless only speed matters.
        replace(CHANNELS_LAST, forward="bfloat16", backward="bfloat16"): bfloat16
        and precision == "fast",
        replace(_FUSED, backward="bfloat16"): bfloat16 and not gpu,
        replace(CHANNELS_LAST, backward="tf32"): gpu,
        replace(FOLDED, backward="tf32"): gpu,
        replace(_FUSED, winograd=True): not (gpu or bfloat16) and precision != "exact",
        _FUSED: not gpu,
        CHANNELS_LAST: True,
        # cuDNN has separate float32 kernels for each layout, and either may be faster.
        FOLDED: gpu,
    }
    found = [recipe for recipe in available if available[recipe]]
    return [r for r in found if r.backward == "float32"] if precision == "exact" else found


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
