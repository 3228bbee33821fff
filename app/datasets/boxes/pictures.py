"""Masks, a picture for each image: whatever is neither black nor transparent is the object."""

import io
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from gradsight.app.datasets.boxes.pairing import (
    MASK_AFFIX,
    MASK_FOLDER,
    images_named_by,
    index_without_kinds,
    paired,
    shared_folders,
)
from gradsight.app.datasets.boxes.shapes import Drawing, Drawings, Shape
from gradsight.app.datasets.context import Context
from gradsight.app.datasets.files import AnnotationFile
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.masks import Mask, checked_size
from gradsight.app.datasets.matching import NameIndex
from gradsight.app.datasets.names import quoted, some_named
from gradsight.app.errors import UserError
from gradsight.app.imaging.formats import has_image_suffix, identify
from gradsight.app.imaging.readers import OPENERS
from gradsight.explain.geometry import PixelBox
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark

_VOID = (224, 224, 192)  # Pascal VOC's colour for the outline that belongs to no class.
_SAYS_MASK = re.compile(r"mask|seg|gt|truth", re.IGNORECASE)
_MOST_CLASSES = 32
_SAMPLE = 5
_LOSSY = ("JPEG", "WebP", "AVIF")


def split_masks(
    items: Sequence[Item], remarks: list[Remark], classes: Labels
) -> tuple[list[Item], list[AnnotationFile]]:
    """Split a batch into its images, and the pictures among them that are the images' masks.

    Their names must say so, some must have an image, and a sample must not look like photos: a
    folder called `mask` may also hold photos of people who wear one.
    """
    wrapper = sum(len(folder) + 1 for folder in shared_folders(item.name for item in items))
    named = [
        AnnotationFile(item.name, item.source)
        for item in items
        if is_named_a_mask(item.name[wrapper:], classes)
    ]
    if len(named) in (0, len(items)):
        return list(items), []
    others = _without(items, named)
    if not any(_SAYS_MASK.search(file.name[wrapper:]) for file in named) and _are_drawn(others):
        return list(items), []  # Among scans, a folder called `label` may well be a class.
    index = NameIndex(dict(enumerate(item.name for item in others)))
    images, index = images_named_by(named, index), index_without_kinds(index)
    matched: list[AnnotationFile] = []
    strays: list[AnnotationFile] = []
    for file in named:
        (matched if index.find(images[file.name])[0] else strays).append(file)
    if _are_masks(matched):
        masks = named if _are_masks(strays) else matched
        return _without(items, masks), masks
    if _are_masks(strays):
        examples = some_named(strays)
        remarks.append(
            Remark.warning(
                f"Some pictures look like masks, but are named after no image, so they count as "
                f"images: {examples}. Name them as in 1_mask.png, or move them away."
            )
        )
    return list(items), []


def is_named_a_mask(path: str, classes: Labels) -> bool:
    *folders, name = path.split("/")
    in_folder = any(MASK_FOLDER.fullmatch(each) and classes.find(each) is None for each in folders)
    return has_image_suffix(name) and bool(in_folder or MASK_AFFIX.search(name.rpartition(".")[0]))


def _are_drawn(items: Sequence[Item]) -> bool:
    """Tell whether the images have as few values as masks have."""
    sample = items[:: len(items) // _SAMPLE + 1]
    return _are_masks([AnnotationFile(item.name, item.source) for item in sample])


def _without(items: Sequence[Item], files: Sequence[AnnotationFile]) -> list[Item]:
    names = {file.name for file in files}
    return [item for item in items if item.name not in names]


def _are_masks(files: Sequence[AnnotationFile]) -> bool:
    sample = files[:: len(files) // _SAMPLE + 1]
    return 2 * sum(map(_is_mask, sample)) > len(sample)


def read_masks(files: Sequence[AnnotationFile], context: Context, *, given: bool) -> Drawings:
    drawings, voided = {}, []
    for position, file in paired(files, "mask", context, given=given).items():
        mask, has_void = read_mask(file)
        if has_void:
            voided.append(file)
        shape = Shape(PixelBox(*mask.bounds()), quoted(file.name), mask=mask)
        drawings[position] = Drawing([] if shape.is_flat else [shape], (mask.width, mask.height))
    if voided:
        context.warn(
            f"In masks that number their classes, 255 was taken for void, and not for an object: "
            f"{some_named(voided)}."
        )
    return drawings


def read_mask(file: AnnotationFile) -> tuple[Mask, bool]:
    """The mask, and whether its value 255 was taken for void."""
    levels, mode, is_lossy = _decoded(file)
    try:
        if _is_photo(levels, is_lossy):
            raise UserError("it looks like a photo; a mask is black but for the object")
        if is_lossy:
            return Mask.of_pixels(_object_in_lossy(levels)), False
        if has_void := mode == "L" and _has_void(levels):
            levels = levels * (levels != 255)
        return Mask.of_pixels(_object(levels)), has_void
    except UserError as error:
        raise UserError(f"The {file.title} cannot be used: {error}.") from None


def _decoded(file: AnnotationFile) -> tuple[NDArray[np.integer], str, bool]:
    """Give a picture's levels, its mode, and whether its format blurs them."""
    kind = identify(data := file.read())
    try:
        with OPENERS[kind or ""](io.BytesIO(data)) as image:
            checked_size(image.size)
            return _levels(ImageOps.exif_transpose(image)), image.mode, kind in _LOSSY
    except UserError as error:
        raise UserError(f"The {file.title} cannot be used: {error}.") from None
    except Exception as error:  # Pillow raises a dozen types on damage.
        raise UserError(
            f"The {file.title} is damaged or is not a mask's picture; export it as a PNG."
        ) from error


def _is_mask(file: AnnotationFile) -> bool:
    try:
        levels, _, is_lossy = _decoded(file)
    except UserError:
        return False
    return not _is_photo(levels, is_lossy)


def _is_photo(levels: NDArray[np.integer], is_lossy: bool) -> bool:
    """Tell whether the pixels spread over many values. Photos are JPEGs more often than masks."""
    counts = np.sort(np.unique(levels, return_counts=True)[1])
    return bool(counts[-_MOST_CLASSES:].sum() < (0.9 if is_lossy else 0.75) * levels.size)


def _levels(image: Image.Image) -> NDArray[np.integer]:
    """Each pixel's value, which is 0 for the background."""
    if image.has_transparency_data and image.mode != "I;16":
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
        if alpha.min() < alpha.max():
            return alpha
    if image.mode == "P":
        indices = np.asarray(image)
        colours = np.zeros((256, 3), np.uint8)
        palette = np.reshape(image.getpalette() or [], (-1, 3))[:256]
        colours[: len(palette)] = palette
        if not colours[np.unique(indices)].any():  # The palette was never filled in.
            return indices
        colours[255] *= tuple(colours[255]) != _VOID
        return np.asarray(colours.max(1)[indices])
    if image.mode in ("1", "L", "I", "I;16", "I;16B", "F"):
        values = np.asarray(image)
        return (np.rint(values) if image.mode == "F" else values).astype(np.uint16)
    return np.asarray(np.asarray(image.convert("RGB")).max(2))


def _has_void(levels: NDArray[np.integer]) -> bool:
    """Whether it holds small class numbers and 255, as gray copies of VOC's masks do."""
    values, counts = np.unique(levels, return_counts=True)
    if values[-1] != 255 or (values[:-1] > 127).any() or _is_soft(values, counts):
        return False
    # A few stray values in a black and white mask are noise, and not classes.
    return bool(counts[-1] < 20 * counts[1:-1].sum())


def _object(levels: NDArray[np.integer]) -> NDArray[np.bool_]:
    values, counts = np.unique(levels, return_counts=True)
    if values[0] > 0 and len(values) > 1:
        raise UserError("it has several values and no black; make the background 0")
    return levels > (127 if _is_soft(values, counts) else 0)


def _object_in_lossy(levels: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Cut at half of the brightest value, since compression puts a haze around every edge."""
    top = int(levels.max())
    between = (levels > top / 4) & (levels < top / 2)
    if 0 < top < 64 or np.count_nonzero(between) > 0.25 * np.count_nonzero(levels > top / 2):
        raise UserError("compression has mixed its classes with the background; save it as a PNG")
    return levels > top / 2


def _is_soft(values: NDArray[np.integer], counts: NDArray[np.integer]) -> bool:
    """A soft edge, from resizing or from JPEG, runs through many values up to white."""
    return bool(len(values) > 8 and values[-1] == 255 == values[1:][counts[1:].argmax()])
