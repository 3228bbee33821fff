"""Proposes which columns of a table hold the images and their classes.

A wrong choice puts every label on another image, and looks fine. The danger is numbers: row
numbers, classes and ages all fit `3.jpg`. So a column of numbers needs its heading's support.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

from gradsight.app.datasets import headings
from gradsight.app.datasets.classes import class_in_heading, classes_in, one_hot_columns
from gradsight.app.datasets.context import Context
from gradsight.app.datasets.headings import Claim, claim
from gradsight.app.datasets.input_columns import input_columns
from gradsight.app.datasets.names import quoted
from gradsight.app.datasets.roles import Columns
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.errors import UserError
from gradsight.app.imaging.formats import has_image_suffix
from gradsight.models.labels import Labels
from gradsight.models.tables import whole_number

_SAMPLE = 2000


def propose_labels(sheet: Sheet, context: Context, *, needs_heading: bool = False) -> Columns:
    """Fill in the `image` and `label` that the user has not named, or refuse with the choices.

    With `needs_heading`, a column is not taken for the class merely because it is the last.
    """
    given = context.columns
    one_hot = list(one_hot_columns(sheet, context.classes))
    label = sheet.all_named(given["label"]) if "label" in given else []
    inputs = [column for each in input_columns(sheet, context).values() for column in each]
    if "image" in given:
        image = sheet.named(given["image"])
    else:
        image = image_column(sheet, context, [*one_hot, *label, *inputs])
    if not label:
        free = [n for n in range(sheet.width) if n != image and n not in inputs]
        label = _label_columns(sheet, context.classes, free, one_hot, needs_heading)
        is_usual = sheet.headings[label[0]] in headings.ANY_CLASS or label[0] in one_hot
        if sheet.header and not is_usual:
            context.warn(
                f"In the {sheet.title}, {sheet.shown(label[0])} was taken for the class, though it "
                f"is not a usual heading; set columns to {sheet.option('label', label[0])} to "
                "confirm that."
            )
    return {"image": sheet.name_of(image), "label": sheet.name_of(*label)}


@dataclass(frozen=True)
class _Evidence:
    column: int
    claim: Claim
    images: int  #: How many of its values fit an image.
    by_name: bool  #: Whether one of those is neither a number nor a class.
    may_count_rows: bool = False  #: An id or index that runs 1, 2, 3 down the rows.
    is_unique: bool = False

    def outweighs(self, other: "_Evidence") -> bool:
        """Tell whether it is better in one respect and worse in none."""
        if self.by_name != other.by_name:
            return self.by_name and self.claim >= other.claim
        if self.claim == other.claim:
            return self.by_name and self.images > 2 * other.images
        # Row numbers fit every image of a numbered batch, so their many fits prove nothing.
        if other.claim == Claim.ROW_NUMBER:
            return self.claim >= Claim.OTHER_ID
        if self.may_count_rows and other.is_unique and other.images >= self.images:
            return False
        # An unknown heading may be "image" in another language, or it may be "age".
        return self.claim >= max(other.claim, Claim.ID) and 2 * self.images >= other.images


def image_column(
    sheet: Sheet, context: Context, taken: Collection[int], role: str = "image"
) -> int:
    """Find the one column that names the images, among those that are not `taken`."""
    weighed = [_weigh(sheet, n, context) for n in range(sheet.width) if n not in taken]
    if not weighed:
        raise UserError(f"The {sheet.title} has no column for the images' names; add one.")
    fitting = [each for each in weighed if each.images]
    if not fitting:  # The column that looks most like names is the one to complain about.
        return max(weighed, key=lambda e: (_has_suffixes(sheet, e.column), e.claim)).column
    best = [each for each in fitting if not any(other.outweighs(each) for other in fitting)]
    if len(best) == sheet.width == 2:  # The other column has to hold the classes.
        best = [e for e in best if _all_classes(sheet, 1 - e.column, context.classes)] or best
    chosen, *rivals = best
    find = context.index.find
    for rival in rivals:
        if any(find(r.cell(chosen.column))[0] != find(r.cell(rival.column))[0] for r in sheet.rows):
            raise UserError(
                f"In the {sheet.title}, both {sheet.shown(chosen.column)} and "
                f"{sheet.shown(rival.column)} could name the images, and they disagree; set "
                f"columns to {sheet.option(role, chosen.column)} or "
                f"{sheet.option(role, rival.column)}."
            )
    if not rivals and not chosen.by_name:
        _check_numbers(sheet, chosen, [e for e in weighed if not e.images], context, role)
    return chosen.column


def class_columns(sheet: Sheet, classes: Labels, free: list[int]) -> list[list[int]]:
    """Give each way in which headings and values say that the `free` columns hold the class."""

    def under(names: tuple[str, ...]) -> list[int]:
        return [n for n in map(sheet.find, names) if n is not None and n in free]

    def holds_classes(column: int, *, as_names: bool) -> bool:
        """Nearly any small number is an index, so only a heading lets numbers count."""
        values = (v for v in sheet.values[column] if not as_names or any(map(str.isalpha, v)))
        return any(classes_in(value, classes) for value in islice(values, 1000))

    if exact := under(headings.CLASS):
        return [exact]
    loose = [n for n in under(headings.LOOSE_CLASS) if holds_classes(n, as_names=False)]
    if any(holds_classes(n, as_names=True) for n in loose):
        return [loose]
    others = [
        [n]
        for n in free
        if n not in loose and not headings.PREDICTION.search(sheet.headings[n])
        if holds_classes(n, as_names=sheet.headings[n] not in headings.LIKELY_CLASS)
    ]
    if loose and len(others) == 1:  # The reader checks the indices against the names.
        return [loose + others[0]]
    return [loose, *others] if loose else others


def _label_columns(
    sheet: Sheet, classes: Labels, free: list[int], one_hot: list[int], needs_heading: bool
) -> list[int]:
    ways = class_columns(sheet, classes, free)
    if one_hot and not (ways and sheet.headings[ways[0][0]] in headings.CLASS):
        ways.append(one_hot[:1])
    if len(ways) == 1:
        return ways[0]
    left = [n for n in free if sheet.values[n]]
    usual = [n for n in left if sheet.headings[n] in headings.ANY_CLASS]
    if sheet.header:
        # Under a class's name, numbers are counts or probabilities. Under "index" they count rows.
        left = [n for n in left if claim(sheet.headings[n]) != Claim.ROW_NUMBER]
        needs_heading |= any(class_in_heading(sheet.header[n], classes) is not None for n in left)
    if not ways and len(last := usual if usual or needs_heading else left) == 1:
        return last
    choices = [way[0] for way in ways] or left or free
    options = " or ".join(sheet.option("label", n) for n in choices[:3]) or "label=HEADING"
    raise UserError(
        f"The {sheet.title} does not say which column holds the class; head it 'label', or set "
        f"columns to {options}."
    )


def _weigh(sheet: Sheet, column: int, context: Context) -> _Evidence:
    values, heading = sheet.values[column], sheet.headings[column]
    if heading in headings.ANY_CLASS:  # What fits there is a class, unless it has a suffix.
        values = [cell for cell in values if has_image_suffix(cell)]
    # A sample settles a column that often fits. A small batch's few rows need the whole column.
    for step in (len(values) // _SAMPLE + 1, 1):
        fitting = [cell for cell in values[::step] if context.index.find(cell)[0]]
        if step == 1 or len(fitting) >= _SAMPLE // 10:
            break
    by_name = any(whole_number(c) is None and context.classes.find(c) is None for c in fitting)
    if by_name:  # A name fits an image by no accident, so it is as good as the heading "id".
        return _Evidence(column, max(claim(heading), Claim.ID), len(fitting) * step, True)
    is_counter = heading == "id" or heading.endswith(("index", "idx"))
    # Beside a single other column it must be the image, since that one is needed for the class.
    may_count_rows = is_counter and sheet.width > 2 and len(values) > 2 and _counts_rows(values)
    is_unique = len(values) == len(sheet.rows)
    return _Evidence(column, claim(heading), len(fitting) * step, False, may_count_rows, is_unique)


def _counts_rows(values: list[str]) -> bool:
    return any(all(cell == str(n) for n, cell in enumerate(values, first)) for first in (0, 1))


def _check_numbers(
    sheet: Sheet, chosen: _Evidence, unfit: list[_Evidence], context: Context, role: str
) -> None:
    """Refuse numbers that fit the images if another column, which does not, looks like the ids."""
    counts_rows = chosen.claim < Claim.ID and _counts_rows(sheet.values[chosen.column])
    for other in unfit:
        values = sheet.values[other.column]
        if sheet.headings[other.column] in headings.ANY_CLASS or not values:
            continue
        could_be_ids = (
            (counts_rows or chosen.claim == Claim.ROW_NUMBER)
            and 2 * len(values) > len(sheet.rows)
            and all(context.classes.find(value) is None for value in values)
        )
        has_better_heading = other.claim > max(chosen.claim, Claim.UNKNOWN)
        if has_better_heading or could_be_ids or _has_suffixes(sheet, other.column):
            raise UserError(
                f"In the {sheet.title}, {quoted(values[0])} is not in the batch, nor is anything "
                f"else in {sheet.shown(other.column)}; name images as the batch does, such as "
                f"{context.index.example()}, or if the numbers in {sheet.shown(chosen.column)} "
                f"are the images, set columns to {sheet.option(role, chosen.column)}."
            )
    if sheet.header and chosen.claim < Claim.ID:
        context.warn(
            f"In the {sheet.title}, the numbers in {sheet.shown(chosen.column)} were taken for the "
            "images' names, though its heading does not say so."
        )


def _has_suffixes(sheet: Sheet, column: int) -> bool:
    return any(map(has_image_suffix, sheet.values[column]))


def _all_classes(sheet: Sheet, column: int, classes: Labels) -> bool:
    return all(classes_in(value, classes) is not None for value in sheet.values[column])
