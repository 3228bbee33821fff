"""COCO's JSON (cocodataset.org/#format-data): a `bbox` is left, top, width and height, from 0."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError, field_validator

from gradsight.app.datasets.boxes.shapes import (
    Drawing,
    Drawings,
    Shape,
    checked_box,
    edges_of,
    in_pixels,
)
from gradsight.app.datasets.context import Context
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.masks import Mask, check_outlines
from gradsight.app.datasets.matching import group_by_image
from gradsight.app.datasets.names import presentable, quoted, some
from gradsight.app.datasets.roles import BOX_FORMS
from gradsight.app.errors import UserError
from gradsight.explain.geometry import PixelBox


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: int | None = Field(None, ge=0, lt=10**9)
    height: int | None = Field(None, ge=0, lt=10**9)


class _Runs(BaseModel):
    size: tuple[int, int]  #: Height and width.
    counts: str | list[int]


class _Annotation(BaseModel):
    category_id: int | str | None = None
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | tuple[()] | None = None
    bbox_mode: Literal[0, 1] = 1  #: Detectron2 adds it, and its 0 means two corners.
    segmentation: list[list[FiniteFloat]] | _Runs | None = None

    @field_validator("segmentation", mode="before")
    @classmethod
    def _as_specified(cls, given: object) -> object:
        """Some tools write a lone polygon with no list around it, or `{}` for no outline."""
        is_lone = isinstance(given, list) and given and isinstance(given[0], int | float)
        return [given] if is_lone else given or None

    @property
    def polygons(self) -> list[list[float]]:
        outlines = self.segmentation if isinstance(self.segmentation, list) else []
        return [points for points in outlines if len(points) >= 6]


class _Category(BaseModel):
    id: int | str
    name: str


class _Reference(BaseModel):
    image_id: int | str


class _Document(BaseModel):
    images: list[_Image]
    annotations: list[_Reference]  #: The rest is checked only for the images of the batch.
    categories: list[_Category] = []


def is_coco(data: object) -> bool:
    return isinstance(data, dict) and {"images", "annotations"} <= data.keys()


def read_coco(data: Any, title: str, context: Context) -> Drawings:
    """An object's `segmentation` is used where it has one, unless `columns` names `bbox`."""
    try:
        document = _Document.model_validate(data)
    except ValidationError as error:
        raise UserError(f"The {title} is not valid COCO: {_first_of(error)}.") from None
    if len({str(image.id) for image in document.images}) < len(document.images):
        raise UserError(f"The {title} gives two images one id; export it again.")
    names = {str(category.id): category.name for category in document.categories}
    form = next((role for role in BOX_FORMS if role in context.columns), None)
    numbers = defaultdict(list)
    for number, annotation in enumerate(document.annotations):
        numbers[str(annotation.image_id)].append(number)
    groups, strays = group_by_image(
        document.images,
        lambda image: image.file_name,
        context.index,
        lambda _, problem: UserError(f"In the {title}, {problem}."),
    )

    @contextmanager
    def reporting(number: int) -> Iterator[None]:
        try:
            yield
        except (ValidationError, UserError) as error:
            problem = _first_of(error) if isinstance(error, ValidationError) else error
            raise UserError(f"In annotation {number + 1} of the {title}, {problem}.") from None

    objects: dict[int, dict[int, _Annotation]] = {position: {} for position in groups}
    for position, images in groups.items():
        for number in (number for image in images for number in numbers[str(image.id)]):
            with reporting(number):
                objects[position][number] = _Annotation.model_validate(data["annotations"][number])
    if not form:
        polygons = ([p for one in each.values() for p in one.polygons] for each in objects.values())
        check_outlines(polygons, f"The outlines in the {title}")

    def shape(number: int, annotation: _Annotation, size: tuple[int, int] | None) -> Shape | None:
        place = f"annotation {number + 1}"
        with reporting(number):
            mask = None if form else _mask(annotation, size)
            box = _box(annotation, mask, form or ("xywh" if annotation.bbox_mode else "xyxy"))
        category = "" if annotation.category_id is None else str(annotation.category_id)
        # A category's id is the file's own, and says nothing about the model's indices.
        truth = context.classes.find(f"label:{names[category]}") if category in names else None
        return Shape(box, place, names.get(category, category), truth, mask) if box else None

    drawings = {}
    for position, images in groups.items():
        width, height = images[0].width, images[0].height
        size = (width, height) if width and height else None
        shapes = (shape(number, each, size) for number, each in objects[position].items())
        drawings[position] = Drawing([each for each in shapes if each], size)
    outlined = any(shape.mask for drawing in drawings.values() for shape in drawing.shapes)
    context.note(
        f"Objects are from the {title}, as COCO's {'segmentation' if outlined else 'bbox'}: "
        f"{len(groups):,} of its {len(document.images):,} images matched."
    )
    if strays:
        examples = some([quoted(image.file_name) for image in strays[:3]], len(strays))
        context.warn(f"The {title} has images that the batch has not: {examples}.")
    return drawings


def read_coco_boxes(data: Any, title: str, context: Context) -> Drawings:
    """As `read_coco`, for a caller who needs the objects' places and not only their classes."""
    if context.columns.get("units", "pixels") != "pixels":
        raise UserError(f"The {title} is COCO, which has pixels; take units out of columns.")
    return in_pixels(read_coco(data, title, context), f"the {title}")


def as_coco(items: Sequence[Item]) -> bytes:
    """The items' boxes and masks, in a file that `read_coco` reads back."""
    images, annotations = [], []
    for number, item in enumerate(item for item in items if item.boxes):
        width, height = item.drawn_on or (None, None)
        images.append({"id": number, "file_name": item.name, "width": width, "height": height})
        for box in item.boxes:
            bbox = [box.left, box.top, box.right - box.left, box.bottom - box.top]
            outline = item.mask and item.mask.as_coco()
            annotations.append({"image_id": number, "bbox": bbox, "segmentation": outline})
    return json.dumps({"images": images, "annotations": annotations}).encode()


def _mask(annotation: _Annotation, size: tuple[int, int] | None) -> Mask | None:
    if isinstance(runs := annotation.segmentation, _Runs):
        mask = Mask.of_runs(runs.counts, runs.size[::-1])
    elif size and annotation.polygons:
        mask = Mask.of_polygons(annotation.polygons, size)
    else:
        return None
    return mask if any(mask.bounds()) else None


def _box(annotation: _Annotation, mask: Mask | None, form: str) -> PixelBox | None:
    """None for an annotation of the whole image, such as a caption."""
    if (four := annotation.bbox) and (form != "xywh" or min(four[2:]) > 0 or not mask):
        return checked_box(*edges_of(four, form))
    return mask and PixelBox(*mask.bounds())


def _first_of(error: ValidationError) -> str:
    first = error.errors()[0]
    return presentable(f"{'.'.join(map(str, first['loc'][:3]))[:80]}: {first['msg']}")
