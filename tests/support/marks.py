"""Crops of the sample photos, and a faint, thin mark to draw on them."""

import numpy as np
import torch
from PIL import Image, ImageDraw

from gradsight.app.samples import SAMPLES


def crops(count, size, draws):
    photos = [Image.open(file).convert("RGB") for file in SAMPLES.values()]
    found = []
    for photo in draws.choices(photos, k=count):
        width, height = (draws.uniform(0.3, 0.6) * side for side in photo.size)
        left, top = draws.uniform(0, photo.width - width), draws.uniform(0, photo.height - height)
        found.append(photo.resize(size, box=(left, top, left + width, top + height)))
    return found


def with_bracket(photo, draws, width):
    """Draw a half-transparent bracket anywhere on a copy of a photo. Gives the copy and its box."""
    left, top = draws.randint(3, photo.width - width - 3), draws.randint(3, photo.height - 11)
    right, bottom = left + width - 1, top + 7
    marked = photo.copy()
    corners = [(left, top), (left, bottom), (right, bottom), (right, top)]
    ImageDraw.Draw(marked, "RGBA").line(corners, (0, 255, 80, 128), 2)
    return marked, (left, top, right + 1, bottom + 1)


def as_tensor(photos):
    return torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 255
