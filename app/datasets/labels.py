"""True classes, from a label file or from the names of folders."""

from collections.abc import Sequence

from gradsight.app.datasets.classes import CLASS_HEADINGS, ClassReader, Resolve, class_columns
from gradsight.app.datasets.columns import Sheet, read_sheet
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.matching import NameIndex, group_by_image
from gradsight.app.datasets.names import quoted, some
from gradsight.app.errors import UserError

_LEVELS = (-1, 0, 1, 2, 3)
"""Where class folders may be: next to the image, or at a fixed depth below the root."""


def truths_from_file(
    data: bytes, index: NameIndex, resolve: Resolve, warnings: list[str]
) -> dict[int, int]:
    """Each labelled item's class, by its position."""
    sheet = read_sheet(data, "labels file", index, CLASS_HEADINGS)
    reader = ClassReader(sheet, class_columns(sheet) or [_only_other_column(sheet)], resolve)
    groups = group_by_image(sheet.table, sheet.rows(), sheet.file_column, index, warnings)
    truths: dict[int, int] = {}
    for position, rows in groups.items():
        for row in rows:
            truth = reader.read(row)
            if truth is not None and truths.setdefault(position, truth) != truth:
                raise sheet.table.error(
                    row.line,
                    f"{quoted(index.items[position].name)} has another class on line "
                    f"{rows[0].line}; keep one row for each image",
                )
    warnings += reader.warnings()
    return truths


def _only_other_column(sheet: Sheet) -> int:
    filled = {column for row in sheet.rows() for column, cell in enumerate(row.cells) if cell}
    others = filled - {sheet.file_column}
    if len(others) != 1:
        raise UserError(
            "The labels file does not say which column holds the class; "
            "give it a header that has 'file' and 'label'."
        )
    return others.pop()


def truths_from_folders(
    items: Sequence[Item], resolve: Resolve, warnings: list[str]
) -> dict[int, int]:
    """Classes from the level of folders that names the most of them, if at least half of it does.

    So `train/cat/1.jpg` and `cat/images/1.jpg` both work, and one folder of many that happens to be
    called "castle" labels nothing.
    """
    paths = [item.name.split("/")[:-1] for item in items]
    levels = [
        {position: path[depth] for position, path in enumerate(paths) if len(path) > max(depth, 0)}
        for depth in _LEVELS
    ]
    readings = [(level, *_read_names(sorted(set(level.values())), resolve)) for level in levels]
    usable = [reading for reading in readings if len(reading[1]) >= max(len(reading[2]), 1)]
    if not usable:
        _, classes, refusals = readings[0]
        if len(classes) + len(refusals) > 1:
            warnings.append(f"The folders are not used as labels. {_first(refusals)}")
        return {}

    # Names outrank numbers, which may as well be folds or dates.
    level, classes, refusals = max(
        usable,
        key=lambda reading: (sum(not name.isdigit() for name in reading[1]), len(reading[1])),
    )
    if refusals:
        names = some([quoted(name) for name in refusals])
        warnings.append(f"Images in {names} have no label. {_first(refusals)}")
    if len(classes) == 1 or any(name.isdigit() for name in classes):
        examples = some([f"{quoted(name)} as class {index}" for name, index in classes.items()])
        warnings.append(f"Folder names were read as labels: {examples}.")
    return {position: classes[name] for position, name in level.items() if name in classes}


def _read_names(names: list[str], resolve: Resolve) -> tuple[dict[str, int], dict[str, str]]:
    """The names that are classes, and why the others are not. Gives up on a hopeless level."""
    classes: dict[str, int] = {}
    refusals: dict[str, str] = {}
    for name in names:
        try:
            classes[name] = resolve(name)
        except ValueError as error:
            refusals[name] = " ".join(str(error).split())[:400]
            if len(refusals) > len(classes) + 20:
                break
    return classes, refusals


def _first(refusals: dict[str, str]) -> str:
    name, reason = next(iter(refusals.items()))
    return f"Folder {quoted(name)}: {reason.rstrip('.')}."
