"""Operations on the spatial axes of (N, C, H, W) images and of (N, C, D, H, W) volumes alike."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.errors import NotApplicableError


def is_volume(batch: Tensor) -> bool:
    """Whether a batch holds volumes or clips, and not images."""
    return batch.ndim == 5


def spatial_axes(batch: Tensor) -> tuple[int, ...]:
    """List the axes of a batch that follow its channels."""
    return tuple(range(2, batch.ndim))


def with_axes_of(values: Tensor, like: Tensor) -> Tensor:
    """Append axes of length 1, so that `values` broadcast along the leading axes of `like`."""
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def cell_at(batch: Tensor, place: Sequence[int]) -> Tensor:
    """Give the (N, C) values at one place of the grid."""
    for position in place:
        batch = batch.select(2, position)
    return batch


def at_size(batch: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a batch bilinearly, or trilinearly if it holds volumes."""
    if batch.shape[2:] == tuple(size):
        return batch
    return F.interpolate(batch, tuple(size), mode="trilinear" if is_volume(batch) else "bilinear")


def average_pool(batch: Tensor, kernel: int | list[int], **options: Any) -> Tensor:
    """Average over windows, with the options of `avg_pool2d`."""
    pool = F.avg_pool3d if is_volume(batch) else F.avg_pool2d
    return pool(batch, kernel, **options)


def pooled_to(batch: Tensor, size: Sequence[int]) -> Tensor:
    """Average a batch over the cells of a grid of this size."""
    pool: Any = F.adaptive_avg_pool3d if is_volume(batch) else F.adaptive_avg_pool2d
    pooled: Tensor = pool(batch, tuple(size))
    return pooled


def outer(profiles: Sequence[Tensor]) -> Tensor:
    """Multiply one (..., side) profile for each axis into (..., H, W) or (..., D, H, W) values."""
    product, *others = profiles
    for axes, profile in enumerate(others, 1):
        product = product[..., None] * profile.unflatten(-1, (*[1] * axes, -1))
    return product


def refuse_volumes(size: Sequence[int], reason: str) -> None:
    """Raise if `size` is a (D, H, W). The reason says why the work needs a flat image."""
    if len(size) == 3:
        raise NotApplicableError(reason)
