"""Drawing both models' maps on the photos or slices that a report shows."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from gradsight.app.analyses.compare.disagreement import SmallMap
from gradsight.app.analyses.compare.measured import MapPair
from gradsight.app.analyses.compare.sides import Sides
from gradsight.app.analyses.drawing import fitted
from gradsight.app.errors import UserError
from gradsight.app.imaging.budget import decoding
from gradsight.app.imaging.draw import Canvas, levels
from gradsight.app.imaging.reader import ImageReader
from gradsight.app.imaging.sources import Source
from gradsight.app.imaging.volumes.canvas import VolumeCanvas
from gradsight.app.imaging.volumes.planes import Plane
from gradsight.app.runs.analysis import StageInput

_SIDE = 256


def map_pairs(sides: Sides, run: StageInput, positions: Collection[int]) -> dict[int, MapPair]:
    """Draw the maps that were compared. An image that has none, or has gone, is left out."""
    draw, pairs = _on_slice if sides.new.served.reader.spec.is_volume else _on_photo, {}
    for position, attached in enumerate(run.attachments()):
        if position in positions and attached:
            old, new = (SmallMap.from_bytes(attached[side]) for side in ("old", "new"))
            with suppress(UserError):
                pairs[position] = draw(sides, run.items[position].source, old, new)
    return pairs


def _on_photo(sides: Sides, source: Source, old: SmallMap, new: SmallMap) -> MapPair:
    reader = replace(sides.new.served.reader, draft=_SIDE)
    with decoding(reader.max_decoding_bytes):
        photo = reader.picture(source).image
        photo = photo.resize(fitted(photo.size, _SIDE), Image.Resampling.BICUBIC)
    return MapPair(photo, _overlay(photo, old), _overlay(photo, new))


def _on_slice(sides: Sides, source: Source, old: SmallMap, new: SmallMap) -> MapPair:
    """Draw the slice that holds most of the maps. Of a clip, each model has its nearest frame."""
    of_old = _plane(sides.old.served.reader, source, old)
    of_new = _plane(sides.new.served.reader, source, new)
    nearest = np.abs(np.subtract.outer(of_new.file_indices, of_old.file_indices)).argmin(1)
    strengths = of_old.strengths(old.values, signed=old.signed)[nearest]
    place = int((strengths + of_new.strengths(new.values, signed=new.signed)).argmax())
    return MapPair(
        of_new.image(place, _SIDE).convert("RGB"),
        _slice_overlay(of_old, nearest[place], old),
        _slice_overlay(of_new, place, new),
    )


def _plane(reader: ImageReader, source: Source, saliency: SmallMap) -> Plane:
    """Read a volume in its file's own axes, as the map has them, and give its usual plane."""
    if reader.spec.is_scan:
        reader = replace(reader, spec=replace(reader.spec, orientation="stored"))
    canvas = reader.prepare(source, to_draw=True).canvas
    assert isinstance(canvas, VolumeCanvas)
    return replace(canvas, region=saliency.region).planes()[0]


def _slice_overlay(plane: Plane, place: int, saliency: SmallMap) -> Image.Image:
    heat = levels(saliency.values, signed=saliency.signed)
    return plane.drawn(place, _SIDE, heat, signed=saliency.signed, bare=False)


def _overlay(photo: Image.Image, saliency: SmallMap) -> Image.Image:
    width, height = saliency.photo
    canvas = Canvas.of_shrunk(photo.convert("L"), (width, height), saliency.region)
    return canvas.overlay(saliency.values, signed=saliency.signed)
