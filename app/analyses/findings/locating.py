"""Finding the place in a picture that looks most like a cue's crop, with no model."""

import numpy as np
import torch
from PIL import Image

from gradsight.explain.cues.properties import Pixels
from gradsight.explain.cues.stamps import Edges, Stamp
from gradsight.explain.cues.swapping import resampled

_SEARCH_SIDE = 128  # The picture's shorter side is brought down to this many pixels.
_LONGEST_SIDE = 512


def likeliest_centre(
    picture: Image.Image | Pixels, crop: Image.Image | Pixels
) -> tuple[float, float]:
    """Match a crop's edges against a picture's of the same scale. Gives (x, y) in its pixels."""
    width, height = size = _size(picture)
    scale = min(1, _SEARCH_SIDE / min(size), _LONGEST_SIDE / max(size))
    (match,) = Stamp(_edges(crop, scale).steps[0]).matches(_edges(picture, scale))
    return match.peak[0] * width, match.peak[1] * height


def _size(image: Image.Image | Pixels) -> tuple[int, int]:
    return image.size if isinstance(image, Image.Image) else (image.shape[1], image.shape[0])


def _edges(image: Image.Image | Pixels, scale: float) -> Edges:
    width, height = (max(1, round(scale * side)) for side in _size(image))
    if isinstance(image, Image.Image):
        small = torch.from_numpy(np.array(image.convert("RGB").resize((width, height)))) / 255
    else:
        small = torch.from_numpy(resampled(image, (width, height), Image.Resampling.BICUBIC))
    return Edges.of(small.permute(2, 0, 1)[None])
