"""The preprocessing that a user states: in a manifest's `[input]`, as `--input`, or in Python."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from gradsight.models.errors import ModelError, require_known, shorten
from gradsight.models.inputs.spec import (
    USUAL_RESIZE,
    InputSpec,
    TransformedInput,
    for_channels,
    states_a_scan,
)
from gradsight.models.remarks import Remark

StatedInput = InputSpec | Mapping[str, Any] | str

INPUT_KEYS = [each.name for each in fields(InputSpec) if each.name not in ("guessed", "transform")]
#: The preprocessing is no longer a guess once these are given.
ESSENTIAL_KEYS = ("size", "mean", "std", "resize")
_EXAMPLES = {"size": 224, "mean": 0.5, "std": 0.5, "resize": "squash"}


def input_keys(stated: StatedInput) -> dict[str, Any]:
    """Give the keys of `[input]` that are stated, with their values. A spec states every key."""
    if isinstance(stated, TransformedInput) and stated.unstated:
        raise ModelError("That input is another model's transform. Give the transform itself.")
    if isinstance(stated, InputSpec):
        return asdict(stated.plain())
    if not isinstance(stated, str | Mapping):
        raise ModelError(
            f"The input is a {type(stated).__name__}. Make it an InputSpec, or a dict of its keys."
        )
    keys = _parsed(stated) if isinstance(stated, str) else dict(stated)
    for key in keys:
        require_known(key, INPUT_KEYS)
    mean = keys.get("mean")
    means = mean if isinstance(mean, list | tuple) else [mean]
    is_large = any(isinstance(each, int | float) and each > 1 for each in means)
    if is_large and keys.get("intensity") != "stored":
        remedy = "Divide mean and std by 255"
        if "value_range" in keys or keys.get("channels", 3) not in (1, 3):
            remedy = "Take the value_range's low end off the mean, and divide both by its width"
        raise ModelError(f"The mean applies to values from 0 to 1. {remedy}.")
    return keys


def adjusted(base: InputSpec, keys: Mapping[str, Any]) -> InputSpec:
    """Lay the stated keys over `base`."""
    channels = InputSpec(channels=keys.get("channels", base.channels)).channels
    implied: dict[str, Any] = {
        "mean": for_channels(base.mean, channels),
        "std": for_channels(base.std, channels),
    }
    if states_a_scan({"size": base.size, **keys}) and not base.is_scan:
        # What suits photos says nothing of scans.
        implied |= {"mean": 0.0, "std": 1.0, "interpolation": "bilinear"}
        implied |= {"resize": USUAL_RESIZE, "crop_fraction": 1.0}
    # Whoever asks for "squash" means the whole picture, not the architecture's crop of it.
    if keys.get("resize", "crop") != "crop":
        implied["crop_fraction"] = 1.0
    # What a library's processor does in its own way gives way to the plainer keys.
    if keys.keys() & {"size", "resize", "crop_fraction"}:
        implied["resize_to"] = None
    if keys.get("resize", base.resize) != base.resize:
        implied["stride"] = 1
    if keys.get("interpolation", base.interpolation) != base.interpolation or "resizer" in keys:
        implied |= {"resizer": "pillow", "antialias": True, "resize_floats": False}
    return replace(base, **{**implied, **keys})


def unstated(
    keys: Mapping[str, Any], needed: Sequence[str] = ESSENTIAL_KEYS, size: Sequence[int] = ()
) -> list[str]:
    """List the needed keys that are missing. `size` is the model's own, if it has one."""
    optional = ("mean", "std", "resize") if states_a_scan({"size": size, **keys}) else ()
    return [key for key in needed if key not in keys and key not in optional]


def how_to_state(keys: Sequence[str]) -> str:
    """Spell out the flag, the manifest's lines and the keyword that state `keys`."""
    examples = {key: _EXAMPLES[key] for key in keys}
    flag = ",".join(f"{key}={value}" for key, value in examples.items())
    lines = ", ".join(f"{key} = {json.dumps(value)}" for key, value in examples.items())
    return (
        f"State the {', '.join(keys)} that it was trained with, in place of these examples: "
        f"--input {flag} as a flag, input = {{{lines}}} in a manifest, or "
        f"input={json.dumps(examples)} in Python."
    )


HOW_TO_STATE_VOLUMES = (
    "For clips, size is three numbers: frames, height and width. For scans, state the orientation "
    "and the intensity too, as in size=96,96,96,orientation=RAS,resize=squash,intensity=zscore."
)


class Guess(Remark):
    """The warning that says which part of the preprocessing is a guess, and how to state it."""


def guess_of(keys: Sequence[str]) -> Guess:
    return Guess.warning(
        f"The model's preprocessing is a guess; state its {', '.join(keys)} with --input, under "
        "[input] in a manifest, or as input= in Python."
    )


def _parsed(text: str) -> dict[str, Any]:
    """Read `size=224,320,mean=0.5,resize=squash`. A comma with no key after it continues a list."""
    keys: dict[str, Any] = {}
    for pair in re.split(r",(?=[^,]*=)", text):
        key, equals, values = (part.strip() for part in pair.partition("="))
        if not equals or key in keys:
            raise ModelError(
                f"Cannot read the input {shorten(text)!r}. Give each key once, as in "
                "size=224,320,mean=0.5,std=0.5,resize=squash, where the height comes first."
            )
        items = [_value(item.strip("[]() ")) for item in values.split(",")]
        keys[key] = items[0] if len(items) == 1 else items
    return keys


def _value(text: str) -> object:
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    try:
        return float(text)
    except ValueError:
        return {"true": True, "false": False}.get(text, text.strip("\"'"))
