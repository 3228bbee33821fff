"""Occlusion."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from gradsight.explain.axes import outer
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.further import beside
from gradsight.explain.errors import SettingError
from gradsight.explain.methods.base import METHODS, Remarks
from gradsight.explain.methods.fill import ABOUT_FILL, Fill, filled_copies
from gradsight.explain.methods.further import InputAttribution, InputRunner, occluded
from gradsight.explain.methods.sampling import BlackBox, each_sample
from gradsight.explain.settings import setting


@METHODS.register("occlusion")
@dataclass(eq=False)
class Occlusion(BlackBox):
    """How far the probability falls when each patch is hidden.

    A pixel gets the mean drop over the windows that cover it, each replaced by the `fill`.
    Along a side of n pixels, window and stride default to `n // 32`, or 3 and 1 up to 32 pixels.
    A last default window ends at the edge, so that no pixel is left out.

    In a volume or a clip, both default to an eighth of each side, which makes at most 512 windows.
    Either may be a list with a number for each axis, as (H, W) or (D, H, W).

    >>> maps = Occlusion(network, nn.Softmax(-1), window=8, stride=4)(images)
    """

    _: KW_ONLY
    window: int | list[int] | None = setting(None, "The patch's side, in pixels.", low=1, high=4096)
    stride: int | list[int] | None = setting(
        None, "Pixels between patches; the window's side.", low=1, high=4096
    )
    fill: Fill = setting("zero", ABOUT_FILL)
    seed: int = 0

    paper = "Zeiler and Fergus 2013, arXiv:1311.2901"
    default_sign = "signed"

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        windows = [each.double() for each in self._windows(batch.inputs.shape[2:])]
        drops = torch.stack([self._drops(batch, row, weights) for row in range(len(batch))])
        totals: Tensor = drops.unflatten(1, [len(each) for each in windows])
        for each in windows:  # This turns the first axis of windows into a last axis of pixels.
            totals = totals.movedim(1, -1) @ each
        means = totals / outer([each.sum(0) for each in windows]).clamp(min=1)
        return means[:, None].to(batch.inputs)

    def attribute_inputs(self, batch: Batch, weights: Tensor) -> dict[str, InputAttribution]:
        """A second view gets the image's own windows, and any other input a number at a time."""
        further, found = batch.runner.further, dict[str, InputAttribution]()
        for name in (name for name in further if further[name].shape[1:] == batch.inputs.shape[1:]):
            views, maps = beside(further[name], batch.inputs), []
            for row, image in enumerate(batch.inputs):
                alone = Batch(InputRunner(batch.runner, image, name), views[row : row + 1])
                maps.append(self.attribute(alone, weights[row : row + 1]))
            found[name] = InputAttribution("occlusion", torch.cat(maps).expand_as(views))
        return found | occluded(batch, weights, further.keys() - found.keys(), self.activation_fn)

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        missed = [int((each.sum(0) == 0).sum()) for each in self._windows(values.shape[2:])]
        *slices, rows, columns = missed
        warning = f"{rows} rows and {columns} columns lie under no whole window, and score 0"
        if slices:
            warning = f"{slices[0]} slices, {warning}"
        return [Remarks(warnings=[warning] if any(missed) else []) for _ in values]

    def passes(self, size: Sequence[int]) -> int:
        return math.prod(map(len, self._windows(size))) + 1

    def _drops(self, batch: Batch, row: int, weights: Tensor) -> Tensor:
        """Compute the fall of one image's score under each window, row by row."""
        windows = [each.to(batch.inputs) for each in self._windows(batch.inputs.shape[2:])]
        numbers = [torch.arange(len(each), device=each.device) for each in windows]
        places = torch.cartesian_prod(*numbers)
        clean = self.scores(batch.exact_logits(), weights)[row]
        logits = batch.runner.logits_near(batch.inputs[row])

        def drop(part: slice) -> Tensor:
            hidden = outer([each[places[part, axis]] for axis, each in enumerate(windows)])
            copies = filled_copies(batch, row, 1 - hidden, self.fill, self.seed)
            return clean - self.scores(logits(copies), weights[row])

        return each_sample(batch, len(places), drop, self.perturbation_per_eval)

    def _windows(self, size: Sequence[int]) -> list[Tensor]:
        """Mark the pixels that each window covers along each axis, as (windows, side)."""
        sides = _for_each_axis("window", self.window, size)
        strides = _for_each_axis("stride", self.stride, size)
        return [_windows_along(*axis, len(size)) for axis in zip(size, sides, strides, strict=True)]


def _for_each_axis(
    name: str, given: int | list[int] | None, size: Sequence[int]
) -> Sequence[int | None]:
    if given is None or isinstance(given, int):
        return [given] * len(size)
    if len(given) != len(size):
        raise SettingError(
            f"{name} has {len(given)} numbers; give one, or one for each axis of {tuple(size)}"
        )
    return given


def _windows_along(side: int, window: int | None, stride: int | None, axes: int) -> Tensor:
    reaches_the_edge = window is None and stride is None
    if window is None and axes == 3:
        window = math.ceil(side / 8)
    elif window is None and side > 32:
        window = side // 32
    elif window is None:
        window, stride = min(3, side), stride or 1
    if window > side:
        advice = "; give a number for each axis, such as [4, 16, 16]" if axes == 3 else ""
        raise SettingError(
            f"window is {window}, but the input's side is only {side} pixels{advice}"
        )
    starts = list(range(0, side - window + 1, stride or window))
    if reaches_the_edge and starts[-1] + window < side:
        starts.append(side - window)
    offsets = torch.arange(side) - torch.tensor(starts)[:, None]
    return (offsets >= 0) & (offsets < window)
