"""Drawing both models' maps on the photos that a report shows."""

from collections.abc import Collection

from PIL import Image

from gradsight.app.analyses.compare.disagreement import SmallMap
from gradsight.app.analyses.compare.measured import MapPair
from gradsight.app.analyses.compare.sides import Sides
from gradsight.app.analyses.drawing import fitted
from gradsight.app.errors import UserError
from gradsight.app.imaging.draw import Canvas
from gradsight.app.runs.analysis import StageInput

_SIDE = 256


def map_pairs(sides: Sides, run: StageInput, positions: Collection[int]) -> dict[int, MapPair]:
    """Draw the maps that were compared. An image that has none, or has gone, is left out."""
    pairs = {}
    for position, attached in enumerate(run.attachments()):
        if position not in positions or not attached:
            continue
        try:
            photo, size, _ = sides.new.served.reader.preview(run.items[position].source)
        except UserError:
            continue
        photo = photo.resize(fitted(size, _SIDE), Image.Resampling.LANCZOS)
        old, new = (_overlay(photo, size, attached[side]) for side in ("old", "new"))
        pairs[position] = MapPair(photo, old, new)
    return pairs


def _overlay(photo: Image.Image, size: tuple[int, int], stored: bytes) -> Image.Image:
    saliency = SmallMap.from_bytes(stored)
    canvas = Canvas.of_shrunk(photo.convert("L"), size, saliency.region)
    return canvas.overlay(saliency.values, signed=saliency.signed)
