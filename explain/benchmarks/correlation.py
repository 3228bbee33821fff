"""Correlations between two tensors of one size. Each is 0 if either tensor is constant."""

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


def _ranks(values: Tensor) -> Tensor:
    """Equal values share their mean rank."""
    flat = precise(values.detach().flatten()).cpu().numpy()
    # NumPy sorts several times as fast as torch does on a CPU.
    _, groups, counts = np.unique(flat, return_inverse=True, return_counts=True)
    return torch.from_numpy((counts.cumsum() - (counts - 1) / 2)[groups])
