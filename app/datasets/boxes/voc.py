"""Pascal VOC's XML, a file for each image. Pixels count from 1, and a box includes both ends."""

from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import ParseError

from defusedxml import DefusedXmlException, ElementTree

from gradsight.app.datasets.boxes.pairing import paired
from gradsight.app.datasets.boxes.shapes import Drawing, Drawings, Shape, checked_box, in_pixels
from gradsight.app.datasets.context import Context
from gradsight.app.datasets.files import AnnotationFile
from gradsight.app.datasets.names import presentable, quoted
from gradsight.app.errors import TooLargeError, UserError

_MAX_BYTES = 4_000_000


def read_voc(files: Sequence[AnnotationFile], context: Context, *, given: bool) -> Drawings:
    def stated(file: AnnotationFile) -> str:
        return str(_parsed(file).findtext("filename", "")).strip()

    pairs = paired(files, "Pascal VOC", context, stated, given=given)
    drawings = {position: _drawing(file, context) for position, file in pairs.items()}
    return in_pixels(drawings, "the Pascal VOC files")


def _parsed(file: AnnotationFile) -> Any:
    if len(data := file.read()) > _MAX_BYTES:
        raise TooLargeError(
            f"The {file.title} is larger than {_MAX_BYTES // 10**6} MB, the limit for XML; "
            "Pascal VOC has a file for each image."
        )
    try:
        root = ElementTree.fromstring(data.lstrip())
    except DefusedXmlException:
        raise UserError(
            f"The {file.title} declares XML entities, which are not read; remove its DOCTYPE."
        ) from None
    except (ParseError, ValueError, LookupError) as error:
        raise UserError(f"The {file.title} is not valid XML ({error}); export it again.") from None
    if root.tag != "annotation":
        raise UserError(
            f"The {file.title} starts with {quoted(root.tag)}, and Pascal VOC with 'annotation'; "
            "export it as Pascal VOC, COCO or YOLO."
        )
    return root


def _drawing(file: AnnotationFile, context: Context) -> Drawing:
    root, shapes = _parsed(file), []
    try:
        # An object's parts, such as a head, have boxes too. They are not objects.
        for number, element in enumerate(root.findall("object"), 1):
            edges = ("xmin", "ymin", "xmax", "ymax")
            left, top, right, bottom = (_number(element, f"bndbox/{edge}") for edge in edges)
            name = element.findtext("name", "").strip()
            box = checked_box(left - 1, top - 1, right, bottom)
            place = f"object {number} of {quoted(file.name)}"
            shapes.append(Shape(box, place, name, context.classes.find(f"label:{name}")))
        # Tools write a size of 0 where they did not open the image.
        width, height = (round(_number(root, f"size/{side}", "0")) for side in ("width", "height"))
    except UserError as error:
        raise UserError(f"In the {file.title}, {presentable(str(error))}.") from None
    return Drawing(shapes, (width, height) if min(width, height) > 0 else None)


def _number(element: Any, path: str, default: str = "") -> float:
    text = element.findtext(path, "").strip() or default
    try:
        if abs(number := float(text)) < 1e9:
            return number
    except ValueError:
        pass
    raise UserError(f"{path} is {quoted(text)}; give a number of pixels")
