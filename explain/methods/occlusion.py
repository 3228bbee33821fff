"""Occlusion."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from gradsight.explain.backend.batch import Batch
from gradsight.explain.errors import SettingError
from gradsight.explain.methods.base import METHODS, Remarks
from gradsight.explain.methods.fill import ABOUT_FILL, Fill, filled_copies
from gradsight.explain.methods.sampling import BlackBox, each_sample
from gradsight.explain.settings import setting


@METHODS.register("occlusion")
@dataclass(eq=False)
class Occlusion(BlackBox):
    """How far the probability falls when each patch is hidden.

    A pixel gets the mean drop over the windows that cover it, each replaced by the `fill`.
    Along a side of n pixels, window and stride default to `n // 32`, or 3 and 1 up to 32 pixels.
    A last default window ends at the edge, so that no pixel is left out.

    >>> maps = Occlusion(network, nn.Softmax(-1), window=8, stride=4)(images)
    """

    _: KW_ONLY
    window: int | None = setting(None, "The patch's side, in pixels.", low=1, high=4096)
    stride: int | None = setting(
        None, "Pixels between patches; the window's side.", low=1, high=4096
    )
    fill: Fill = setting("zero", ABOUT_FILL)
    seed: int = 0

    paper = "Zeiler and Fergus 2013, arXiv:1311.2901"
    default_sign = "signed"

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        rows, columns = (self._windows(side).double() for side in batch.inputs.shape[2:])
        drops = torch.stack([self._drops(batch, row, weights) for row in range(len(batch))])
        totals: Tensor = rows.T @ drops.unflatten(1, (len(rows), len(columns))) @ columns
        means = totals / torch.outer(rows.sum(0), columns.sum(0)).clamp(min=1)
        return means[:, None].to(batch.inputs)

    def remarks(self, batch: Batch, weights: Tensor, values: Tensor) -> list[Remarks]:
        rows, columns = (int((self._windows(n).sum(0) == 0).sum()) for n in values.shape[2:])
        warning = f"{rows} rows and {columns} columns lie under no whole window, and score 0"
        return [Remarks(warnings=[warning] if rows or columns else []) for _ in values]

    def passes(self, size: Sequence[int]) -> int:
        return len(self._windows(size[0])) * len(self._windows(size[1])) + 1

    def _drops(self, batch: Batch, row: int, weights: Tensor) -> Tensor:
        """Compute the fall of one image's score under each window, row by row."""
        rows, columns = (self._windows(side).to(batch.inputs) for side in batch.inputs.shape[2:])
        windows = torch.arange(len(rows) * len(columns), device=rows.device)
        down, across = windows // len(columns), windows % len(columns)
        clean = self.scores(batch.exact_logits(), weights)[row]
        logits = batch.runner.logits_near(batch.inputs[row])

        def drop(part: slice) -> Tensor:
            visible = 1 - rows[down[part], :, None] * columns[across[part], None, :]
            copies = filled_copies(batch, row, visible, self.fill, self.seed)
            return clean - self.scores(logits(copies), weights[row])

        return each_sample(batch, len(windows), drop, self.perturbation_per_eval)

    def _windows(self, side: int) -> Tensor:
        """Along one side, which pixels each window covers: (windows, side)."""
        window = self.window or (side // 32 if side > 32 else min(3, side))
        stride = self.stride or (window if self.window or side > 32 else 1)
        if window > side:
            raise SettingError(f"window is {window}, but the input's side is only {side} pixels")
        starts = list(range(0, side - window + 1, stride))
        if self.window is None and self.stride is None and starts[-1] + window < side:
            starts.append(side - window)
        offsets = torch.arange(side) - torch.tensor(starts)[:, None]
        return (offsets >= 0) & (offsets < window)
