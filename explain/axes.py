"""Operations on the spatial axes of (N, C, H, W) images and of (N, C, D, H, W) volumes alike."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def is_volume(batch: Tensor) -> bool:
    """Whether a batch holds volumes or clips, and not images."""
    return batch.ndim == 5


def spatial_axes(batch: Tensor) -> tuple[int, ...]:
    """List the axes of a batch that follow its channels."""
    return tuple(range(2, batch.ndim))


def with_axes_of(values: Tensor, like: Tensor) -> Tensor:
    """Append axes of length 1, so that `values` broadcast along the leading axes of `like`."""
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def at_size(batch: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a batch bilinearly, or trilinearly if it holds volumes."""
    if batch.shape[2:] == tuple(size):
        return batch
    return F.interpolate(batch, tuple(size), mode="trilinear" if is_volume(batch) else "bilinear")
