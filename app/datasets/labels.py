"""True classes, from a table with a row for each image."""

from dataclasses import dataclass, replace

from gradsight.app.datasets import headings
from gradsight.app.datasets.classes import (
    ClassColumns,
    Classes,
    OneHotColumns,
    class_in_heading,
    holds_classes,
)
from gradsight.app.datasets.columns import image_columns, two_image_columns
from gradsight.app.datasets.context import Context, IndexNote
from gradsight.app.datasets.names import quoted
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.errors import UserError
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark

Truths = dict[int, Classes]
"""Each labelled image's classes, by its position."""
_Reader = ClassColumns | OneHotColumns


@dataclass(frozen=True)
class _Reading:
    truths: Truths
    remarks: list[Remark]


def truths_from_sheet(sheet: Sheet, context: Context, *, needs_heading: bool = False) -> Truths:
    """With `needs_heading`, a column is not taken for the class merely because it is the last."""
    label = sheet.named(context.columns["label"]) if "label" in context.columns else None
    if "image" in context.columns:
        images = [sheet.named(context.columns["image"])]
        if images == [label]:
            raise UserError("columns gives one column as both the image and the label; name two.")
    else:
        one_hot = OneHotColumns.of(sheet, context.classes, list(range(sheet.width)))
        taken = [*(one_hot.columns if one_hot else ()), *([] if label is None else [label])]
        images = image_columns(sheet, context, taken)

    readings, refusals = [], []
    for image in images:
        try:
            readings.append(_read(sheet, image, label, context, needs_heading))
        except UserError as error:
            refusals.append(error)
    # Of two columns, one is the image and the other its class, and often only one way round works.
    # With more, a mistake in the right column must not hand the choice to a wrong one.
    if not readings and len({str(error) for error in refusals}) == 1:
        raise refusals[0]
    if (
        not readings
        or (refusals and sheet.width > 2)
        or any(each.truths != readings[0].truths for each in readings)
    ):
        raise two_image_columns(sheet, images)
    context.remarks.extend(readings[0].remarks)
    return readings[0].truths


def headed_class_columns(sheet: Sheet, classes: Labels, free: list[int]) -> list[int]:
    """The columns whose headings say that they give the class, the most exact first."""

    def under(names: tuple[str, ...]) -> list[int]:
        return [
            column for column in map(sheet.find, names) if column in free and column is not None
        ]

    loose = under(headings.LOOSE_CLASS)
    return under(headings.CLASS) or [
        column for column in loose if holds_classes(sheet, column, classes, as_names=False)
    ]


def columns_of_classes(sheet: Sheet, classes: Labels, free: list[int]) -> list[int]:
    """The columns whose values say that they give the class."""
    return [
        column
        for column in free
        if not headings.PREDICTION.search(heading := sheet.headings[column])
        if holds_classes(sheet, column, classes, as_names=heading not in headings.LIKELY_CLASS)
    ]


def _read(
    sheet: Sheet, image: int, label: int | None, context: Context, needs_heading: bool
) -> _Reading:
    context = replace(context, remarks=[])
    groups = sheet.by_image(image, context)
    reader, *rivals = _readers(sheet, image, label, context, needs_heading)
    truths: Truths = {}
    for position, rows in groups.items():
        for row in rows:
            found = reader.read(row)
            for rival in rivals:
                if set(rival.read(row)) != set(found):
                    options = (sheet.option("label", each.columns[0]) for each in (reader, rival))
                    raise sheet.error(
                        row,
                        f"the class could be in {reader} or in {rival}, and they disagree; set "
                        f"columns to {' or '.join(options)}",
                    )
            if found and truths.setdefault(position, found) != found:
                raise sheet.error(
                    row,
                    f"{quoted(context.index.names[position])} has another class on "
                    f"{sheet.place(rows[0])}; keep one row for each image",
                )
    reader.check_numbering()
    first = reader.columns[0]
    is_a_guess = label is None and sheet.headings[first] not in headings.ANY_CLASS
    if is_a_guess and sheet.header and isinstance(reader, ClassColumns):
        context.warn(
            f"In the {sheet.title}, {reader} was taken for the class, though it is not a usual "
            f"heading; set columns to {sheet.option('label', first)} to confirm that."
        )
    note = sheet.note("Labels", groups, image, f"the class in {reader}")
    note = IndexNote.note(note) if reader.is_by_index else note
    return _Reading(truths, [note, *context.remarks, *reader.warnings()])


def _readers(
    sheet: Sheet, image: int, label: int | None, context: Context, needs_heading: bool
) -> list[_Reader]:
    """Each way to read the class that the evidence allows. They have to agree."""
    classes = context.classes
    free = [column for column in range(sheet.width) if column != image and sheet.values[column]]
    one_hot = OneHotColumns.of(sheet, classes, free)
    if label is not None:
        if one_hot and label in one_hot.columns:
            return [one_hot]
        return [ClassColumns(sheet, [label], classes)]

    readers: list[_Reader] = []
    if headed := headed_class_columns(
        sheet, classes, [n for n in range(sheet.width) if n != image]
    ):
        readers.append(ClassColumns(sheet, headed, classes))
        if sheet.headings[headed[0]] in headings.CLASS or any(
            holds_classes(sheet, column, classes, as_names=True) for column in headed
        ):
            return readers
    others = columns_of_classes(sheet, classes, [n for n in free if n not in headed])
    readers += [ClassColumns(sheet, [column], classes) for column in others]
    readers += [one_hot] if one_hot else []
    return readers or [
        ClassColumns(sheet, [_last_left(sheet, free, classes, needs_heading)], classes)
    ]


def _last_left(sheet: Sheet, free: list[int], classes: Labels, needs_heading: bool) -> int:
    """The only column that can hold the class, whose values may be indices or unknown names."""
    if len(free) > 1:
        free = [n for n in free if sheet.headings[n] in headings.ANY_CLASS] or [
            n for n in free if headings.claim(sheet.headings[n]) != headings.Claim.ROW_NUMBER
        ]
    if len(free) == 1:
        written = sheet.header[free[0]] if sheet.header else ""
        # Under a class's name, numbers are counts or probabilities. Under "index" they count rows.
        misleading = not written.isdigit() and (
            class_in_heading(written, classes) is not None
            or (
                sheet.header
                and headings.claim(sheet.headings[free[0]]) == headings.Claim.ROW_NUMBER
            )
        )
        if sheet.headings[free[0]] in headings.ANY_CLASS or not (misleading or needs_heading):
            return free[0]
    options = " or ".join(sheet.option("label", column) for column in free[:3]) or "label=HEADING"
    raise UserError(
        f"The {sheet.title} does not say which column holds the class; head it 'label', or set "
        f"columns to {options}."
    )
