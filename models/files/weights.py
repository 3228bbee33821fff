"""Load a checkpoint into a network whole, or not at all.

Both directions are checked. ResNet-18's names and shapes are all in a ResNet-34 checkpoint, so
only the tensors left over show that the architecture is the wrong one.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsight.models.errors import ModelError, NeedsCodeError, some
from gradsight.models.files import matching
from gradsight.models.files.matching import Copy, is_under
from gradsight.models.remarks import Remark

# Parts of a training run that take no part in a prediction.
_TRAINING_ONLY = re.compile(
    r"(^|[._])(aux\d*|auxlogits|criterion|loss(es)?|metrics?|acc(uracy)?|scaler|scheduler"
    r"|learning_rate|class_weights?|pos_weight)([._]|$)",
    re.IGNORECASE,
)
# Tensors that are computed and not learnt: Swin's window masks, and the counters that the thop
# profiler leaves on every layer.
DERIVED = (".attn_mask", "total_ops", "total_params")
_LAYER_WEIGHTS = (".weight", ".bias", ".gamma", ".beta")
# The names that PEFT, loralib, LyCORIS and their like give to weights that adapt a frozen network.
_ADAPTER = re.compile(
    r"(^|[._])(loras?|dora|adapters?|ia3|hada|lokr|b?oft|vera|ssf|prompts?)([._\d]|$)",
    re.IGNORECASE,
)
_ADVICE = "Name the architecture that was trained, or build it in a net.py"


@dataclass(frozen=True)
class WeightSelection:
    """A manifest's choice of weights: the prefix to load, and prefixes that may go unused."""

    weights: str | None = None
    ignore: tuple[str, ...] = ()

    def ignores(self, key: str, prefix: str = "") -> bool:
        """Whether `ignore` names `key`, in full or as it is called under `prefix`."""
        names = key, key.removeprefix(prefix)
        return any(is_under(name, ignored) for name in names for ignored in self.ignore)


def is_training_only(name: str) -> bool:
    is_state = matching.is_optimizer_state(name) or matching.is_average(name)
    return is_state or bool(_TRAINING_ONLY.search(name))


def is_adapter_weight(name: str) -> bool:
    return bool(_ADAPTER.search(name)) and not matching.is_optimizer_state(name)


def choose_copy(
    network: nn.Module, tensors: Mapping[str, Tensor], selection: WeightSelection
) -> Copy:
    """The most complete copy of the weights; among equals, the moving average, as timm prefers."""
    wanted = matching.network_tensors(network)
    copies = matching.find_copies(wanted, tensors)
    if selection.weights is not None and copies:
        places = some(repr(copy.place) for copy in matching.fullest(copies))
        copies = [copy for copy in copies if is_under(copy.prefix, selection.weights)]
        if not copies:
            raise ModelError(f"No weights are under {selection.weights!r}. Name one of {places}.")
    if not copies:
        return matching.exact_copy(wanted, ())
    fullest = matching.fullest(copies)
    prefer = max if selection.weights is None else min
    averaged = prefer(copy.averaged for copy in fullest)
    best = [copy for copy in fullest if copy.averaged == averaged]
    if best[0].missing:
        return max(best, key=lambda copy: copy.conventional)
    return matching.choose_among_equals(
        best, tensors, "Choose one with a manifest's `weights` key."
    )


def load_weights(
    network: nn.Module, tensors: Mapping[str, Tensor], selection: WeightSelection
) -> list[Remark]:
    """Fill every tensor of `network`, and return notes on what was chosen and left."""
    wanted = matching.network_tensors(network)
    copy = choose_copy(network, tensors, selection)
    others = [c for c in matching.find_copies(wanted, tensors) if not c.missing and c != copy]
    taken = {key for each in (copy, *others) for key in each.keys.values()}
    # A layer may be saved a second time beside its network, and then shares its memory.
    places = {_place(tensors[key]) for key in taken}
    unused = [
        key
        for key, value in tensors.items()
        if key not in taken and (key.startswith(copy.prefix) or _place(value) not in places)
    ]
    of_others = [c.prefix for c in others if not copy.prefix.startswith(c.prefix)]
    stray = [
        key
        for key in unused
        if _may_matter(key, tensors[key], network, copy.prefix)
        and not any(is_under(key, prefix) for prefix in of_others)
        and not selection.ignores(key, copy.prefix)
    ]
    _refuse_mismatch(copy, matching.mismatches(wanted, tensors, copy), stray)
    matching.assign(wanted, tensors, copy)
    return _notes(tensors, copy, others, unused)


def _place(value: Tensor) -> object:
    return (value.data_ptr(), value.shape) if value.layout == torch.strided else id(value)


def _may_matter(key: str, value: Tensor, network: nn.Module, prefix: str) -> bool:
    """Whether predictions may have depended on a tensor that the network has no place for."""
    under_prefix = key.startswith(prefix)
    name = matching.plain_name(_without_shared_levels(key, prefix))
    # Other integers are indices and counters, but a pruning mask may be of any type.
    if not (value.is_floating_point() or "mask" in name) or key.endswith(DERIVED):
        return False
    if under_prefix and name.split(".")[0] in dict(network.named_children()):
        # Older releases of a library saved buffers that the network now computes for itself.
        return name not in dict(network.named_buffers())
    if is_adapter_weight(name):
        return True
    if is_training_only(name):
        return False
    return key.endswith(_LAYER_WEIGHTS) or (under_prefix and value.numel() > 1)


def _without_shared_levels(key: str, prefix: str) -> str:
    """Remove the leading levels that `key` shares with `prefix`.

    Beside `ema.backbone.`, the key `ema.head.weight` becomes `head.weight`, and so is not dismissed
    as part of a moving average.
    """
    for level in prefix.split("."):
        if not key.startswith(f"{level}."):
            break
        key = key.removeprefix(f"{level}.")
    return key


def misfits(missing: list[str], misshaped: list[str], extra: list[str]) -> str:
    """Describe the tensors that do not fit a network. The text is empty if there are none."""
    groups = {"missing": missing, "mis-shaped": misshaped, "extra": extra}
    return "; ".join(f"{title}: {some(names, 4)}" for title, names in groups.items() if names)


def _refuse_mismatch(copy: Copy, mismatches: list[str], stray: list[str]) -> None:
    problems = misfits(copy.missing, mismatches, stray)
    if not problems:
        return
    if adapting := [key for key in stray if is_adapter_weight(key)]:
        raise ModelError(
            f"It has adapter weights that are not PEFT's LoRA, so they cannot be merged "
            f"({some(adapting, 2)}). Merge them where they were trained, or build the adapted "
            "network in a net.py."
        )
    if stray and copy.missing and not copy.substantial:
        raise NeedsCodeError(
            f"The weights have other names than the network's (the file has {some(stray, 2)}; "
            f"missing: {some(copy.missing, 2)}). {_ADVICE}."
        )
    advice = _ADVICE
    if mismatches:
        advice += "; if it had another image size, give that under [input] in a manifest"
    if not mismatches and not copy.missing:
        advice += "; if predictions do not use the extra ones, list them in a manifest's `ignore`"
    raise NeedsCodeError(f"The weights do not fit the network ({problems}). {advice}.")


def _notes(
    tensors: Mapping[str, Tensor], copy: Copy, others: list[Copy], unused: list[str]
) -> list[Remark]:
    notes = []
    if copy.prefix:
        kind = "moving average (EMA) of the weights" if copy.averaged else "weights"
        notes.append(f"Loaded the {kind} from under {copy.place!r}.")
    if others:
        prefixes = some(repr(other.place) for other in others)
        notes.append(f"The weights under {prefixes} were not used; `weights` can choose them.")
    dtypes = {tensors[key].dtype for key in copy.keys.values() if tensors[key].is_floating_point()}
    if cast := sorted(str(dtype).removeprefix("torch.") for dtype in dtypes - {torch.float32}):
        notes.append(f"Weights saved as {' and '.join(cast)} were converted to float32.")
    # Optimizers' and callbacks' tensors are left out of the note, so that it has room for others.
    left = [key for key in unused if not matching.is_optimizer_state(key)]
    if left := [key for key in left if not is_under(key, "callbacks")]:
        notes.append(f"Tensors that are not part of the network were left: {some(left, 3)}.")
    return [Remark.note(text) for text in notes]
