"""Refusing to drop stored numbers that may have scaled a network's input or output."""

import json
import re

from torch import nn

from gradsight.models.errors import NeedsCodeError, some
from gradsight.models.files.formats import Checkpoint
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.matching import Copy, is_under, plain_name
from gradsight.models.files.weights import DERIVED, is_training_only

_OF_IMAGES = re.compile(r"(^|[._])(mean|std)$", re.IGNORECASE)
_OF_LOGITS = re.compile(r"(^|[._])(temperature|logit_scale)$", re.IGNORECASE)
_OF_TARGETS = re.compile(r"(^|[._])(y|targets?|labels?|outputs?)([._]|$)", re.IGNORECASE)
_STATISTIC = re.compile(
    r"(^|[._])(means?|stds?|mu|sigma|min|max|low?|hi|high|range|bounds|scaler?|offset|shift|stats)"
    r"([._]|$)",
    re.IGNORECASE,
)
_TRAINERS = ("callbacks.", "loops.", "message_hub.")


def refuse_dropped(
    network: nn.Module, checkpoint: Checkpoint, copies: list[Copy], chosen: Copy, manifest: Manifest
) -> None:
    """Raise for such numbers, of those that are in none of the `copies` of the weights."""
    taken = {key for copy in copies for key in copy.keys.values()}
    own = {*dict(network.named_children()), *dict(network.named_buffers())}
    left = [
        key
        for key in checkpoint.tensors
        if key not in taken and not key.startswith(_TRAINERS) and not key.endswith(DERIVED)
        # Older releases of a library saved buffers that the network now computes for itself.
        if not any(plain_name(key.removeprefix(c.prefix)).split(".")[0] in own for c in copies)
    ]
    found = [key for key in left if _may_scale(key, checkpoint, chosen, manifest)]
    if manifest.task == "regression":
        found += filter(_describes_targets, checkpoint.other_keys)
    if found := [key for key in found if not manifest.selection.ignores(key, chosen.prefix)]:
        raise NeedsCodeError(
            f"It stores numbers that may scale the network's input or output ({some(found)}). "
            "Apply them in a net.py. If that or [input] has them already, or predictions do not "
            f"use them, add ignore = {json.dumps(found)} to a manifest."
        )


def _may_scale(key: str, checkpoint: Checkpoint, chosen: Copy, manifest: Manifest) -> bool:
    state_dict = _container(chosen.prefix, checkpoint)
    name = key.removeprefix(state_dict) if is_under(key, state_dict) else key
    if manifest.task == "regression" and _describes_targets(name):
        return True
    if is_training_only(name):
        return False
    # What shares a state dict with the weights was a part of the module that held the network.
    is_buffer = _container(key, checkpoint) == state_dict
    if is_buffer and _OF_IMAGES.search(name):
        return True
    if manifest.task == "regression":
        is_float = checkpoint.tensors[key].is_floating_point()
        return is_buffer and (is_float or bool(_STATISTIC.search(name)))
    return manifest.task != "embedding" and bool(_OF_LOGITS.search(name))


def _describes_targets(name: str) -> bool:
    return bool(_OF_TARGETS.search(name) and _STATISTIC.search(name))


def _container(key: str, checkpoint: Checkpoint) -> str:
    """Name the file's top-level dict that holds `key`. It is "" for the file itself."""
    top = key.partition(".")[0]
    return top if top in checkpoint.nested_under else ""
