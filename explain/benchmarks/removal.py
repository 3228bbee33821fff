"""Hiding parts of an image, and seeing what the network then says."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradsight.explain.axes import average_pool
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.runner import Runner
from gradsight.explain.methods.fill import Fill, filled_copies


def logits_without(
    batch: Batch,
    row: int,
    count: int,
    hidden: Callable[[Tensor], Tensor],
    fill: Fill,
    seed: int,
    runner: Runner | None = None,
) -> Tensor:
    """Logits of `count` copies of an image. `hidden(numbers)` gives their (n, H, W) gaps.

    They run on `runner` if one is given, and otherwise on the batch's own.
    """
    batch.release()
    logits = (runner or batch.runner).logits

    def run(copies: range) -> Tensor:
        numbers = torch.arange(copies.start, copies.stop, device=batch.inputs.device)
        return logits(filled_copies(batch, row, ~hidden(numbers), fill, seed))

    return torch.cat(list(batch.runner.in_chunks(count, batch.inputs, run)))


def blank_logits(batch: Batch, row: int, fill: Fill, seed: int) -> Tensor:
    """Logits of an image with every pixel hidden. Filled with zero, all images are the same."""

    def run() -> Tensor:
        nothing = torch.zeros_like(batch.inputs[:1, 0])
        return batch.runner.logits(filled_copies(batch, row, nothing, fill, seed))

    return batch.shared("blank" if fill == "zero" else ("blank", row, fill, seed), run)


def ranked(
    saliency: Tensor, patch: Sequence[int], generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The rank of each pixel's patch, 0 being the most salient, and the patches' values by rank.

    Ties are broken at random, because reading order would favour the top of every image.
    """
    cells = average_pool(saliency[None, None], list(patch), ceil_mode=True)[0, 0]
    shuffled = torch.randperm(cells.numel(), generator=generator).to(cells.device)
    values, order = cells.flatten()[shuffled].sort(descending=True, stable=True)
    ranks = shuffled[order].argsort().view_as(cells)
    for axis, side in enumerate(patch):
        ranks = ranks.repeat_interleave(side, axis).narrow(axis, 0, saliency.shape[axis])
    return ranks, values
