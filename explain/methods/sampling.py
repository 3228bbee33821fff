"""Methods that run many altered copies of an image do so a batch at a time, keeping only sums."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gradsight.explain.backend.batch import Batch


def sum_over_samples(
    batch: Batch, samples: int, total: Callable[[int, range], Tensor], most: int | None = None
) -> Tensor:
    """For each image, the sum of `total(row, some_samples)` over all the samples; stacked."""
    batch.release()
    sums = []
    for row in range(len(batch)):
        parts = batch.runner.in_chunks(samples, batch.inputs, partial(total, row), most)
        sums.append(sum(parts, start=next(parts)))
    return torch.stack(sums)


def gradients_at(points: Tensor, batch: Batch, weights: Tensor) -> Tensor:
    """The input gradient of one image's score, at each of `points`."""
    return Batch(batch.runner, points).gradient(weights.expand(len(points), -1))
