"""Cutting a cue from its images again, for a findings file that has its boxes but no crops."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gradsight.app.analyses.findings.changes import Paste, Patch
from gradsight.app.analyses.findings.pictures import edges_of
from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.imaging.budget import decoding
from gradsight.app.imaging.reader import ImageReader
from gradsight.explain.geometry import PixelBox, Region

_CROPS, _CROP_SIDE = 8, 128


class CropPlace(BaseModel):
    """Where a cue and its control lie in one image."""

    model_config = ConfigDict(allow_inf_nan=False)

    source: str = Field(description="The name that the image had.")
    box: PixelBox
    control: PixelBox
    sha256: str | None = None


class UncutCue(BaseModel, serialize_by_alias=True):
    id: str
    label: str = Field(alias="class")
    trials: list[CropPlace] = Field(min_length=1, max_length=200)

    def cut(self, items: Mapping[str | None, Item], reader: ImageReader) -> Paste | None:
        """Make its paste from those of its images that are among `items`, by their digests."""
        patches: list[Patch] = []
        for place in self.trials:
            if place.sha256 and place.sha256 in items and len(patches) < _CROPS:
                with suppress(UserError, OSError):
                    patches.append(_patch(place, items[place.sha256], reader))
        return Paste(patches=patches, favours=self.label) if patches else None


def uncut_cues(document: Mapping[str, Any] | bytes) -> dict[str, UncutCue]:
    """Read where each cue of a discovery lies, once in each image. A cue may have no trials."""
    found = json.loads(document) if isinstance(document, bytes) else document
    cues = {}
    with suppress(KeyError, TypeError):  # It is no whole discovery.
        digests = {image["name"]: image["sha256"] for image in found["images"]}
        for cue in found["cues"]:
            places = {t["source"]: t | {"sha256": digests[t["source"]]} for t in cue["trials"]}
            with suppress(ValidationError):
                cues[cue["id"]] = UncutCue.model_validate(cue | {"trials": [*places.values()]})
    return cues


def _patch(place: CropPlace, item: Item, reader: ImageReader) -> Patch:
    with decoding(reader.max_decoding_bytes, 0):
        picture = reader.picture(item.source)
        image = picture.image

        def crop(box: PixelBox) -> Image.Image:
            part = image.crop(edges_of(box, image.size))
            part.thumbnail((_CROP_SIDE, _CROP_SIDE))
            return part

        at = Region(0, 0, *image.size).to_unit(PixelBox(*edges_of(place.box, image.size)))
        patch = Patch.of(crop(place.box), at, crop(place.control))
        if reader.spec.has_bands:
            return patch.with_bands(picture, reader.spec, place.box, place.control)
        return patch
