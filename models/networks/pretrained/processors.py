"""Express a transformers image processor as an `InputSpec`, by trying it on test pictures.

Its settings alone do not say what it does. ConvNeXt's crops below 384 pixels and squashes above,
EfficientNet's normalises twice, and MobileViT's swaps the channels.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from gradsight.models.inputs.preprocessing import preprocess
from gradsight.models.inputs.spec import InputSpec, crop_fraction

# The largest mean difference from the processor's output, in 8-bit levels. Rounding in the resize
# causes about 0.1, and a shift by one pixel about 5.
_TOLERANCE = 1.0


def measured_input(processor: Any, fallback: InputSpec, *, may_vary: bool = False) -> InputSpec:
    """The spec that comes closest to `processor`; `guessed` unless it agrees.

    With `may_vary`, it can be one whose size follows the picture's.
    """

    def run(image: Image.Image) -> Tensor:
        mode = "L" if fallback.channels == 1 else "RGB"
        values: Tensor = processor(image.convert(mode), return_tensors="pt")["pixel_values"][0]
        return values

    probes = [_texture(width, height) for width, height in ((431, 307), (290, 401))]
    wanted = [run(probe) for probe in probes]
    black, white, red = (
        run(Image.new("RGB", (64, 64), colour)).flatten(1).median(1).values.double()
        for colour in ("black", "white", "red")
    )
    std = 1 / (white - black)
    base = replace(
        fallback,
        mean=tuple(round(value, 6) for value in (-black * std).tolist()),
        std=tuple(round(value, 6) for value in std.tolist()),
        channel_order="bgr" if ((red - black) * std).argmax() == 2 else "rgb",
        crop_rounding="down",
    )
    varies = wanted[0].shape != wanted[1].shape
    if varies and not may_vary:
        return base
    resample = getattr(processor, "resample", None)
    if isinstance(resample, int):
        base = replace(base, interpolation=Image.Resampling(resample).name.lower())  # type: ignore[arg-type]

    def error(spec: InputSpec) -> float:
        pairs = [(preprocess(p, spec)[0], values) for p, values in zip(probes, wanted, strict=True)]
        if any(own.shape != values.shape for own, values in pairs):
            return math.inf
        differences = ((own - values).abs() for own, values in pairs)
        return max(float((each.mean((1, 2)) * std.abs()).mean()) for each in differences) * 255

    if varies:
        best = _fitting(processor, base, wanted[0])
    else:
        base = replace(base, size=(wanted[0].shape[1], wanted[0].shape[2]))
        best = min(_candidates(processor, base), key=error)
    return replace(best, guessed=error(best) > _TOLERANCE)


def _fitting(processor: Any, base: InputSpec, example: Tensor) -> InputSpec:
    """Where the processor sets no limit to the longer side, it is four times the shorter."""
    stated = dict(getattr(processor, "size", None) or {})
    shorter = stated.get("shortest_edge") or min(example.shape[1:])
    return replace(base, resize="fit", size=(shorter, stated.get("longest_edge") or 4 * shorter))


def _candidates(processor: Any, base: InputSpec) -> Iterator[InputSpec]:
    side = base.size[0]
    stated = [n for n in dict(getattr(processor, "size", None) or {}).values() if n]
    fractions = (1, 0.875, getattr(processor, "crop_pct", None) or 1)
    sides = {int(n / fraction) for n in (side, *stated) for fraction in fractions}
    for resize, resized in product(("crop", "squash"), sorted(sides)):
        if side / 2 <= resized <= side * 10:
            yield replace(base, resize=resize, crop_fraction=crop_fraction(side, resized))  # type: ignore[arg-type]


def _texture(width: int, height: int) -> Image.Image:
    """A test picture smooth enough that resizers agree on it, and busy enough to show any shift."""
    noise = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR)
