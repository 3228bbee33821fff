"""Tells the formats of label and box files apart, and hands each to its reader."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, TypeVar

from gradsight.app.datasets.archive import annotation_files
from gradsight.app.datasets.boxes.coco import is_coco, read_coco, read_coco_boxes
from gradsight.app.datasets.boxes.layout import HEADINGS, propose_boxes
from gradsight.app.datasets.boxes.pictures import read_masks
from gradsight.app.datasets.boxes.shapes import Drawings, truths_of
from gradsight.app.datasets.boxes.table import read_box_table
from gradsight.app.datasets.boxes.voc import read_voc
from gradsight.app.datasets.boxes.yolo import is_name_file, is_yolo, read_yolo
from gradsight.app.datasets.context import Context, reporting_on
from gradsight.app.datasets.entries import is_archive
from gradsight.app.datasets.fiftyone import as_records, is_fiftyone
from gradsight.app.datasets.files import AnnotationFile, is_sidecar
from gradsight.app.datasets.input_columns import input_columns
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.label_studio import is_label_studio, label_studio_records
from gradsight.app.datasets.labels import Truths, read_label_table
from gradsight.app.datasets.names import quoted, some
from gradsight.app.datasets.nesting import naming_nesting
from gradsight.app.datasets.proposal import propose_labels
from gradsight.app.datasets.shards import read_class_files
from gradsight.app.datasets.sheet import Sheet, read_sheet
from gradsight.app.errors import UserError
from gradsight.app.imaging.formats import has_image_signature, has_image_suffix
from gradsight.app.stores.sources import read_ahead
from gradsight.models.tables import decode, parse

Format = Literal["table", "Pascal VOC", "YOLO", "mask", "WebDataset", "class names"]
#: A "table" is any one file that is about many images, COCO's included.
Files = defaultdict[Format, list[AnnotationFile]]
_Value = TypeVar("_Value")
MAX_TABLES = 20
_PER_IMAGE: dict[str, Format] = {".xml": "Pascal VOC", ".png": "mask", ".cls": "WebDataset"}


def read_each_image(
    files: Files, kind: Format, items: Sequence[Item], context: Context, *, given: bool
) -> Drawings:
    """Read the objects in a format that has a file for each image."""
    read_ahead(file.content for file in files[kind])
    if kind == "YOLO":
        return read_yolo(files[kind], files["class names"], items, context, given=given)
    return (read_voc if kind == "Pascal VOC" else read_masks)(files[kind], context, given=given)


def read_labels(
    given: Sequence[AnnotationFile], near: Files, items: Sequence[Item], context: Context
) -> Truths:
    """`near` are the batch's sidecars, which may have the names of YOLO's classes."""
    files, kind = _sorted(given, near, "labels")
    if kind == "mask":
        raise UserError("The labels are masks, which name no class; give them as boxes.")
    if kind == "WebDataset":
        return read_class_files(files[kind], context)
    if kind != "table":
        return truths_of(read_each_image(files, kind, items, context, given=True))
    tables = _parsed_tables(files, "labels")
    return merged({title: labels_in(each, title, context) for title, each in tables}, context)


def read_boxes(
    given: Sequence[AnnotationFile], near: Files, items: Sequence[Item], context: Context
) -> Drawings:
    files, kind = _sorted(given, near, "boxes")
    if kind == "WebDataset":
        raise UserError("The boxes are .cls files, which have only classes; give them as labels.")
    if kind != "table":
        return read_each_image(files, kind, items, context, given=True)
    tables = _parsed_tables(files, "boxes")
    return merged({title: boxes_in(each, title, context) for title, each in tables}, context)


def tables_among(labels: Sequence[AnnotationFile]) -> list[AnnotationFile]:
    """Give those of the label files that have columns."""
    files, kind = _sorted(labels, Files(list), "labels")
    tables = files[kind] if kind == "table" else []
    return [file for file in tables if not is_coco(parsed(file, file.title))]


def labels_in(content: object, title: str, context: Context) -> Truths:
    if is_coco(content):
        return truths_of(read_coco(content, title, context))
    with naming_nesting(content, title):
        sheet = sheet_of(content, title, context)
        inputs = sum(map(len, input_columns(sheet, context).values()))
        if inputs and sheet.width == inputs + 1:  # It has only the images and their inputs.
            return {}
        return read_label_table(sheet, propose_labels(sheet, context), context)


def boxes_in(content: object, title: str, context: Context) -> Drawings:
    if is_coco(content):
        return read_coco_boxes(content, title, context)
    with naming_nesting(content, title):
        sheet = sheet_of(content, title, context)
        return read_box_table(sheet, propose_boxes(sheet, context), context)


def parsed(file: AnnotationFile, title: str) -> object:
    """Give a table's text, or its content if it is JSON."""
    with reporting_on(title):
        content = parse(file.read(), file.name)
    if is_label_studio(content):
        return label_studio_records(content, title)
    return as_records(content, title) if is_fiftyone(content) else content


def sheet_of(content: object, title: str, context: Context) -> Sheet:
    return read_sheet(content, title, context, HEADINGS)


def merged(parts: dict[str, dict[int, _Value]], context: Context) -> dict[int, _Value]:
    """What several files, by their titles, say of the images. They must not contradict."""
    whole: dict[int, _Value] = {}
    for title, part in parts.items():
        for position, value in part.items():
            if whole.setdefault(position, value) != value:
                other = next(each for each in parts if position in parts[each])
                raise UserError(
                    f"The {other} and the {title} disagree about "
                    f"{quoted(context.index.names[position])}; give the right one by itself."
                )
    return whole


def format_of(file: AnnotationFile) -> Format:
    """By the content, since an upload may have no name."""
    data = file.read()
    if has_image_signature(data):
        return "mask"
    if file.suffix == ".cls":
        return "WebDataset"
    if data.startswith(b"<"):  # XML may declare any encoding.
        return "Pascal VOC"
    with reporting_on(file.title):
        text = decode(data)
    if text.lstrip().startswith("<"):
        return "Pascal VOC"
    return "YOLO" if is_yolo(text) or (file.suffix == ".txt" and not text.strip()) else "table"


def annotations_among(files: Sequence[AnnotationFile]) -> list[AnnotationFile]:
    """Pick the labels, boxes or masks from a folder or an archive that may hold photos too."""
    found = [file for file in files if is_sidecar(file.name) or file.suffix == ".png"]
    if all(_is_readme(file) or is_name_file(file) for file in found):
        found += [file for file in files if has_image_suffix(file.name)]
    return found


def _is_readme(file: AnnotationFile) -> bool:
    return file.stem.lower().startswith(("readme", "licen"))


def _sorted(given: Sequence[AnnotationFile], near: Files, noun: str) -> tuple[Files, Format]:
    """The files by format, and the one format that they are in."""
    if len(given) == 1 and is_archive(data := given[0].read()):
        given = annotations_among(annotation_files(data))
    files = Files(list)
    for file in given:
        if len(given) > 1 and is_name_file(file):
            files["class names"].append(file)
        elif len(given) == 1 or not _is_readme(file):
            by_suffix = _PER_IMAGE.get(file.suffix) if len(given) > 1 else None
            files[by_suffix or format_of(file)].append(file)
    kinds = [kind for kind in files if kind != "class names"]
    # A YOLO export has lists of its images beside the labels, and may have the images too.
    kinds = [kind for kind in kinds if kind in ("YOLO", "Pascal VOC", "WebDataset")] or kinds
    if len(kinds) != 1 or (kinds == ["table"] and len(files["table"]) > MAX_TABLES):
        examples = some([f"{kind} ({quoted(files[kind][0].name)})" for kind in kinds])
        raise UserError(
            f"The {noun} are in {examples or 'no known format'}; give up to {MAX_TABLES} tables or "
            "COCO files, or else files of Pascal VOC, of YOLO or of masks alone."
        )
    files["class names"] = files["class names"] or near["class names"]
    return files, kinds[0]


def _parsed_tables(files: Files, noun: str) -> Iterator[tuple[str, object]]:
    """Yield each table's title and content."""
    for file in (tables := files["table"]):
        title = f"{noun} file" if len(tables) == 1 else file.title
        yield title, parsed(file, title)
