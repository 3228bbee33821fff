"""True classes, from a CSV file with a row for each image."""

from gradsight.app.datasets.classes import CLASS_HEADINGS, ClassReader, Resolve, class_columns
from gradsight.app.datasets.columns import Sheet, read_sheet
from gradsight.app.datasets.matching import NameIndex, group_by_image
from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError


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
