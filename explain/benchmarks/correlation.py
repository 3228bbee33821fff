"""Correlations between two tensors of one size. Each is 0 if either tensor is constant."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradsight.explain.backend.devices import precise


def pearson(a: Tensor, b: Tensor) -> float:
    a, b = precise(a.flatten()), precise(b.flatten())
    if a.min() == a.max() or b.min() == b.max():
        return 0.0
    a, b = a - a.mean(), b - b.mean()
    return float((a / a.norm() @ (b / b.norm())).clamp(-1, 1))


def spearman(a: Tensor, b: Tensor) -> float:
    return pearson(_ranks(a), _ranks(b))


def rings_around(pixels: Tensor) -> list[Tensor]:
    """Group a grid's flat indices by their distance from `pixels`, which are the first group."""
    from scipy.ndimage import distance_transform_edt

    distances = torch.from_numpy(distance_transform_edt(~pixels.cpu().numpy())).round().flatten()
    ordered, indices = distances.sort(stable=True)
    return list(indices.split(ordered.unique_consecutive(return_counts=True)[1].tolist()))


def spearman_within(a: Tensor, b: Tensor, groups: Sequence[Tensor]) -> float:
    """Average the rank correlations within groups of flat indices, by their shares of `|a|`.

    Where `a` is constant it has no ranks of its own, so such a group counts as the wholes do.
    """
    a, b = precise(a.flatten().cpu()), b.flatten().cpu()
    total, constant_share, found = float(a.abs().sum()), 1.0, 0.0
    for group in groups:
        if (part := a[group]).min() < part.max():
            share = float(part.abs().sum()) / total
            found += share * spearman(part, b[group])
            constant_share -= share
    return found + constant_share * spearman(a, b)


def _ranks(values: Tensor) -> Tensor:
    """Equal values share their mean rank."""
    flat = precise(values.detach().flatten()).cpu().numpy()
    # NumPy sorts several times as fast as torch does on a CPU.
    _, groups, counts = np.unique(flat, return_inverse=True, return_counts=True)
    return torch.from_numpy((counts.cumsum() - (counts - 1) / 2)[groups])
