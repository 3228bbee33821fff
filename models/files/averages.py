"""Telling which weights in a checkpoint are the moving average, or that this is unclear."""

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from gradsight.models.errors import ModelError
from gradsight.models.files.formats import Checkpoint
from gradsight.models.files.matching import Copy, is_average, is_optimizer_state
from gradsight.models.files.weights import WeightSelection
from gradsight.models.remarks import Remark

_MMENGINE_RAW = "ema_state_dict."
# The averages of MMEngine and Composer trade places with the raw weights when a file is saved.
_MAY_BE_SWAPPED = re.compile(r"ema_state_dict\.steps$|state\.algorithms\.EMA\.")


def without_swapped_weights(checkpoint: Checkpoint, selection: WeightSelection) -> Checkpoint:
    """Leave out the raw weights that MMEngine saves under the name of the average."""
    from_mmengine = "meta.mmengine_version" in checkpoint.strings
    has_average = f"{_MMENGINE_RAW}steps" in checkpoint.tensors
    if not (from_mmengine and has_average) or selection.weights is not None:
        return checkpoint
    kept = {k: value for k, value in checkpoint.tensors.items() if not k.startswith(_MMENGINE_RAW)}
    note = (
        "MMEngine keeps the moving average (EMA) under 'state_dict', and the raw weights, which "
        "were not used, under 'ema_state_dict'."
    )
    return replace(checkpoint, tensors=kept, notes=[*checkpoint.notes, Remark.note(note)])


def refuse_unclear(
    tensors: Mapping[str, Tensor], copies: list[Copy], chosen: Copy, selection: WeightSelection
) -> None:
    """Raise unless `chosen`, of the complete `copies`, is the file's average, or it has none."""
    if selection.weights is not None:
        return
    lines = " or ".join(f'weights = "{copy.place}"' for copy in copies)
    if chosen.averaged:
        if any(_MAY_BE_SWAPPED.match(key) for key in tensors):
            raise ModelError(
                "Its trainer may have swapped the moving average with the raw weights before "
                f"saving. Choose in a manifest, with {lines}."
            )
        updates = tensors.get(f"{chosen.prefix.removesuffix('module.')}n_averaged")
        if updates is not None and not updates.any():
            raise ModelError(
                f"Its moving average was never updated. Choose in a manifest, with {lines}."
            )
        return
    loaded = set(chosen.keys.values())
    unread = [
        key
        for key in tensors
        if is_average(key) and not is_optimizer_state(key) and key not in loaded
        if not selection.ignores(key, chosen.prefix)
    ]
    # An average leaves out buffers and frozen layers, so a single layer's weights are enough.
    shapes = {tensors[key].shape for key in loaded if tensors[key].ndim > 1}
    if found := next((key for key in unread if tensors[key].shape in shapes), None):
        raise ModelError(
            f"It also holds an average of the weights ({found} and more), which may be what was "
            f"evaluated. Choose among the whole sets in a manifest, with {lines}. If the average "
            "is not one of them, copy it into the network and save that network's state_dict()."
        )
