"""How much each band of an image matters. It is measured on the network, and so needs no method."""

from itertools import chain

from torch import Tensor

from gradsight.explain.backend.runner import Runner


def band_drops(runner: Runner, image: Tensor, weights: Tensor) -> list[float]:
    """Give the fall of `(weights * logits).sum()` when each band of an image is zeroed in turn.

    The image is (C, H, W) and normalised, so zero is the band's mean. It takes C + 1 passes.
    """
    image = runner.place(image)

    def scores(bands: range) -> list[float]:
        copies = image.expand(len(bands), *image.shape).clone()
        for copy, band in zip(copies, bands, strict=True):
            copy[band] = 0
        return scored(copies)

    def scored(images: Tensor) -> list[float]:
        logits = runner.logits(images).cpu().double()
        # A class that takes no part may have a logit that is not finite.
        used = weights.cpu() != 0
        return (logits[:, used] @ weights.cpu().double()[used]).tolist()

    (whole,) = scored(image[None])  # A detector's question is settled by the first pass.
    without = chain.from_iterable(runner.in_chunks(len(image), image[None], scores))
    return [whole - score for score in without]
