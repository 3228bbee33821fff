"""A repair's changes as a transform, for people who train in a loop of their own."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image, ImageMode

from gradsight.app.analyses.findings.change import Change, Scene
from gradsight.app.analyses.findings.swap import Swap
from gradsight.app.analyses.repair.pairs import swaps_first
from gradsight.app.analyses.whatif.stored import FindingsFile
from gradsight.app.datasets import Item, list_folder
from gradsight.app.datasets.in_memory import spooled
from gradsight.app.errors import UserError
from gradsight.app.imaging.decode import Picture
from gradsight.app.imaging.reader import ImageReader
from gradsight.app.imaging.sources import FileSource
from gradsight.app.settings import read_settings
from gradsight.explain.geometry import Frame, Region
from gradsight.models import InputSpec

_BACKGROUNDS = 96
_NO_FILE = Item("image", FileSource(Path()))


class RandomChanges:
    """Makes the findings in `remove` say nothing about an image's class. It needs no label.

    It maps a PIL image to one of the same size, so put it first among your transforms. A cue is
    pasted on or covered over, with equal odds. A property is shifted either way, and the background
    is replaced by that of any image in `backgrounds`: a folder, a list or a `Dataset`. Each finding
    leaves an image alone with the probability `1 - p`.

    `findings` is a result of `discover` or `what_if`, its dict or its file. The draws come from
    torch's generator, so they follow `torch.manual_seed` and differ between a loader's workers.

    Example:
        changes = RandomChanges("discovery.json", ["c0-1", "background"], backgrounds="train")
        dataset = ImageFolder("train", Compose([changes, RandomResizedCrop(224), ToTensor()]))
        loader = DataLoader(dataset, 32, shuffle=True, num_workers=4)
    """

    def __init__(
        self,
        findings: Any,
        remove: str | Sequence[str],
        *,
        backgrounds: Any = None,
        p: float = 0.9,
    ) -> None:
        if not 0 <= p <= 1:
            raise UserError(f"p is {p}; give a probability from 0 to 1.")
        if not remove:
            raise UserError("remove is empty; give the id of at least one finding.")
        document = _document(findings)
        stored = FindingsFile.of(document)
        ids = dict.fromkeys([remove] if isinstance(remove, str) else remove)
        self.p, self._spec = p, _stated_input(document)
        if self._spec.has_bands:
            raise UserError(
                "The findings are of a model that takes bands, which the PIL images of "
                "RandomChanges cannot hold; use repair."
            )
        changes = sorted((stored.finding(name).restored() for name in ids), key=swaps_first)
        self._changes = [self._ready(change, backgrounds) for change in changes]

    def __call__(self, image: Image.Image) -> Image.Image:
        picture = _as_picture(image)
        draws = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        for change in self._changes:
            if draws.random() < self.p:
                scene = self._scene(picture, group=int(draws.integers(2)))
                picture = change.either_arm(replace(scene, draw=int(draws.integers(2**62))))
        result = picture.image.resize(image.size, Image.Resampling.BICUBIC)
        return result.convert("L") if image.mode == "L" else result

    def _scene(self, picture: Picture, group: int) -> Scene:
        """Take the model to see the whole picture, at the scale at which it was examined."""
        width, height = size = picture.image.size
        scale = 1 if self._spec.guessed else min(self._spec.size) / min(size)
        seen = max(1, round(scale * height)), max(1, round(scale * width))
        frame = Frame(Region(0, 0, width, height), size, seen)
        seed = xxhash.xxh3_64_intdigest(picture.image.tobytes())
        return Scene(_NO_FILE, picture, self._spec, frame, seed, group)

    def _ready(self, change: Change, backgrounds: Any) -> Change:
        if not isinstance(change, Swap):
            return change
        if backgrounds is None:
            raise UserError(
                "Removing the background takes others to put in its place; give backgrounds=, "
                "such as the training folder."
            )
        # The two groups are arbitrary, so neither arm of a swap depends on the image's class.
        pictures = enumerate(self._sample_of(backgrounds))
        scenes = [self._scene(picture, number % 2) for number, picture in pictures]
        if len(scenes) < 4:
            raise UserError(f"backgrounds has {len(scenes)} images; give at least 4.")
        return change.with_donors(scenes)

    def _sample_of(self, images: Any) -> Iterator[Picture]:
        """Read images from all over a folder or a sequence, and so from all of its classes."""
        limits = read_settings()
        reader = ImageReader(self._spec, limits.max_image_bytes, limits.max_image_pixels)
        with ExitStack() as files:
            if isinstance(images, str | os.PathLike):
                items = _spread(list_folder(Path(images)).images)
            else:
                items, _ = files.enter_context(
                    spooled(_spread(images), None, max_images=_BACKGROUNDS)
                )
            for item in items:
                image = reader.picture(item.source).image
                image.thumbnail((4 * max(self._spec.size),) * 2)
                yield Picture(image)


def _spread(values: Any) -> list[Any]:
    places = np.linspace(0, len(values) - 1, min(len(values), _BACKGROUNDS))
    return [values[round(place)] for place in places]


def _document(findings: Any) -> Any:
    if not isinstance(findings, str | os.PathLike):
        return findings.to_dict() if hasattr(findings, "to_dict") else findings
    try:
        return json.loads(Path(findings).read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the findings in {findings}: {error}.") from error


def _stated_input(document: Any) -> InputSpec:
    """Read the size and the mean colour of the model that the findings were made on."""
    stated = document.get("model", {}).get("preprocessing", {})
    spec = InputSpec(**{k: stated[k] for k in ("size", "channels", "mean", "std") if k in stated})
    has_range_a_band = np.ndim(stated.get("value_range")) > 1
    is_of_bands = has_range_a_band or stated.get("display") or stated.get("band_names")
    return replace(spec, display=(0,)) if is_of_bands else spec


def _as_picture(image: object) -> Picture:
    if not isinstance(image, Image.Image):
        raise TypeError(
            f"RandomChanges takes a PIL image, not a {type(image).__name__}; put it first among "
            "the transforms"
        )
    if np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1:
        raise UserError(f"The image has the mode {image.mode}; convert it to 8 bits a channel.")
    return Picture(image.convert("RGB"))
