"""Which end of an array has its channels, where no file says so."""

from gradsight.models.errors import ModelError


def channel_axis(shape: tuple[int, ...], channels: int, axes: int, advice: str) -> int:
    """Find the one end of `shape` that has the channels, beside two or three spatial `axes`.

    `advice` says how to save an array whose two ends both fit.
    """
    sides, noun = ("H, W", "bands") if axes == 2 else ("D, H, W", "channel(s)")
    if len(shape) != axes + 1 or channels not in (shape[0], shape[-1]):
        raise ModelError(
            f"The array's shape is {shape}, and the model takes {channels} {noun}. Give it as "
            f"({channels}, {sides}) or ({sides}, {channels})."
        )
    if shape[0] == shape[-1] > 1:
        raise ModelError(
            f"An array of shape {shape} may have its {channels} {noun} first or last. {advice}"
        )
    return 0 if shape[0] == channels else axes
