"""The preprocessing that earlier releases gave a model, where today's differs.

They resized a transformers processor's pictures with Pillow, in the nearest layout that they had,
and padded for no stride. This lies below `runs/upgrades` because a saved vector needs it too.
"""

from collections.abc import Mapping
from typing import Any

Keys = Mapping[str, Any]

_COLOUR_KEYS = ("channels", "channel_order", "color_management", "value_range")
_LAYOUT_KEYS = ("size", "resize", "crop_fraction", "interpolation")
_EARLIER_KEYS = {*_COLOUR_KEYS, *_LAYOUT_KEYS, "mean", "std", "crop_rounding", "guessed"}
_RESIZER_KEYS = {"resizer", "resize_floats"}


def earlier_inputs(today: Keys, arch: str | None) -> list[dict[str, Any]]:
    """List what an earlier release may have stored for a model with this input, to the letter."""
    kept = {key: value for key, value in today.items() if key in _EARLIER_KEYS}
    added = today.keys() - _EARLIER_KEYS - {"stride"}
    if not _has_processor(arch):
        return [] if added else [kept]
    if added - _RESIZER_KEYS:
        return []
    measured = kept | {
        "mean": [value or -0.0 for value in kept["mean"]],
        "std": [round(value, 6) for value in kept["std"]],
    }
    return [each | {"crop_rounding": n} for each in (kept, measured) for n in ("down", "nearest")]


def is_earlier_input(stored: Keys, today: Keys, arch: str | None) -> bool:
    """Tell whether `stored` is how an earlier release read the model whose input is `today`."""
    stored, today = ({k: v for k, v in each.items() if k != "guessed"} for each in (stored, today))
    if stored == today or stored.keys() - _EARLIER_KEYS:
        return False
    known = earlier_inputs(today, arch)
    if stored in known:
        return True
    # Where a processor's layout had no keys then, or no limit, only its colours can be compared.
    had_no_keys = not known or today["resize"] == "fit"
    return _has_processor(arch) and had_no_keys and _colours(stored) == _colours(today)


def _has_processor(arch: str | None) -> bool:
    return (arch or "").startswith("transformers:")


def _colours(keys: Keys) -> list[object]:
    numbers = [round(value, 6) for value in (*keys["mean"], *keys["std"])]
    return [*numbers, *map(keys.get, _COLOUR_KEYS)]
