"""Finding the place in a picture that looks most like a cue's crop, with no model."""

import numpy as np
import torch
from PIL import Image

from gradsight.explain.cues.stamps import Edges, Stamp

_SEARCH_SIDE = 128  # The picture's shorter side is brought down to this many pixels.
_LONGEST_SIDE = 512


def likeliest_centre(picture: Image.Image, crop: Image.Image) -> tuple[float, float]:
    """Match a crop's edges against a picture's of the same scale. Gives (x, y) in its pixels."""
    scale = min(1, _SEARCH_SIDE / min(picture.size), _LONGEST_SIDE / max(picture.size))
    (match,) = Stamp(_edges(crop, scale).steps[0]).matches(_edges(picture, scale))
    return match.peak[0] * picture.width, match.peak[1] * picture.height


def _edges(image: Image.Image, scale: float) -> Edges:
    small = image.convert("RGB").resize([max(1, round(scale * side)) for side in image.size])
    return Edges.of(torch.from_numpy(np.array(small)).permute(2, 0, 1)[None] / 255)
