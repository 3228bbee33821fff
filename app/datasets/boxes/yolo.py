"""YOLO's text, a file for each image and a line for each object.

A line is a class's number and then fractions of the image: a box's centre and size, or the corners
of a polygon. The classes' names are in another file.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from gradsight.app.datasets.boxes.pairing import paired
from gradsight.app.datasets.boxes.shapes import Drawing, Drawings, Shape, edges_of, fractional_box
from gradsight.app.datasets.boxes.yolo_lines import Numbers, are_fractions, shapes_in
from gradsight.app.datasets.context import Context, reporting_on
from gradsight.app.datasets.files import AnnotationFile
from gradsight.app.datasets.items import FRACTIONS, Item
from gradsight.app.datasets.masks import Mask, check_outlines
from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError
from gradsight.models.errors import LabelError
from gradsight.models.labels.files import names_in
from gradsight.models.tables import decode, lines_of, whole_number

NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names", "classes.names")
_FIRST_LINE = re.compile(r"\s*[0-9]+(\.0+)?([ \t]+[-+0-9.eE]+){4,}[ \t]*(\r|\n|\Z)")
_YAML = (".yaml", ".yml")
_NAMES_KEY = re.compile(rb"^(\xef\xbb\xbf)?names *:", re.MULTILINE)
_KEYPOINTS_KEY = re.compile(rb"^(\xef\xbb\xbf)?kpt_shape *:", re.MULTILINE)
_MAX_NAMES_BYTES = 200_000
_LAYOUT = (
    "YOLO has a class's number, then a box's centre and size or a polygon's corners, in fractions "
    "of the image. If keypoints follow the box, set columns to yolo=boxes; for other boxes, send a "
    "table with a header"
)
_GRID = 1024  # Polygons are filled at this resolution, since the image's is not known yet.


@dataclass(frozen=True)
class _Dataset:
    """What the file of class names says."""

    file: AnnotationFile
    names: list[str]
    has_keypoints: bool = False


@dataclass(frozen=True)
class _Line:
    file: AnnotationFile
    number: int
    index: int
    numbers: Numbers

    def error(self, problem: object) -> UserError:
        return UserError(f"Line {self.number} of the {self.file.title}: {problem}.")


def is_yolo(text: str) -> bool:
    return _FIRST_LINE.match(text[:100_000]) is not None


def is_name_file(file: AnnotationFile) -> bool:
    """Tell whether a file lists classes. Ultralytics names its YAML files after the data set."""
    if file.suffix in _YAML and not _has_usual_name(file):
        with suppress(UserError):
            return _NAMES_KEY.search(replace(file, max_bytes=_MAX_NAMES_BYTES).read()) is not None
    return _has_usual_name(file)


def _has_usual_name(file: AnnotationFile) -> bool:
    return file.name.rpartition("/")[2].lower() in NAME_FILES or file.suffix == ".names"


def read_yolo(
    files: Sequence[AnnotationFile],
    name_files: Sequence[AnnotationFile],
    items: Sequence[Item],
    context: Context,
    *,
    given: bool,
) -> Drawings:
    pairs = paired(files, "YOLO", context, given=given)
    dataset = _only_dataset(name_files)
    lines = {position: _lines(file) for position, file in pairs.items()}
    stated = context.columns.get("yolo") or ("boxes" if dataset and dataset.has_keypoints else None)
    # The YAML file of a pose data set always has `kpt_shape`.
    may_be_pose = not dataset or dataset.file.suffix not in _YAML
    every = [line.numbers for each in lines.values() for line in each]
    cut = iter(shapes_in(every, stated, may_be_pose=may_be_pose))
    lines = {n: [replace(line, numbers=next(cut)) for line in each] for n, each in lines.items()}
    for line in (line for each in lines.values() for line in each):
        if not are_fractions(line.numbers):
            raise line.error(_LAYOUT)
    check_outlines((map(_polygon, each) for each in lines.values()), "The outlines in YOLO's files")
    drawings = {
        position: Drawing([_shape(line, dataset, context) for line in each], FRACTIONS)
        for position, each in lines.items()
    }
    if dataset:
        context.note(f"YOLO's classes are named by the {dataset.file.title}.")
        return drawings
    return _with_model_indices(drawings, items, context)


def _only_dataset(name_files: Sequence[AnnotationFile]) -> _Dataset | None:
    """Read the files of class names. Beside one with a usual name, another counts if it agrees."""
    files = sorted(name_files, key=_has_usual_name, reverse=True)[:10]
    datasets = [found for file in files if (found := _dataset(file))]
    for other in (each for each in datasets if each.names != datasets[0].names):
        if _has_usual_name(other.file) == _has_usual_name(datasets[0].file):
            raise UserError(
                f"{quoted(datasets[0].file.name)} and {quoted(other.file.name)} list other classes "
                "for the YOLO files; keep one."
            )
    agreeing = (each for each in datasets if each.names == datasets[0].names)
    return max(agreeing, key=lambda d: (d.has_keypoints, d.file.suffix in _YAML), default=None)


def _dataset(file: AnnotationFile) -> _Dataset | None:
    if len(data := file.read()) > _MAX_NAMES_BYTES:
        raise UserError(f"The {file.title} is too large to be a list of classes; remove it.")
    if file.suffix in _YAML and not _NAMES_KEY.search(data):
        return None
    try:
        with reporting_on(file.title):
            return _Dataset(file, names_in(data, file.name), bool(_KEYPOINTS_KEY.search(data)))
    except LabelError as error:
        problem = quoted(" ".join(str(error).split()))
        raise UserError(f"The {file.title} does not list YOLO's classes: {problem}.") from None


def _lines(file: AnnotationFile) -> list[_Line]:
    with reporting_on(file.title):
        texts = lines_of(decode(file.read()))
    lines = []
    for number, text in enumerate(texts, 1):
        if words := text.split():
            try:
                index, numbers = whole_number(words[0]), [float(word) for word in words[1:]]
            except ValueError:
                index, numbers = None, []
            lines.append(_Line(file, number, index or 0, numbers))
            if index is None or len(numbers) < 4:
                raise lines[-1].error(_LAYOUT)
    return lines


def _polygon(line: _Line) -> Numbers:
    """Give a line's corners in pixels of the grid, and none for a box."""
    return [number * _GRID for number in line.numbers] if len(line.numbers) > 4 else []


def _shape(line: _Line, dataset: _Dataset | None, context: Context) -> Shape:
    label, truth = str(line.index), None
    if dataset:
        if line.index >= len(dataset.names):
            raise line.error(f"there is no class {line.index} in the {dataset.file.title}")
        label = dataset.names[line.index]
        truth = context.classes.find(f"label:{label}")
    place = f"line {line.number} of {quoted(line.file.name)}"
    try:
        if not (polygon := _polygon(line)):
            edges = edges_of(line.numbers, "cxcywh")
            return Shape(fractional_box(*(min(max(e, 0), 1) for e in edges)), place, label, truth)
        xs, ys = line.numbers[::2], line.numbers[1::2]
        mask = Mask.of_polygons([polygon], (_GRID, _GRID))
        return Shape(fractional_box(min(xs), min(ys), max(xs), max(ys)), place, label, truth, mask)
    except UserError as error:
        raise line.error(error) from None


def _with_model_indices(drawings: Drawings, items: Sequence[Item], context: Context) -> Drawings:
    """Unnamed classes are the model's indices only if that gives each label a box of its class."""
    labelled = {n: d for n, d in drawings.items() if d.shapes and items[n].truth is not None}
    if not labelled or not all(
        any(shape.label == str(items[n].truth) for shape in drawing.shapes)
        for n, drawing in labelled.items()
    ):
        return drawings
    context.note(
        "YOLO's classes are taken as the model's indices, since they agree with the labels."
    )
    return {
        n: replace(drawing, shapes=[replace(s, truth=int(s.label)) for s in drawing.shapes])
        for n, drawing in drawings.items()
    }
