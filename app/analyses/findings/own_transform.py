"""The change that a user's own function makes."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageMode
from pydantic import Field

from gradsight.app.analyses.findings.change import Arms, Change, Scene
from gradsight.app.analyses.findings.pictures import (
    pixels_of,
)
from gradsight.app.analyses.findings.wording import Wording
from gradsight.app.errors import UserError
from gradsight.app.imaging.bands import picture_of
from gradsight.app.imaging.decode import Picture
from gradsight.models.inputs.bands import BandStack, as_samples

_IN_USERS_CODE = threading.Lock()


class OwnTransform(Change):
    """Call the user's function on the picture. The control is the picture without it.

    For a model of bands, it maps an (H, W, C) array of float32, in the files' units, to another.
    Only its name is stored, so no file that is read later can bring code with it.
    """

    kind: Literal["function"] = "function"
    name: str
    function: Callable[[Any], object] | None = Field(default=None, exclude=True)

    @property
    def wording(self) -> Wording:
        name = "the transform" if self.name == "<lambda>" else self.name
        return Wording(f"what {name} changes", "with it applied", "without it")

    def arms(self, scene: Scene) -> Arms:
        if scene.spec.has_bands:
            return Arms(scene.picture, self._on_bands(scene))
        original = scene.picture.image
        result = self._called(original.copy(), scene.seed)
        # The function sees 8 bits, so the control of a deep picture has no more.
        deep = scene.picture.levels is not None or scene.picture.preprocessed is not None
        control = Picture(original) if deep else scene.picture
        return Arms(control, replace(control, image=self._as_rgb(result)))

    def _called(self, image: object, seed: int) -> object:
        assert self.function is not None
        try:
            with _seeded(seed):
                return self.function(image)
        except (Exception, SystemExit) as error:
            raise UserError(f"{self.name} raised {type(error).__name__}: {error}") from error

    def _on_bands(self, scene: Scene) -> Picture:
        spec = scene.spec
        result = self._called(as_samples(pixels_of(scene.picture, spec), spec), scene.seed)
        kind = type(result).__name__
        if isinstance(result, np.ndarray):
            kind = f"an array of {result.dtype} with the shape {result.shape}"
            if result.size and result.shape[2:] == (spec.channels,) and result.dtype.kind in "uif":
                return picture_of(BandStack.in_units(result, spec), spec)
        raise UserError(
            f"{self.name} returned {kind}; return an array of numbers with the shape "
            f"(H, W, {spec.channels}), as it is given."
        )

    def _as_rgb(self, result: object) -> Image.Image:
        """Refuse a result of over 8 bits, which does not say what value is white."""
        kind = type(result).__name__
        if isinstance(result, np.ndarray):
            kind = f"an array of {result.dtype} with the shape {result.shape}"
            is_photo = result.ndim >= 2 and result.shape[2:] in ((), (1,), (3,), (4,))
            if is_photo and result.size and result.dtype == np.uint8:
                result = Image.fromarray(result[..., 0] if result.shape[2:] == (1,) else result)
        if isinstance(result, Image.Image):
            kind = f"an image of {result.width} x {result.height} pixels in mode {result.mode}"
            if all(result.size) and np.dtype(ImageMode.getmode(result.mode).typestr).itemsize == 1:
                return result.convert("RGB")
        raise UserError(
            f"{self.name} returned {kind}; return a PIL image with pixels of 8 bits a channel, or "
            "an array of uint8 with the shape (H, W) or (H, W, C) and 1, 3 or 4 channels."
        )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators that a user's function may draw from, and then restore them."""
    with _IN_USERS_CODE, torch.random.fork_rng(devices=[]):
        python, numpy = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(random.getrandbits(32))
        torch.default_generator.manual_seed(random.getrandbits(63))
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
