"""The changes that need no other image: a paste, a hidden region and a transform."""

import io
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal, Self

import numpy as np
from PIL import Image
from pydantic import AfterValidator, BaseModel, Field, model_validator

from gradsight.app.analyses.findings.band_crops import crop_of, levels_in, samples_in
from gradsight.app.analyses.findings.change import Arms, Change, Scene, UnsuitableImageError
from gradsight.app.analyses.findings.locating import likeliest_centre
from gradsight.app.analyses.findings.pictures import (
    Edges,
    edges_of,
    pixels_of,
    resized,
    with_pixels,
)
from gradsight.app.analyses.findings.properties import described, property_for
from gradsight.app.analyses.findings.wording import Wording
from gradsight.app.errors import UserError
from gradsight.app.imaging.decode import Picture
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.readers import OPENERS
from gradsight.app.service.erasing import moved_elsewhere
from gradsight.explain.cues.properties import BAND_PREFIX, PROPERTIES, Pixels
from gradsight.explain.geometry import PixelBox, UnitBox, overlap, scaled, spans
from gradsight.models import InputSpec

MOST_PATCHES = 1000
MOST_PATCH_PIXELS = 16_000_000  #: Of all of a paste's patches together.
_MOST_COVERED = 0.5  # Of what the model sees, by a patch that was given no place.
_CONTROL_DRAWS = 12
_MOST_SCALING = 1.25  # Of a patch, or of a transform's amount, in `varied_arms`.


def checked_box(edges: Sequence[float]) -> UnitBox:
    if len(edges) != 4 or not all(0 <= low < high <= 1 for low, high in spans(edges)):
        raise ValueError(
            f"{_written(edges[:8])} is no box; give left,top,right,bottom in shares of the image's "
            "sides, from 0 to 1, such as 0,0.8,0.3,1"
        )
    return UnitBox(*edges)


Place = Annotated[UnitBox, AfterValidator(checked_box)]


class Patch(BaseModel):
    """Something to paste. The pictures are PNG files."""

    model_config = Change.model_config

    picture: bytes
    at: Place | None = Field(
        default=None, description="On the upright image. By default, anywhere."
    )
    control: bytes | None = Field(
        default=None, description="By default, another part of the image."
    )
    bands: bytes | None = Field(
        default=None,
        description="For a model of bands: their (H, W, C) samples as a .npy file. The picture "
        "then only shows them, and gives their opacity.",
        exclude_if=lambda bands: bands is None,
    )
    control_bands: bytes | None = Field(default=None, exclude_if=lambda bands: bands is None)

    @classmethod
    def of(
        cls, picture: Image.Image, at: UnitBox | None = None, control: Image.Image | None = None
    ) -> Self:
        return cls(picture=_png(picture), at=at, control=_png(control) if control else None)

    @cached_property
    def image(self) -> Image.Image:
        return _opened(self.picture).convert("RGBA")

    @cached_property
    def control_image(self) -> Image.Image | None:
        return _opened(self.control).convert("RGB") if self.control else None

    def with_bands(
        self, picture: Picture, spec: InputSpec, cue: PixelBox, control: PixelBox
    ) -> Self:
        """Add the bands of the picture from which it was cut at these boxes."""
        crops = (
            crop_of(picture, spec, edges_of(box, picture.image.size)) for box in (cue, control)
        )
        return self.model_copy(update=dict(zip(("bands", "control_bands"), crops, strict=True)))

    def control_pixels(self, spec: InputSpec, size: tuple[int, int]) -> Pixels | None:
        if self.bands:
            return levels_in(self.control_bands, spec, size) if self.control_bands else None
        image = self.control_image
        return _levels(image.resize(size, Image.Resampling.BICUBIC)) if image else None


class Paste(Change):
    """Paste one of the patches on each image.

    The control covers the same pixels, just as opaquely, with other content. So it has the same
    seam and hides the same things, and lacks only what the patch shows.
    """

    kind: Literal["paste"] = "paste"
    patches: list[Patch] = Field(min_length=1, max_length=MOST_PATCHES)
    favours: str | None = Field(
        default=None, description="The class of which it is a cue, if known."
    )

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        files = [file for each in self.patches for file in (each.picture, each.control) if file]
        if sum(image.width * image.height for image in map(_opened, files)) > MOST_PATCH_PIXELS:
            raise ValueError(
                f"the pictures have over {MOST_PATCH_PIXELS:,} pixels; scale them down"
            )
        if len(self._band_counts()) > 1:
            raise ValueError("the patches differ in their bands")
        return self

    def _band_counts(self) -> set[int]:
        """Count the bands of each patch and control. One that is a photo has none."""
        crops = [each.bands for each in self.patches]
        crops += filter(None, (each.control_bands for each in self.patches))
        return {samples_in(crop).shape[2] if crop else 0 for crop in crops}

    def check(self, spec: InputSpec) -> None:
        (own,), wanted = self._band_counts(), spec.channels if spec.has_bands else 0
        if own != wanted:
            cut, taken = (f"{count} bands" if count else "photos" for count in (own, wanted))
            raise UserError(
                f"What is to be pasted was cut from {cut}, and the model takes {taken}."
            )

    @property
    def wording(self) -> Wording:
        subject = "the pasted picture" if len(self.patches) == 1 else "what the pasted crops show"
        return Wording(subject, "with it pasted on", "with other content in its place")

    def arms(self, scene: Scene) -> Arms:
        draws = scene.draws()
        patch = self.patches[draws.integers(len(self.patches))]
        return _pasted(patch, _place_of(patch, scene, draws), scene, draws, own_control=True)

    def varied_arms(self, scene: Scene) -> Arms:
        """Paste a patch anywhere that the model sees, at about its size.

        The control is another part of the image, since a few stored ones would be learnt by heart.
        """
        draws = scene.draws()
        patch = self.patches[draws.integers(len(self.patches))]
        scale = draws.uniform(1 / _MOST_SCALING, _MOST_SCALING if patch.at else 1)
        place = _drawn(_size_on(scene, patch, scale), _seen(scene), draws)
        return _pasted(patch, place, scene, draws)

    def covering_arms(self, scene: Scene) -> Arms:
        """Paste a patch where the picture is most like it, with another part as the control.

        If the picture has the cue itself, that control shows it without one. If it has none, the
        place is as good as any.
        """
        draws = scene.draws()
        patch = self.patches[draws.integers(len(self.patches))]
        width, height = size = _size_on(scene, patch)
        whole = scene.picture.image
        if patch.bands:  # The cue may be in a band that is not drawn.
            crop = levels_in(patch.bands, scene.spec, size)
            x, y = likeliest_centre(pixels_of(scene.picture, scene.spec), crop)
        else:
            x, y = likeliest_centre(whole, patch.image.resize(size))
        left = min(max(round(x - width / 2), 0), whole.width - width)
        top = min(max(round(y - height / 2), 0), whole.height - height)
        return _pasted(patch, (left, top, left + width, top + height), scene, draws)

    def _mixed_arms(self, scene: Scene, *, is_varied: bool) -> Arms:
        return self.covering_arms(scene)  # Any other place would leave a real cue in sight.


class Hide(Change):
    """Fill a region. The control fills as much of what the model sees, somewhere else."""

    kind: Literal["hide"] = "hide"
    box: Place
    fill: str = "mean"

    @property
    def wording(self) -> Wording:
        region = f"the region {_written(self.box)}"
        return Wording(region, "with it hidden", "with another region hidden")

    def arms(self, scene: Scene) -> Arms:
        erasure = Erasure.of([_visible(self.box, scene)], self.fill)
        assert erasure is not None
        control, _ = moved_elsewhere(erasure, scene.frame, scene.seed + scene.draw)
        picture, spec = scene.picture, scene.spec
        return Arms(control=control.applied(picture, spec), changed=erasure.applied(picture, spec))


class Transform(Change):
    """Change a whole-image property, as a probe does.

    A probe's amounts are for what the network sees. So a larger picture is first brought to the
    network's scale, and the control is that picture without the change.
    """

    kind: Literal["transform"] = "transform"
    name: str
    amount: float

    @classmethod
    def parsed(cls, text: str) -> Self:
        """Read NAME[:AMOUNT]. The default amount is a strong one among those that probes try."""
        name, colon, amount = text.strip().partition(":")
        if (about := described(name)) is None:
            known = ", ".join(each.name for each in PROPERTIES)
            raise UserError(
                f"There is no transform {name[:60]!r}; choose from {known}, or "
                f"{BAND_PREFIX}NAME for one band, or give FILE.py:FUNCTION."
            )
        try:
            return cls(name=name, amount=float(amount) if colon else about.amounts[-3])
        except ValueError:
            low, high = _amount_range(name)
            raise UserError(
                f"The amount of {name} is {amount[:60]!r}; give a number from {low} to {high}."
            ) from None

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        if described(self.name) is None:
            raise ValueError(f"there is no transform {self.name[:60]!r}")
        low, high = _amount_range(self.name)
        if not low <= self.amount <= high:
            raise ValueError(f"the amount of {self.name} must be from {low} to {high}")
        return self

    @property
    def wording(self) -> Wording:
        about = described(self.name)
        assert about is not None
        made = about.more if about.raises == (self.amount >= 0) else about.less
        subject = "colour" if self.name.startswith("colour") else self.name
        subject = subject.replace(BAND_PREFIX, "level in band ", 1)
        return Wording(f"the images' {subject}", f"with the images made {made}", "without that")

    def check(self, spec: InputSpec) -> None:
        property_for(self.name, spec)

    def arms(self, scene: Scene) -> Arms:
        about, picture = property_for(self.name, scene.spec), scene.picture
        steps: tuple[float, ...] = (1.0, 1.0)
        if not about.lost_in_resizing and min(scene.frame.pixel) > 1:
            steps = scene.frame.pixel
            width, height = picture.image.size
            picture = resized(picture, (round(width / steps[0]), round(height / steps[1])))
        seen = edges_of(scaled(scene.frame.seen, [1 / step for step in steps]), picture.image.size)
        changed = about.changed(pixels_of(picture, scene.spec, seen), self.amount)
        return Arms(picture, with_pixels(picture, scene.spec, changed, seen[:2]))

    def varied_arms(self, scene: Scene) -> Arms:
        """Change the property by about the amount, and the other way if it has one."""
        low, high = _amount_range(self.name)
        amount = self.amount * scene.draws().uniform(1 / _MOST_SCALING, _MOST_SCALING)
        amount = min(max(-amount if low < 0 else amount, low), high)
        return Transform(name=self.name, amount=amount).arms(scene)


def _written(edges: Sequence[float]) -> str:
    return ",".join(f"{edge:g}" for edge in edges)


def _amount_range(name: str) -> tuple[int, int]:
    if name.startswith(("colour_", BAND_PREFIX)) or name in (
        "brightness",
        "saturation",
        "contrast",
    ):
        return -1, 1
    return {"sharpness": (0, 50), "compression": (1, 100)}.get(name, (0, 1))


def _png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _opened(png: bytes) -> Image.Image:
    try:
        return OPENERS["PNG"](io.BytesIO(png))
    except Exception as error:  # A damaged file raises nearly every type.
        raise ValueError("a stored picture is not a PNG file") from error


def _levels(image: Image.Image) -> Pixels:
    return np.asarray(image, np.float32) / np.float32(255)


def _seen(scene: Scene) -> Edges:
    return edges_of(PixelBox(*scene.frame.seen), scene.picture.image.size)


def _pixel_count(edges: Edges) -> int:
    return (edges[2] - edges[0]) * (edges[3] - edges[1])


def _visible(box: UnitBox, scene: Scene) -> Edges:
    """Convert a box to pixels, unless the model would see none of them."""
    size = scene.picture.image.size
    edges = edges_of(scaled(box, size), size)
    if not overlap(PixelBox(*edges), PixelBox(*_seen(scene))):
        raise UnsuitableImageError("The box lies outside the model's crop of this image.")
    return edges


def _pasted(
    patch: Patch,
    place: Edges,
    scene: Scene,
    draws: np.random.Generator,
    *,
    own_control: bool = False,
) -> Arms:
    size = place[2] - place[0], place[3] - place[1]
    overlay = _levels(patch.image.resize(size, Image.Resampling.BICUBIC))
    alpha, ground = overlay[..., 3:], pixels_of(scene.picture, scene.spec, place)
    if patch.at is None and alpha.sum() > _MOST_COVERED * _pixel_count(_seen(scene)):
        raise UserError(
            f"The picture to paste, of {patch.image.width} x {patch.image.height} pixels, "
            "would cover most of this image; scale it down, or say where it goes."
        )
    other = patch.control_pixels(scene.spec, size) if own_control else None
    if other is None:
        # Turning it over keeps it from restoring the image where the two places overlap.
        other = pixels_of(scene.picture, scene.spec, _elsewhere(place, scene, draws))[::-1, ::-1]

    def pasted(content: Pixels) -> Picture:
        blended = ground + alpha * (content - ground)
        return with_pixels(scene.picture, scene.spec, blended, place[:2])

    cue = levels_in(patch.bands, scene.spec, size) if patch.bands else overlay[..., :3]
    return Arms(control=pasted(other), changed=pasted(cue))


def _place_of(patch: Patch, scene: Scene, draws: np.random.Generator) -> Edges:
    """Stretch a patch over its box. With none it keeps its size, if that fits in the crop."""
    if patch.at is not None:
        return _visible(patch.at, scene)
    return _drawn(_size_on(scene, patch), _seen(scene), draws)


def _size_on(scene: Scene, patch: Patch, scale: float = 1) -> tuple[int, int]:
    """Size a patch in its own proportions, so that it fits in the crop.

    One with a box is as large against this picture's shorter side as it was against its source's.
    """
    left, top, right, bottom = _seen(scene)
    width, height = patch.image.size
    if (at := patch.at) is not None:
        source = width / (at.right - at.left), height / (at.bottom - at.top)
        scale *= min(scene.picture.image.size) / min(source)
    scale = min(scale, (right - left) / width, (bottom - top) / height)
    return max(1, int(width * scale)), max(1, int(height * scale))


def _drawn(size: tuple[int, int], within: Edges, draws: np.random.Generator) -> Edges:
    left = int(draws.integers(within[0], within[2] - size[0] + 1))
    top = int(draws.integers(within[1], within[3] - size[1] + 1))
    return left, top, left + size[0], top + size[1]


def _elsewhere(place: Edges, scene: Scene, draws: np.random.Generator) -> Edges:
    """Draw a part of the picture that has the size of `place`, and overlaps it least."""
    size, whole = (place[2] - place[0], place[3] - place[1]), (0, 0, *scene.picture.image.size)
    parts = [_drawn(size, whole, draws) for _ in range(_CONTROL_DRAWS)]
    return min(parts, key=lambda part: overlap(PixelBox(*part), PixelBox(*place)))
