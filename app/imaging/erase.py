"""Replacing part of a picture, to see whether the model's answer depends on that part."""

import base64
import io
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.arrays import Array, is_array
from gradsight.app.imaging.bands import with_levels
from gradsight.app.imaging.decode import Picture
from gradsight.app.imaging.depth import for_display
from gradsight.app.imaging.formats import identify
from gradsight.app.imaging.readers import OPENERS
from gradsight.models.inputs.normalisation import as_input, as_pixels, as_seen
from gradsight.models.inputs.spec import InputSpec

#: Boxes, or their JSON; or a mask as a PNG's bytes, a PIL image, an (H, W) array or as stored.
EraseSource = Sequence[Sequence[float]] | bytes | Image.Image | Array | dict[str, str]
_Box = tuple[float, float, float, float]
_Hidden = NDArray[np.bool_]  # (H, W)

MOST_BOXES = 10_000
_NAMED_FILLS = ("mean", "zero", "blur", "road")  # Methods call the mean colour `zero`.
_BLUR_CELLS = (8, 8)
_ROAD_SIDE = 512  # A larger picture is imputed at a lower resolution, since a model sees no more.
_FORMS = "a JSON list of [left, top, right, bottom], such as [[0, 0, 40, 30]], or a PNG mask"


@dataclass(frozen=True)
class Erasure:
    """Which pixels of an upright picture to replace, and with what."""

    boxes: tuple[_Box, ...] = ()
    mask: bytes | None = None  #: A PNG file.
    fill: str = "mean"

    @classmethod
    def of(cls, erase: EraseSource | None, fill: str | None = None) -> Self | None:
        """None if nothing is to be erased."""
        fill = _checked_fill("mean" if fill is None else fill)
        if erase is None:
            return None
        if isinstance(erase, dict):
            erase = base64.b64decode(erase.get("png", ""))
        elif (isinstance(erase, Image.Image) or is_array(erase)) and _is_mask(erase):
            erase = mask_as_png(erase)
        if isinstance(erase, bytes) and identify(erase) == "PNG":
            _open_mask(erase)
            return cls(mask=erase, fill=fill)
        boxes = _checked_boxes(_from_json(erase) if isinstance(erase, bytes) else erase)
        return cls(boxes, fill=fill) if boxes else None

    def hidden(self, size: tuple[int, ...], warnings: list[str]) -> _Hidden:
        """Mark the pixels to replace in a picture of this size, and add to `warnings`."""
        return _marked(self.mask, size) if self.mask else _covered(self.boxes, size, warnings)

    def applied(self, picture: Picture, spec: InputSpec) -> Picture:
        """The picture as it would be had it been painted over before it was given."""
        warnings = list(picture.warnings)
        hidden = self.hidden(picture.image.size, warnings)
        if not hidden.any():
            if self.mask:
                warnings.append("The mask is all black or transparent, so nothing was erased.")
            return replace(picture, warnings=tuple(warnings))
        picture = replace(picture, warnings=tuple(warnings))
        if picture.bands is not None:
            return with_levels(picture, self._on_levels(picture.bands.levels(), hidden, spec), spec)
        levels, inputs = picture.levels, picture.preprocessed
        if inputs is not None:
            erased = self._on_levels(as_pixels(inputs, spec), hidden, spec)
            inputs = np.where(hidden, as_input(erased, spec), inputs)
            image = Image.fromarray((255 * as_seen(inputs, spec)).round().astype(np.uint8))
        elif levels is not None:
            levels = self._on_levels(levels, hidden, spec)
            image = Image.fromarray(for_display(levels)).convert("RGB")
        else:
            image = Image.merge("RGB", self._on_planes(picture.image.split(), hidden, spec))
        return replace(picture, image=image, levels=levels, preprocessed=inputs)

    def _on_levels(
        self, levels: NDArray[np.float32], hidden: _Hidden, spec: InputSpec
    ) -> NDArray[np.float32]:
        """A gray picture stays gray unless the fill is a colour."""
        colour = self._colour(spec)
        if levels.ndim == 3:
            planes = list(np.moveaxis(levels, -1, 0))
        else:
            planes = [levels] * (3 if colour and len(set(colour)) > 1 else 1)
        erased = self._on_planes([Image.fromarray(each).copy() for each in planes], hidden, spec)
        stacked: NDArray[np.float32] = np.stack([np.asarray(each) for each in erased], -1)
        return stacked[..., 0] if len(planes) == 1 and not spec.has_bands else stacked

    def _on_planes(
        self, planes: Sequence[Image.Image], hidden: _Hidden, spec: InputSpec
    ) -> Sequence[Image.Image]:
        """Paints over the planes of colours or of bands, of 8 bits or of levels from 0 to 1."""
        mask, colour = Image.fromarray(hidden), self._colour(spec)
        if self.fill == "road":
            _impute(planes, mask, _by_plane(spec.mean, spec), _by_plane(spec.std, spec))
            return planes
        for channel, plane in enumerate(planes):
            if colour:
                level = colour[channel]
                plane.paste(round(255 * level) if plane.mode == "L" else level, mask=mask)
                continue
            coarse = plane.resize(_BLUR_CELLS, Image.Resampling.BILINEAR)
            ground = coarse.resize(plane.size, Image.Resampling.BICUBIC)
            if ground.mode == "F":
                ground = Image.fromarray(np.asarray(ground).clip(0, 1))
            plane.paste(ground, mask=mask)
        return planes

    def _colour(self, spec: InputSpec) -> tuple[float, ...] | None:
        """Each plane's level from 0 to 1, or None for a fill that depends on the picture."""
        if self.fill in ("blur", "road"):
            return None
        if self.fill in _NAMED_FILLS:
            return tuple(min(max(level, 0), 1) for level in _by_plane(spec.mean, spec))
        colour = tuple(level / 255 for level in ImageColor.getrgb(self.fill)[:3])
        if spec.has_bands and len(set(colour)) > 1:
            raise UserError(
                f"The fill {self.fill} is a colour, which bands do not have; use mean, blur, road, "
                "or black, white or a gray for that share of each band's range."
            )
        return colour[:1] * spec.channels if spec.has_bands else colour


def _by_plane(values: tuple[float, ...], spec: InputSpec) -> tuple[float, ...]:
    if spec.has_bands:
        return values
    return (values[::-1] if spec.channel_order == "bgr" else values) * (3 // spec.channels)


def _impute(
    planes: Sequence[Image.Image], mask: Image.Image, means: Sequence[float], stds: Sequence[float]
) -> None:
    """Paint the mask's pixels by noisy linear imputation, on a coarse grid if there are many.

    A cell is the mean of its visible pixels, so nothing leaks.
    """
    from gradsight.explain.methods.fill import ROAD_NOISE  # These import torch.
    from gradsight.explain.methods.imputation import imputed

    cell = math.ceil(max(mask.size) / _ROAD_SIDE)
    left, top, right, bottom = (edge // cell for edge in mask.getbbox() or (0, 0, 0, 0))
    around = np.clip(cell * np.array([left - 1, top - 1, right + 2, bottom + 2]), 0, mask.size * 2)
    box: tuple[int, int, int, int] = tuple(around.tolist())
    mask = mask.crop(box)
    is_visible = ~np.asarray(mask)
    counts = _cell_sums(is_visible, cell)
    for channel, plane in enumerate(planes):
        white = 255 if plane.mode == "L" else 1
        sums = _cell_sums(np.asarray(plane.crop(box)) * is_visible, cell)
        known = (sums / np.maximum(white * counts, 1) - means[channel]).astype(np.float32)
        noise = np.random.default_rng(channel).standard_normal(counts.shape, np.float32)
        smooth = imputed(known[None], counts == 0)[0] + means[channel]
        levels = white * (smooth + stds[channel] * ROAD_NOISE * noise).clip(0, 1)
        coarse = Image.fromarray(levels.round().astype(np.uint8) if white > 1 else levels)
        extent = (0, 0, mask.width / cell, mask.height / cell)
        plane.paste(coarse.resize(mask.size, Image.Resampling.BILINEAR, extent), box, mask)


def _cell_sums(values: NDArray[Any], cell: int) -> NDArray[np.float32]:
    """Sum over squares of this side. Those at the right and at the bottom may be cut short."""
    bands = (values[top : top + cell] for top in range(0, len(values), cell))
    rows = np.stack([band.sum(0, np.float32) for band in bands])
    return np.add.reduceat(rows, range(0, values.shape[1], cell), axis=1)


def erase_content(erase: EraseSource) -> bytes:
    """Turn any of Python's values for `erase` into a PNG mask, or the JSON of boxes."""
    erasure = Erasure.of(erase) or Erasure()
    return erasure.mask or json.dumps(erasure.boxes).encode()


def stored_erasure(erasure: Erasure | None) -> dict[str, Any]:
    """Give the options `erase` and `fill` as JSON can hold them."""
    if erasure is None:
        return {"erase": None, "fill": None}
    mask = erasure.mask and {"png": base64.b64encode(erasure.mask).decode()}
    return {"erase": mask or erasure.boxes, "fill": erasure.fill}


def _checked_fill(fill: object) -> str:
    if isinstance(fill, str):
        if (name := fill.strip().lower()) in _NAMED_FILLS:
            return name
        try:
            levels = ImageColor.getrgb(name)
            if max(levels) <= 255 and min(levels) >= 0 and levels[3:] in ((), (255,)):
                return name
        except ValueError:
            pass
    raise UserError(
        f"fill is {repr(fill)[:100]}; use mean, blur, road, or an opaque colour such as black, "
        "#808080 or rgb(0, 0, 255)."
    )


def _from_json(data: bytes) -> Any:
    if kind := identify(data):
        raise UserError(f"erase is a {kind} file; save the mask as a PNG, which keeps it exact.")
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise UserError(f"erase cannot be read; give {_FORMS}.") from None


def _checked_boxes(given: Any) -> tuple[_Box, ...]:
    given = given.tolist() if is_array(given) else given
    if not isinstance(given, list | tuple):
        raise UserError(f"erase is {repr(given)[:100]}; give {_FORMS}.")
    if len(given) > MOST_BOXES:
        raise TooLargeError(f"erase has more than {MOST_BOXES:,} boxes; send a PNG mask instead.")
    return tuple(_checked_box(box, number) for number, box in enumerate(given, 1))


def _checked_box(box: Any, number: int) -> _Box:
    box = box.tolist() if is_array(box) else box
    if not (isinstance(box, list | tuple) and len(box) == 4 and all(map(_is_edge, box))):
        raise UserError(
            f"Box {number} of erase is {repr(box)[:100]}, not four finite numbers; give {_FORMS}."
        )
    left, top, right, bottom = map(float, box)
    if right <= left or bottom <= top:
        raise UserError(
            f"Box {number} of erase, [{left:g}, {top:g}, {right:g}, {bottom:g}], is empty; give "
            "[left, top, right, bottom], not a width and a height."
        )
    return left, top, right, bottom


def _is_edge(value: object) -> bool:
    is_number = isinstance(value, int | float | np.integer | np.floating)
    return is_number and not isinstance(value, bool) and bool(abs(value) < 1e300)  # type: ignore[arg-type]


def whole_pixels(boxes: Sequence[_Box], size: tuple[int, ...]) -> NDArray[np.int_]:
    """Give the (N, 4) edges of the picture's pixels whose centre is in each box."""
    edges: NDArray[np.int_] = np.ceil(np.array(boxes) - 0.5).clip(0, size * 2).astype(int)
    return edges


def _covered(boxes: Sequence[_Box], size: tuple[int, ...], warnings: list[str]) -> _Hidden:
    """The pixels whose centre is in a box. The cost does not grow with the boxes' overlap."""
    width, height = size
    edges = whole_pixels(boxes, size)
    useful = (edges[:, 2] > edges[:, 0]) & (edges[:, 3] > edges[:, 1])
    if missed := int((~useful).sum()):
        warnings.append(
            f"{missed:,} of the {len(boxes):,} boxes to erase cover no pixel of the {width} x "
            f"{height} image; boxes are in the upright image's pixels."
        )
    elif np.max(boxes) <= 1 < min(size) and np.mod(boxes, 1).any():
        warnings.append("The boxes to erase look like fractions, but were taken as pixels.")
    changes = defaultdict(list)
    for left, top, right, bottom in edges[useful].tolist():
        changes[top].append((left, right, 1))
        changes[bottom].append((left, right, -1))
    hidden, depth = np.zeros((height, width), bool), np.zeros(width, np.int16)
    for top, bottom in pairwise(sorted(changes)):
        for left, right, change in changes[top]:
            depth[left:right] += change
        hidden[top:bottom] = depth > 0
    return hidden


def _is_mask(given: Image.Image | Array) -> bool:
    """An array of numbers with four columns is a list of boxes."""
    if isinstance(given, Image.Image):
        return True
    return given.ndim == 2 and (given.shape[1] != 4 or "bool" in str(given.dtype))


def mask_as_png(mask: Image.Image | Array) -> bytes:
    if not isinstance(mask, Image.Image):
        values = mask if isinstance(mask, np.ndarray) else mask.detach().cpu().double().numpy()
        if values.dtype.kind not in "biuf" or not np.isin(values, (0, 1, 255)).all():
            raise UserError(
                f"erase is an array of shape {values.shape} that is neither boxes (N, 4) nor a "
                "mask of 0 and 1; for a map, pass something like `values > threshold`."
            )
        mask = Image.fromarray(values != 0)
    if 0 in mask.size:
        raise UserError("The mask has no pixels; give one of the upright image's size.")
    file = io.BytesIO()
    Image.fromarray(_nonzero(mask)).save(file, "PNG")
    return file.getvalue()


def _open_mask(data: bytes) -> Image.Image:
    try:
        return OPENERS["PNG"](io.BytesIO(data))
    except Exception as error:  # A damaged file raises nearly every type.
        raise _damaged_mask() from error


def _damaged_mask() -> UserError:
    return UserError("The mask in erase is damaged or cut short; export it again as a PNG.")


def _marked(data: bytes, size: tuple[int, ...]) -> _Hidden:
    mask = _open_mask(data)
    if mask.size != size:
        raise UserError(
            f"The mask in erase is {mask.width} x {mask.height} pixels, but the upright image is "
            f"{size[0]} x {size[1]}; give a mask of that size."
        )
    try:
        return _nonzero(mask)
    except Exception as error:
        raise _damaged_mask() from error


def _nonzero(mask: Image.Image) -> _Hidden:
    """The pixels that are neither black nor transparent."""
    if len(mask.getbands()) == 1 and mask.mode != "P" and not mask.has_transparency_data:
        return np.asarray(np.asarray(mask) != 0)
    values = np.asarray(mask.convert("RGBA"))
    return np.asarray(values[..., :3].any(-1) & (values[..., 3] > 0))
