"""Labels and boxes from the files that lie among a batch's images.

Nobody has said what these files are, and a table of predictions looks just like one of labels. So a
file is used only if its name says what it is, and one that cannot be used never stops the run.

Tables that are named for labels, boxes or annotations come first, and several have to agree. One
that is named after a split, `metadata` or `data` counts only if there is none of those, and its
columns show what it is. Masks come before any other boxes.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from gradsight.app.datasets.boxes.coco import is_coco
from gradsight.app.datasets.boxes.layout import box_columns
from gradsight.app.datasets.boxes.shapes import Drawings
from gradsight.app.datasets.boxes.yolo import is_name_file
from gradsight.app.datasets.context import Context, IndexNote
from gradsight.app.datasets.files import AnnotationFile
from gradsight.app.datasets.formats import (
    MAX_TABLES,
    Files,
    boxes_in,
    format_of,
    merged,
    parsed,
    read_each_image,
    sheet_of,
)
from gradsight.app.datasets.headings import PREDICTION, Claim, claim
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.labels import Truths, read_label_table
from gradsight.app.datasets.matching import NameIndex
from gradsight.app.datasets.names import may_be_in, quoted, some_named, splits_in
from gradsight.app.datasets.own_output import is_index_of_maps
from gradsight.app.datasets.proposal import propose_labels
from gradsight.app.datasets.shards import read_class_files, read_json_labels
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.errors import UserError
from gradsight.app.imaging.formats import has_image_suffix
from gradsight.models.errors import LabelError
from gradsight.models.labels import Labels
from gradsight.models.labels.files import names_in
from gradsight.models.remarks import Remark
from gradsight.models.tables import TableError, decode, whole_number

_Value = TypeVar("_Value")
_SAYS_LABELS = re.compile(r"label|truth|classes|(?<![a-z])gt(?![a-z])")
_SAYS_BOXES = re.compile(r"box|instances|coco")
_SAYS_CLASSES = re.compile(r"label|class|categor|cat_?to|names")
_SAYS_EITHER = re.compile(r"annot")
_SAYS_DATA = re.compile(r"meta|^data|dataset|target")
# Gradsight's own results, which may have been written into the folder, and other bookkeeping.
_IGNORED = re.compile(
    r"(.*/)?((?![^/]*(label|truth|annot|box))"
    r"(results[^/]*\.(csv|jsonl)|cues[^/]*\.csv|(audit|discovery|whatif)[^/]*\.json)"
    r"|(readme|licen)[^/]*|imagesets/.*)",
    re.IGNORECASE,
)
# JSON's keys, XML's elements and text's runs of numbers, as annotation tools write them.
_ANNOTATION = re.compile(
    rb'"(shapes|objects|annotations?|labels?|cls|class\w{0,5}|categor\w{1,4}|b?box\w{0,2})"\s*:'
    rb"|<(object|box|polygon|label)[ >]|(?<![\w.])([0-9]{1,9}(\.[0-9]+)?[ ,\t]+){3}[0-9]"
)
_SAMPLE = 100
_WORD = re.compile(r"[^\s\"'<>,;:=|\[\]{}()]+")


@dataclass(frozen=True)
class _Table:
    """A sidecar that is about many images. `context` has those that it can be about."""

    file: AnnotationFile
    content: object
    context: Context

    @cached_property
    def sheet(self) -> Sheet:
        return sheet_of(self.content, self.file.title, self.context)

    @property
    def has_boxes(self) -> bool:
        with suppress(UserError):
            return is_coco(self.content) or any(box_columns(self.sheet, self.context.columns))
        return False

    @property
    def names_images(self) -> bool:
        """Whether it says something of the images, unlike a list of them or of classes."""
        if not isinstance(self.content, str) and _mentions_images(self.file, self.context):
            return True
        with suppress(UserError):
            return any(
                self.context.index.find(cell)[0]
                for heading, values in zip(self.sheet.headings, self.sheet.values, strict=True)
                for cell in values
                if whole_number(cell) is None
                or not self.sheet.header
                or claim(heading) > Claim.UNKNOWN
            )
        return is_coco(self.content)


@dataclass
class Sidecars:
    context: Context
    files: Files
    _tables: list[_Table] | None = None
    _of_other_splits: list[AnnotationFile] = field(default_factory=list)
    _unread: list[AnnotationFile] = field(default_factory=list)
    _warnings: dict[str, str] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)  #: The names of the files that were read.

    @classmethod
    def of(
        cls, sidecars: Sequence[AnnotationFile], masks: list[AnnotationFile], context: Context
    ) -> "Sidecars":
        """Sort the files by their names. None is parsed until its labels or boxes are wanted."""
        found = cls(context, Files(list, {"mask": masks}))
        stems = {name.rpartition("/")[2].rsplit(".", 1)[0] for name in context.index.names.values()}
        for file in sidecars:
            if is_name_file(file):
                found.files["class names"].append(file)
            elif file.suffix == ".cls":
                found.files["WebDataset"].append(file)
            elif file.suffix == ".xml":
                found.files["Pascal VOC"].append(file)
            elif file.suffix == ".txt" and (file.stem in stems or context.index.find(file.stem)[0]):
                found.files["YOLO"].append(file)
            elif _IGNORED.fullmatch(file.name) or is_index_of_maps(file):
                continue
            elif file.suffix in (".yaml", ".yml") or (file.stem in stems and _rank(file) > 0):
                found._unread.append(file)
            else:
                found.files["table"].append(file)
        return found

    def labels(self) -> Truths:
        truths = self._from_tables(_labels_in)
        if not truths and (files := self.files["WebDataset"]):
            with self._attempt("The .cls files", "WebDataset") as context:
                truths = read_class_files(files, context)
        elif not truths:
            with self._attempt("The .json files", "WebDataset") as context:
                if truths := read_json_labels(self._unread, context):
                    self._unread = [file for file in self._unread if file.suffix != ".json"]
        return truths

    def sheets(self) -> dict[str, tuple[Sheet, Context]]:
        """Give each table with a header that is about the images, by its file's name."""
        found = {}
        for table in self._read_tables():
            with suppress(UserError):
                if not is_coco(table.content) and table.names_images and table.sheet.header:
                    found[table.file.name] = table.sheet, table.context
        return found

    def boxes(self, items: Sequence[Item]) -> Drawings:
        """From the first format that the batch has. Masks are the most exact."""
        drawings: Drawings = {}
        for kind in ("mask", "table", "Pascal VOC", "YOLO"):
            files = self.files[kind]
            if kind == "table":
                drawings = self._from_tables(_boxes_in)
            elif files:
                with self._attempt(f"The {kind} files", kind) as context:
                    if any(_is_in_format(file, kind) for file in files[:_SAMPLE]):
                        drawings = read_each_image(self.files, kind, items, context, given=False)
                    else:
                        self._unread += files
            if drawings:
                break
        return drawings

    def warnings(self, *, has_labels: bool, has_boxes: bool) -> list[Remark]:
        """What could not be used and why, and which other tables are about these images."""
        failed = [text for name, text in self._warnings.items() if name not in self.used]
        warnings = list(map(Remark.warning, failed[:3]))
        if failed[3:]:
            warnings.append(Remark.warning(f"{len(failed) - 3} more files could not be used."))
        missed = [f for f in self._unread[:_SAMPLE] if _looks_like_annotation(f, self.context)]
        if not (has_labels or self.used):
            missed += self._of_other_splits
        spare: list[AnnotationFile] = []
        for table in self._tables or ():
            if table.file.name not in self.used | self._warnings.keys() and table.names_images:
                is_spare = has_boxes if table.has_boxes else has_labels
                (spare if is_spare else missed).append(table.file)
        if missed:
            warnings.append(
                Remark.warning(
                    f"The batch has files that were not used: {some_named(missed)}. If they hold "
                    "its true classes or boxes, give them as labels or as boxes, in a table, COCO, "
                    "Pascal VOC or YOLO."
                )
            )
        if spare:
            warnings.append(
                Remark.note(f"Other tables about the images are not used: {some_named(spare)}.")
            )
        return warnings

    def renumbered(self, truths: Truths) -> Truths:
        """Settle whether labels that are only numbers follow the model or a list of classes.

        A data set that lists its classes may well number its labels by that list.
        """
        classes, stated = self.context.classes, self.context.columns.get("numbers")
        if stated == "model" or not any(isinstance(r, IndexNote) for r in self.context.remarks):
            return truths
        numbers = sorted({number for each in truths.values() for number in each})
        lists = [f for f in self.files["table"] if _SAYS_CLASSES.search(f.stem.lower())]
        for file in (self.files["class names"] + lists)[:MAX_TABLES]:
            listed = _listed_classes(file, classes)
            if not numbers or numbers[-1] >= len(listed):
                continue
            if stated:
                self.context.note(f"The labels' numbers follow the {file.title}.")
                return {n: tuple(listed[number] for number in each) for n, each in truths.items()}
            if differing := [number for number in numbers if listed[number] != number]:
                number = differing[0]
                raise UserError(
                    f"The label {number} is {quoted(classes[number])} to the model, but "
                    f"{quoted(classes[listed[number]])} in the {file.title}; set columns to "
                    "numbers=list or numbers=model."
                )
        if stated:
            raise UserError(
                "columns has numbers=list, but no file among the images lists the labels' classes "
                "by the model's names; add a classes.txt."
            )
        return truths

    def _from_tables(
        self, read: Callable[[_Table, Context], dict[int, _Value]]
    ) -> dict[int, _Value]:
        """What the best-named tables say. `train.csv` counts only where no `labels.csv` does."""
        for rank in (0, 1):
            parts, notes = {}, []
            for table in (each for each in self._read_tables() if _rank(each.file) == rank):
                context = replace(table.context, remarks=[])
                try:
                    if part := read(table, context):
                        parts[table.file] = part
                        notes += context.remarks
                except UserError as error:
                    if rank == 0 or table.names_images:
                        self._warn(table.file.name, f"The {table.file.title}", error)
            whole: dict[int, _Value] = {}
            with self._attempt("The batch's tables", "tables") as context:
                whole = merged({file.title: part for file, part in parts.items()}, context)
                context.remarks.extend(notes)
                self.used |= {file.name for file in parts}
            if parts:
                return whole
        return {}

    def _read_tables(self) -> list[_Table]:
        if self._tables is None:
            self._tables = []
            files = sorted(self.files["table"], key=_rank)
            if len(files) > MAX_TABLES and _rank(files[MAX_TABLES]) == 0:
                problem = UserError(f"There are more than {MAX_TABLES}; join them into one.")
                self._warn("tables", "The batch's label files", problem)
                return []
            for file in files[:MAX_TABLES]:
                try:
                    if context := self._context_for(file):
                        self._tables.append(_Table(file, parsed(file, file.title), context))
                    elif _rank(file) < 2:
                        self._of_other_splits.append(file)
                except UserError as error:
                    if _rank(file) < 2:
                        self._warn(file.name, f"The {file.title}", error)
        return self._tables

    def _context_for(self, file: AnnotationFile) -> Context | None:
        """A file is about the images in its folder, if it has any, and never about another split's.

        Kaggle's `train.csv` has ids from 0, and so do the images in its `test` folder.
        """
        names = self.context.index.names
        folder = file.name[: file.name.rfind("/") + 1]
        below = {n: name[len(folder) :] for n, name in names.items() if name.startswith(folder)}
        chosen = below or dict(names)
        if splits := splits_in(file.stem) or (set() if below else splits_in(folder)):
            chosen = {n: name for n, name in chosen.items() if may_be_in(splits, name)}
        if not chosen:
            return None
        return self.context if chosen == names else replace(self.context, index=NameIndex(chosen))

    @contextmanager
    def _attempt(self, subject: str, key: str) -> Iterator[Context]:
        """A context whose remarks count only if the block succeeds. A refusal becomes a warning."""
        context = replace(self.context, remarks=[])
        try:
            yield context
        except UserError as error:
            self._warn(key, subject, error)
        else:
            self.context.remarks.extend(context.remarks)

    def _warn(self, key: str, subject: str, error: UserError) -> None:
        self._warnings.setdefault(key, f"{subject} among the images could not be used. {error}")


def _labels_in(table: _Table, context: Context) -> Truths:
    name = table.file.stem.lower()
    says_labels = bool(_SAYS_LABELS.search(name))
    if is_coco(table.content) or (_SAYS_BOXES.search(name) and not says_labels):
        return {}
    is_named = says_labels or "label" in context.columns
    if _lists_classes(table) or (table.has_boxes and not is_named):
        return {}
    columns = propose_labels(table.sheet, context, needs_heading=not is_named)
    return read_label_table(table.sheet, columns, context)


def _boxes_in(table: _Table, context: Context) -> Drawings:
    if table.has_boxes or _SAYS_BOXES.search(table.file.stem.lower()):
        return boxes_in(table.content, table.file.title, context)
    return {}


def _rank(file: AnnotationFile) -> int:
    """0 for a name that says labels or boxes, 1 for one that may, and 2 for any other."""
    name = file.stem.lower()
    if PREDICTION.search(name):
        return 2
    if any(pattern.search(name) for pattern in (_SAYS_LABELS, _SAYS_BOXES, _SAYS_EITHER)):
        return 0
    return 1 if splits_in(file.stem) or _SAYS_DATA.search(name) else 2


def _is_in_format(file: AnnotationFile, kind: str) -> bool:
    """Text beside an image may also be a caption, and XML a camera's."""
    with suppress(UserError):
        data = file.read()
        is_other_xml = kind == "Pascal VOC" and b"<annotation" not in data.replace(b"\0", b"")
        return bool(data.strip()) and format_of(file) == kind and not is_other_xml
    return kind != "YOLO"


def _listed_classes(file: AnnotationFile, classes: Labels) -> list[int]:
    """The model's index for each name, if the file is a list of the model's classes."""
    try:
        is_short = len(data := file.read()) <= 200 * len(classes) + 1000
        names = names_in(data, file.name) if is_short else []
    except (UserError, LabelError, TableError, ValueError):
        return []
    found = [index for name in names if (index := classes.find(f"label:{name}")) is not None]
    return found if len(set(found)) == len(names) else []


def _lists_classes(table: _Table) -> bool:
    """Whether it lists the model's classes. `0 cat` must not make a cat of `0.jpg`."""
    classes = table.context.classes
    is_records = isinstance(table.content, list) and any(isinstance(e, dict) for e in table.content)
    if is_records or 2 * len(_listed_classes(table.file, classes)) <= len(classes):
        return False
    with suppress(UserError):
        if table.sheet.delimiter and Claim.IMAGE in map(claim, table.sheet.headings):
            return False
    if table.context.index.find("0")[0] and table.names_images:
        raise UserError(
            "It may number the classes or the images; if the images, give it as labels."
        )
    return True


def _mentions_images(file: AnnotationFile, context: Context) -> bool:
    """Tell whether an image's name occurs near the start of a file, whatever its format."""
    with suppress(UserError, TableError):
        words = set(_WORD.findall(decode(file.read())[:200_000]))
        names = (word for word in words if whole_number(word) is None)
        return any(
            has_image_suffix(name) or (context.index.find(name)[0] and not _is_class(name, context))
            for name in names
        )
    return False


def _is_class(text: str, context: Context) -> bool:
    return context.classes.find(text) is not None


def _looks_like_annotation(file: AnnotationFile, context: Context) -> bool:
    """Tell an annotation in a format that is not read from a caption, or a camera's data."""
    if file.suffix in (".yaml", ".yml"):
        return _rank(file) == 0 and _mentions_images(file, context)
    with suppress(UserError, TableError):
        data = file.read()
        is_a_class = len(data) < 200 and _is_class(decode(data), context)
        return is_a_class or _ANNOTATION.search(data[:100_000]) is not None
    return False
