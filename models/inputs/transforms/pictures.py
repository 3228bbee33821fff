"""The seeded pictures on which a transform is tried."""

import numpy as np
from PIL import Image

from gradsight.models.inputs.layout import Size

_CELLS = 14  # Along the shorter side, so that a small input still shows them.
_GRAIN = 24


def texture(size: Size) -> Image.Image:
    """Make blotches that show any shift, under a grain that tells resizers apart."""
    stream = np.random.RandomState(0)  # NumPy promises never to change this generator.
    across, down = (_CELLS * side // min(size) for side in size)
    cells = stream.randint(0, 256 - _GRAIN, (down, across, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(cells).resize(size, Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + stream.randint(0, _GRAIN + 1, smooth.shape, np.uint8))


def framed(size: Size, level: int) -> Image.Image:
    """Put a faint texture off the centre of a plain ground, which a transform might trim."""
    picture = Image.new("RGB", size, (level,) * 3)
    subject = texture((size[0] * 3 // 5, size[1] * 3 // 5)).point(lambda value: 64 + value // 2)
    picture.paste(subject, (size[0] // 10, size[1] * 3 // 10))
    return picture


def stripes(size: Size, axis: int, frequency: float, phase: float) -> Image.Image:
    """Make a gray cosine along `axis`, 0 being across. `frequency` is in radians a pixel."""
    wave = 128 + 100 * np.cos(frequency * (np.arange(size[axis]) + 0.5) + phase)
    line = np.expand_dims(wave.round().astype(np.uint8), axis)
    return Image.fromarray(line).resize(size, Image.Resampling.NEAREST)
