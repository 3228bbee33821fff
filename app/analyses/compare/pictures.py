"""Drawing both models' maps on the photos that a report shows."""

from collections.abc import Collection
from dataclasses import replace

from PIL import Image

from gradsight.app.analyses.compare.disagreement import SmallMap
from gradsight.app.analyses.compare.measured import MapPair
from gradsight.app.analyses.compare.sides import Sides
from gradsight.app.analyses.drawing import fitted
from gradsight.app.errors import UserError
from gradsight.app.imaging.budget import decoding
from gradsight.app.imaging.draw import Canvas
from gradsight.app.runs.analysis import StageInput

_SIDE = 256


def map_pairs(sides: Sides, run: StageInput, positions: Collection[int]) -> dict[int, MapPair]:
    """Draw the maps that were compared. An image that has none, or has gone, is left out."""
    reader, pairs = replace(sides.new.served.reader, draft=_SIDE), {}
    for position, attached in enumerate(run.attachments()):
        if position not in positions or not attached:
            continue
        try:
            with decoding(reader.max_decoding_bytes):
                photo = reader.picture(run.items[position].source).image
                photo = photo.resize(fitted(photo.size, _SIDE), Image.Resampling.BICUBIC)
        except UserError:
            continue
        old, new = (_overlay(photo, attached[side]) for side in ("old", "new"))
        pairs[position] = MapPair(photo, old, new)
    return pairs


def _overlay(photo: Image.Image, stored: bytes) -> Image.Image:
    saliency = SmallMap.from_bytes(stored)
    width, height = saliency.photo
    canvas = Canvas.of_shrunk(photo.convert("L"), (width, height), saliency.region)
    return canvas.overlay(saliency.values, signed=saliency.signed)
