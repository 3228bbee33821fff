"""Merge LoRA's weights into a network's: W + scale * B @ A (Hu et al., 2021).

DoRA (Liu et al., 2024) then sets the length of each output's row of weights.
"""

import re
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor, nn

from gradsight.models.errors import ModelError, some
from gradsight.models.files.matching import is_optimizer_state, plain_name
from gradsight.models.networks.adapters.config import MERGE_IN_PEFT, LoraConfig

# A state dict has the adapter's name after the part, and an adapter's own file does not.
_KEY = re.compile(
    r"(?P<layer>.+)\.lora_(?:(?P<matrix>[AB])(?:\.(?P<name>[^.]+))?\.(?P<tensor>weight|bias)"
    r"|magnitude_vector(?:\.[^.]+)?(?:\.weight)?)"
)
_PEFT_LEVELS = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")
# Classes whose forward is linear in their weight. timm's StdConv2d, for one, standardises it first.
_LINEAR = {"Linear", "Conv1d", "Conv2d", "Conv3d", "Conv1D", "MultiheadAttention"}


def split_lora(
    tensors: Mapping[str, Tensor], wanted: Collection[str] = ()
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The ordinary tensors as named without PEFT, and LoRA's under names like `fc.A.weight`.

    If the network has LoRA layers itself, as `wanted` shows, all of the tensors are ordinary.
    """
    found = {
        key: m for key in tensors if not is_optimizer_state(key) and (m := _KEY.fullmatch(key))
    }
    if not found or any(map(_KEY.fullmatch, wanted)):
        return dict(tensors), {}
    if len(names := {match["name"] for match in found.values() if match["matrix"]}) > 1:
        raise ModelError(
            f"There are several adapters ({some(sorted(map(str, names)))}), and nothing says which "
            f"were active. {MERGE_IN_PEFT}"
        )
    plain, lora = {}, {}
    for key, value in tensors.items():
        if match := found.get(key):
            part = f"{match['matrix']}.{match['tensor']}" if match["matrix"] else "magnitude.weight"
            lora[_PEFT_LEVELS.sub("", f"{match['layer']}.{part}")] = value
        elif ".original_module." not in key:  # PEFT keeps the untrained layer beside its copy.
            plain[_PEFT_LEVELS.sub("", key)] = value
    return plain, lora


@torch.no_grad()
def merge(
    network: nn.Module,
    lora: Mapping[str, Tensor],
    config: LoraConfig,
    renamed: Callable[[str], str] = str,
) -> int:
    """Add `lora` to the network's weights, and return the number of layers that changed."""
    by_layer: dict[str, dict[str, Tensor]] = {}
    for key, value in lora.items():
        name, part, tensor = key.rsplit(".", 2)
        by_layer.setdefault(plain_name(name), {})[f"{part}.{tensor}"] = value.float()
    layers = {plain_name(name): layer for name, layer in network.named_modules()}
    if absent := [name for name in by_layer if renamed(name) not in layers]:
        raise ModelError(
            f"The adapter is for layers that the network lacks ({some(absent, 3)}). "
            "Give the base that it was trained on."
        )
    for name, parts in by_layer.items():
        needed = {"A.weight", "B.weight", *(["magnitude.weight"] if config.dora else [])}
        if parts.keys() - {"B.bias"} != needed:
            raise ModelError(
                f"The adapter of {name} has {some(sorted(parts))}, where {config.path} calls for "
                f"{some(sorted(needed))}. Save the adapter again."
            )
        _merge_layer(name, layers[renamed(name)], parts, config.scale(name, len(parts["A.weight"])))
    return len(by_layer)


def _merge_layer(name: str, layer: nn.Module, parts: Mapping[str, Tensor], scale: float) -> None:
    owner = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls))
    from_library = owner.__module__.startswith(("torch.nn.", "timm.", "transformers."))
    own = dict[str, Tensor](layer.named_parameters(recurse=False))
    weight = own.get("in_proj_weight", own.get("weight"))
    if weight is None or not from_library or owner.__name__ not in _LINEAR:
        raise ModelError(
            f"The adapter of {name} cannot be merged, since a {type(layer).__name__} may not be "
            "linear in its weight. Build the adapted network in a net.py."
        )
    if getattr(layer, "groups", 1) > 1 or ("B.bias" in parts and "bias" not in own):
        raise ModelError(
            f"The adapter of {name} cannot be merged, since the layer has groups or lacks a bias. "
            "Build the adapted network in a net.py."
        )
    if owner.__name__ == "Conv1D":  # transformers' name for a Linear with a transposed weight
        weight = weight.T
    down, up = parts["A.weight"], parts["B.weight"]
    if (len(up), *down.shape[1:]) != weight.shape or up[0].numel() != len(down):
        raise ModelError(
            f"The adapter of {name} does not fit its weight of shape {tuple(weight.shape)}. "
            "Give the base that it was trained on."
        )
    weight += scale * (up.flatten(1) @ down.flatten(1)).reshape(weight.shape)
    if (length := parts.get("magnitude.weight")) is not None:
        factor = length.flatten() / weight.flatten(1).norm(dim=1)
        weight *= factor.reshape(-1, *[1] * (weight.ndim - 1))
    if "B.bias" in parts:
        own["bias"] += scale * parts["B.bias"]
