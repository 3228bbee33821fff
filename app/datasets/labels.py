"""Reads true classes from the columns of a table that a column map names."""

from gradsight.app.datasets.classes import ClassColumns, Classes, OneHotColumns, one_hot_columns
from gradsight.app.datasets.context import Context, IndexNote
from gradsight.app.datasets.names import quoted
from gradsight.app.datasets.roles import Columns
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.errors import UserError
from gradsight.models.remarks import Remark

Truths = dict[int, Classes]
"""Each labelled image's classes, by its position."""


def read_label_table(sheet: Sheet, columns: Columns, context: Context) -> Truths:
    """Read `image` and `label`. A `label` that is one of the one-hot columns stands for all."""
    image, label = sheet.named(columns["image"]), sheet.all_named(columns["label"])
    if image in label:
        raise UserError("columns gives one column as both the image and the label; name two.")
    one_hot = one_hot_columns(sheet, context.classes)
    one_hot.pop(image, None)
    reader: ClassColumns | OneHotColumns
    if label[0] in one_hot:
        reader = OneHotColumns(sheet, one_hot, context.classes)
    else:
        reader = ClassColumns(sheet, label, context.classes)

    groups = sheet.by_image(image, context)
    truths: Truths = {}
    for position, rows in groups.items():
        for row in rows:
            if (found := reader.read(row)) and truths.setdefault(position, found) != found:
                raise sheet.error(
                    row,
                    f"{quoted(context.index.names[position])} has another class on "
                    f"{sheet.place(rows[0])}; keep one row for each image",
                )
    reader.check_numbering()
    kind = IndexNote if reader.is_by_index else Remark
    context.remarks.extend(
        [kind.note(sheet.summary("Labels", columns, groups)), *reader.warnings()]
    )
    return truths
