"""Finding the mean, the std, the order of the channels and the padding that a transform uses."""

from dataclasses import replace

import numpy as np
from PIL import Image

from gradsight.explain.geometry import Frame, Region
from gradsight.models.inputs.layout import Size
from gradsight.models.inputs.normalisation import as_seen
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.transforms.calling import Planes, TransformCall, TransformTrial
from gradsight.models.inputs.transforms.comparing import CommonPart, Floats
from gradsight.models.inputs.transforms.pictures import stripes

_MOST_ERROR = 4 / 255


def with_colours(
    spec: InputSpec, call: TransformCall, textured: TransformTrial, region: Region
) -> tuple[InputSpec, bool]:
    """Give `spec` with the transform's colours, and whether those undo all that it does to them.

    Plain pictures give exact figures. If a gray ramp does not bear those out, as after CLAHE, the
    figures are those that give the `textured` picture its own mean and contrast back.
    """
    size = textured.picture.size
    with np.errstate(all="ignore"):  # Standardising a plain picture divides by zero.
        black, white, red = (
            _value_of(call, size, colour, region) for colour in ("black", "white", "red")
        )
    if np.isfinite([black, white, red]).all() and (white > black).all():
        redness = (red - black) / (white - black)
        is_gray = spec.channels > 1 and np.ptp(redness) < 0.01
        exact = replace(
            _scaled(spec, -black / (white - black), 1 / (white - black)),
            channel_order="bgr" if redness[-1] > redness[0] + 0.5 else "rgb",
            grayscale="first" if is_gray else None,
        )
        if _undoes_tones(exact, call, size, region):
            return exact, True
    part = CommonPart.of(*textured, region)
    std = part.picture.std() / np.maximum(part.values.std((0, 1)), 1e-6)
    return _scaled(spec, part.picture.mean() - std * part.values.mean((0, 1)), std), False


def pad_colors(spec: InputSpec, planes: Planes) -> list[tuple[float, ...]]:
    """Give the colours of an input's first and last pixel, either of which may be padding."""
    corners = planes[:, [0, -1], [0, -1]].T.astype(np.float64)
    levels = 255 * (corners * spec.std + spec.mean)
    levels = levels[:, ::-1] if spec.channel_order == "bgr" else levels
    return [tuple(round(level, 3) + 0.0 for level in corner) for corner in levels.tolist()]


def _undoes_tones(spec: InputSpec, call: TransformCall, size: Size, region: Region) -> bool:
    """Try a ramp so gentle that no resizer or blur changes it."""
    ramp = stripes(size, 0, np.pi / 2 / size[0], np.pi / 4)
    part = CommonPart.of(ramp, call(ramp), region)
    seen = as_seen(np.moveaxis(part.values, -1, 0).astype(np.float32), spec)
    return bool(np.abs(seen - part.picture).mean() < _MOST_ERROR)


def _value_of(call: TransformCall, size: Size, colour: str, region: Region) -> Floats:
    """Give each channel's value for a plain picture, away from any padding."""
    planes = call(Image.new("RGB", size, colour))
    frame = Frame(region, size, (planes.shape[1], planes.shape[2]))
    rows, columns = frame.cells(frame.seen)
    return np.asarray(np.median(planes[:, rows, columns], (1, 2)), np.float64)


def _scaled(spec: InputSpec, mean: Floats, std: Floats) -> InputSpec:
    """Round away float32's errors, so that 0.485 is found as 0.485."""
    return replace(
        spec,
        mean=tuple(round(value, 6) + 0.0 for value in mean.tolist()),
        std=tuple(float(f"{value:.6g}") for value in std.tolist()),
    )
