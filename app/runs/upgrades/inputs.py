"""Going on with the preprocessing that a run or an audit of an earlier release had.

Those releases resized a transformers processor's pictures with Pillow, in the nearest layout that
they had, and padded for no stride.
"""

import copy
from collections.abc import Mapping
from typing import Any

from gradsight.app.service.served import ServedModel
from gradsight.models import InputSpec

Keys = Mapping[str, Any]

_COLOUR_KEYS = ("channels", "channel_order", "color_management", "value_range")
_LAYOUT_KEYS = ("size", "resize", "crop_fraction", "interpolation")
_EARLIER_KEYS = {*_COLOUR_KEYS, *_LAYOUT_KEYS, "mean", "std", "crop_rounding"}
_RESIZER_KEYS = {"resizer", "resize_floats"}


def with_earlier_input(served: ServedModel, stored: Keys | None) -> ServedModel:
    """Give the model with the `stored` input, if that is an earlier release's reading of it."""
    today = served.model.input.stored()
    if stored is None or not is_earlier_input(stored, today, served.model.arch):
        return served
    model = copy.copy(served.model)
    model.input = InputSpec(**stored)
    return ServedModel(model, served.settings, served.network, served.run)


def is_earlier_input(stored: Keys, today: Keys, arch: str | None) -> bool:
    """Tell whether `stored` is how an earlier release read the model whose input is `today`."""
    stored, today = _without(stored, "guessed"), _without(today, "guessed")
    if stored == today or stored.keys() - _EARLIER_KEYS:
        return False
    today = _without(today, "stride")
    if not (arch or "").startswith("transformers:"):
        return stored == today
    # Where a processor's layout had no keys then, or no limit, only its colours can be compared.
    had_no_keys = bool(today.keys() - _EARLIER_KEYS - _RESIZER_KEYS) or today["resize"] == "fit"
    same_layout = had_no_keys or all(stored[key] == today[key] for key in _LAYOUT_KEYS)
    return same_layout and _colours(stored) == _colours(today)


def _without(keys: Keys, name: str) -> Keys:
    return {key: value for key, value in keys.items() if key != name}


def _colours(keys: Keys) -> list[object]:
    numbers = [round(value, 6) for value in (*keys["mean"], *keys["std"])]
    return [*numbers, *map(keys.get, _COLOUR_KEYS)]
