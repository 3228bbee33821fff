"""Telling which weights in a checkpoint are the moving average, or that this is unclear."""

import re
from collections.abc import Mapping

from torch import Tensor

from gradsight.models.errors import ModelError
from gradsight.models.files.matching import Copy, is_average, is_optimizer_state
from gradsight.models.files.weights import WeightSelection

# The averages of MMEngine and Composer trade places with the raw weights when a file is saved.
_MAY_BE_SWAPPED = re.compile(r"ema_state_dict\.steps$|state\.algorithms\.EMA\.")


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
                f"saving, as MMEngine does. Choose in a manifest, with {lines}."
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
