"""What takes the place of hidden pixels, for every method and benchmark that hides some."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.axes import at_size, is_volume, pooled_to
from gradsight.explain.backend.batch import Batch
from gradsight.explain.methods.imputation import imputed

Fill = Literal["zero", "blur", "road"]
ABOUT_FILL = (
    "What replaces hidden pixels: zero (the mean colour, once normalised), a blurred copy, or "
    "road, which interpolates from the visible pixels and adds faint noise."
)
ROAD_NOISE = 0.01  #: The noise's standard deviation, in units of the network's input.


def filled(image: Tensor, visible: Tensor, fill: Fill, generator: torch.Generator) -> Tensor:
    """(N, C, H, W) copies of a (C, H, W) image, of which only the `visible` (N, H, W) pixels stay.

    A mask between 0 and 1 blends the image with the fill, and `road` imputes where it is under a
    half. All copies get the same noise, which is drawn from `generator` on the CPU.
    """
    kept = visible[:, None].to(image)
    if fill == "zero":
        return image * kept
    ground = blurred(image) if fill == "blur" else _road(image, visible < 0.5, generator)
    return image * kept + ground * (1 - kept)


def filled_copies(batch: Batch, row: int, visible: Tensor, fill: Fill, seed: int) -> Tensor:
    """`filled` for one image of a batch, with noise that depends only on it and the seed."""
    return filled(batch.inputs[row], visible, fill, batch.generator(row, seed, "fill"))


def blurred(image: Tensor) -> Tensor:
    """The image with nothing left that is finer than an eighth of its side."""
    if is_volume(image[None]):  # torch has no antialiased or cubic resizing for volumes.
        coarse = pooled_to(image[None].float(), [min(8, side) for side in image.shape[1:]])
        return at_size(coarse, image.shape[1:])[0].to(image)
    # On a GPU, the filter for so large a reduction does not fit in a kernel's shared memory.
    coarse = F.interpolate(image[None].float().cpu(), (8, 8), mode="bilinear", antialias=True)
    return F.interpolate(coarse.to(image.device), image.shape[1:], mode="bicubic")[0].to(image)


def _road(image: Tensor, hidden: Tensor, generator: torch.Generator) -> Tensor:
    """Noisy linear imputation (Rong et al. 2022), which hides the mask's shape from the network."""
    planes = image.detach().float().cpu().contiguous().numpy()
    smooth = torch.from_numpy(np.stack([imputed(planes, each) for each in hidden.cpu().numpy()]))
    noise = ROAD_NOISE * torch.randn(image.shape, generator=generator)
    return (smooth + noise * hidden.cpu()[:, None]).to(image)
