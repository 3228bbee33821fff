"""RISE: randomised input sampling."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from gradsight.explain.axes import at_size, spatial_axes
from gradsight.explain.backend import rounding
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.devices import precise
from gradsight.explain.backend.runner import Runner
from gradsight.explain.methods.base import METHODS, Sign
from gradsight.explain.methods.fill import ABOUT_FILL, Fill, filled_copies
from gradsight.explain.methods.sampling import BlackBox, each_sample, sum_over_samples
from gradsight.explain.settings import setting

_MASKS_FOR_EACH_EXACT_ONE = 40


@METHODS.register("rise")
@dataclass(eq=False)
class RISE(BlackBox):
    """The regions that keep the probability up when the rest is masked at random.

    `E[p(mask · x) · mask]`, estimated as `Cov(p, mask) + E[p] · keep`. The plain mean of the
    products has the same expectation, but where p barely moves it mostly shows which pixels the
    masks happened to cover. The signed map is the difference from the image's mean. So is every map
    of another number than a class's probability, since its zero may lie anywhere.

    >>> maps = RISE(network, nn.Softmax(-1), masks=500)(images)
    """

    _: KW_ONLY
    masks: int = setting(6000, "Random masks. Fewer give a noisier map.", low=1, high=100_000)
    cells: int = setting(10, "Cells along each side of a mask.", low=2, high=128)
    keep: float = setting(0.5, "The chance that a cell is visible.", above=0, high=1)
    fill: Fill = setting("zero", ABOUT_FILL)
    seed: int = 0

    paper = "Petsiuk et al. 2018, arXiv:1806.07421"
    default_sign = "positive"

    def attribute(self, batch: Batch, weights: Tensor) -> Tensor:
        cells = self.cells ** len(spatial_axes(batch.inputs))
        runner = rounding.for_random_masks(batch, self.activation_fn, draws=self.masks, parts=cells)

        def total(row: int, numbers: range) -> Tensor:
            masks = self.draw_masks(batch, row, numbers)
            copies = filled_copies(batch, row, masks[:, 0], self.fill, self.seed)
            scores = precise(self.scores(runner.logits(copies), weights[row]))
            pixels = precise(masks.flatten(1))
            return torch.stack([scores @ pixels, pixels.sum(0), scores.sum().expand_as(pixels[0])])

        sums = sum_over_samples(batch, self.masks, total, self.perturbation_per_eval)
        product, coverage, score = (sums / self.masks).unbind(1)
        values = product - score * (coverage - self.keep)
        if runner is not batch.runner:
            shifts = [self._mean_rounding(batch, runner, row, weights) for row in range(len(batch))]
            values -= self.keep * torch.stack(shifts)[:, None]
        return values.reshape(len(batch), 1, *batch.inputs.shape[2:]).to(batch.inputs)

    def draw_masks(self, batch: Batch, row: int, numbers: range) -> Tensor:
        """The (len(numbers), 1, H, W) masks with these numbers, for one image.

        Each is made a cell larger than the image and cropped at random, which hides its grid.
        """
        size = batch.inputs.shape[2:]
        cell = [math.ceil(side / self.cells) for side in size]
        grids, crops = [], []
        for number in numbers:
            generator = batch.generator(row, self.seed, "rise", number)
            grids.append(torch.rand(1, *[self.cells] * len(size), generator=generator) < self.keep)
            shifts = [int(torch.randint(side, (), generator=generator)) for side in cell]
            crops.append([slice(at, at + side) for at, side in zip(shifts, size, strict=True)])
        enlarged = [(self.cells + 1) * side for side in cell]
        large = at_size(torch.stack(grids).to(batch.inputs), enlarged)
        return torch.stack([mask[:, *crop] for mask, crop in zip(large, crops, strict=True)])

    def to_maps(self, values: Tensor, sign: Sign, batch: Batch) -> Tensor:
        if sign == "signed" or batch.runner.quantity:
            values = values - values.mean(spatial_axes(values), keepdim=True)
        return super().to_maps(values, sign, batch)

    def _mean_rounding(self, batch: Batch, rounded: Runner, row: int, weights: Tensor) -> Tensor:
        """Estimate how far rounding moves E[p], from a few masks that also run in float32."""

        def errors(part: slice) -> Tensor:
            masks = self.draw_masks(batch, row, range(part.start, part.stop))
            copies = filled_copies(batch, row, masks[:, 0], self.fill, self.seed)
            exact = self.scores(batch.runner.logits(copies), weights[row])
            return self.scores(rounded.logits(copies), weights[row]) - exact

        count = math.ceil(self.masks / _MASKS_FOR_EACH_EXACT_ONE)
        return each_sample(batch, count, errors, self.perturbation_per_eval).mean()

    def passes(self, size: Sequence[int]) -> int:
        return self.masks + 1
