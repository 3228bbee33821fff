"""Refusing to drop stored numbers that may have scaled a network's input or output."""

import json
import re
from collections.abc import Iterator, Mapping

from torch import nn

from gradsight.models.errors import NeedsCodeError, some
from gradsight.models.files.formats import Checkpoint
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.matching import Copy, is_under, plain_name, words_in
from gradsight.models.files.weights import DERIVED, is_training_only

_OF_IMAGES = {"mean", "means", "std", "stds", "mu", "sigma"}
_OF_LOGITS = re.compile(r"(^|[._])(temperature|logit_scale)$", re.IGNORECASE)
_OF_TARGETS = {"y", "target", "targets", "label", "labels", "output", "outputs"}
_CENTRES = {"mean", "means", "mu", "median", "center", "min", "offset"}
_SPREADS = {"std", "stds", "stdev", "sd", "sigma", "var", "iqr", "scale", "max"}
_STATISTICS = _CENTRES | _SPREADS
_STATISTICS |= {"lo", "low", "hi", "high", "range", "bounds", "scaler", "shift", "stats"}
# A pair of statistics with one of these words in its name is about something else than targets.
_OF_TRAINING = {"lr", "epochs", "steps", "size", "loss", "running", "img", "image", "pixel"}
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
        lengths = {key: checkpoint.tensors[key].numel() for key in left} | checkpoint.settings
        found += [key for key in _of_targets(lengths, network) if key not in found]
    if found := [key for key in found if not manifest.selection.ignores(key, chosen.prefix)]:
        raise NeedsCodeError(
            f"It stores numbers that may scale the network's input or output ({some(found)}). "
            "Apply them in a net.py. If that or [input] has them already, or predictions do not "
            f"use them, add ignore = {json.dumps(found)} to a manifest."
        )


def _may_scale(key: str, checkpoint: Checkpoint, chosen: Copy, manifest: Manifest) -> bool:
    state_dict = _container(chosen.prefix, checkpoint)
    name = key.removeprefix(state_dict) if is_under(key, state_dict) else key
    if is_training_only(name):
        return False
    # What shares a state dict with the weights was a part of the module that held the network.
    is_buffer = _container(key, checkpoint) == state_dict
    words, value = words_in(name), checkpoint.tensors[key]
    is_per_channel = value.is_floating_point() and value.numel() == 3
    if is_buffer and (is_per_channel or _OF_IMAGES.intersection(words[-1:])):
        return True
    if manifest.task == "regression":
        return is_buffer and (value.is_floating_point() or bool(_STATISTICS.intersection(words)))
    return manifest.task != "embedding" and bool(_OF_LOGITS.search(name))


def _of_targets(lengths: Mapping[str, int], network: nn.Module) -> Iterator[str]:
    """Yield the names like `target_mean`, and pairs like `age_mean` and `age_std`."""
    outputs = [len(weight) for weight in network.parameters() if weight.ndim > 1][-1:]
    by_subject: dict[tuple[str, ...], list[str]] = {}
    for name, length in lengths.items():
        words = words_in(name)
        if name.startswith(_TRAINERS) or not _STATISTICS.intersection(words):
            continue
        if _OF_TARGETS.intersection(words):
            yield name
        elif length in (1, *outputs) and not _OF_TRAINING.intersection(words):
            subject = tuple(word for word in words if word not in _STATISTICS)
            by_subject.setdefault(subject, []).append(name)
    for names in by_subject.values():
        used = {word for name in names for word in words_in(name)}
        if used & _CENTRES and used & _SPREADS:
            yield from names


def _container(key: str, checkpoint: Checkpoint) -> str:
    """Name the file's top-level dict that holds `key`. It is "" for the file itself."""
    top = key.partition(".")[0]
    return top if top in checkpoint.nested_under else ""
