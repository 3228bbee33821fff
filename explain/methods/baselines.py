"""The "absent" image from which a path method starts."""

from typing import Literal

import torch
from torch import Tensor

from gradsight.explain.axes import with_axes_of
from gradsight.explain.backend.batch import Batch
from gradsight.explain.errors import SettingError
from gradsight.explain.methods.fill import blurred

Baseline = Literal["zero", "blur", "noise"] | float | list[float] | Tensor
ABOUT_BASELINE = (
    "The starting image: zero (the mean colour, once normalised), a blurred copy, Gaussian noise, "
    "or a constant in units of the network's input, one number or one a channel."
)


def baselines_for(baseline: Baseline, batch: Batch, seed: int) -> Tensor:
    """The (N, C, H, W) baselines of a batch's images."""
    if isinstance(baseline, Tensor) and baseline.ndim == batch.inputs.ndim and len(baseline) > 1:
        raise SettingError("baseline must be one image; GradientShap averages over several")
    return torch.stack([baseline_for(baseline, batch, row, seed) for row in range(len(batch))])


def baseline_for(baseline: Baseline, batch: Batch, row: int, seed: int, draw: int = 0) -> Tensor:
    """One (C, H, W) baseline. Noise, and the pick from a (B, C, H, W) tensor, vary with `draw`."""
    image = batch.inputs[row]
    if isinstance(baseline, str):
        if baseline == "noise":
            return batch.normal(row, seed, "baseline", draw)
        return blurred(image) if baseline == "blur" else torch.zeros_like(image)
    values = torch.as_tensor(baseline).detach()
    if values.ndim == batch.inputs.ndim:
        generator = batch.generator(row, seed, "baseline", draw)
        values = values[int(torch.randint(len(values), (), generator=generator))]
    by_channel = (len(image), *[1] * (image.ndim - 1))
    if values.shape not in ((), image.shape[:1], by_channel, image.shape):
        raise SettingError(
            f"baseline has shape {tuple(values.shape)}; give one number, one for each of the "
            f"{len(image)} channels, or an image of shape {tuple(image.shape)}"
        )
    return with_axes_of(values, image).to(image).expand_as(image)
