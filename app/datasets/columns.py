"""Works out which column of a table names the images.

A wrong choice puts every label on another image, and looks fine. The danger is numbers: row
numbers, classes and ages all fit `3.jpg`. So a column of numbers needs its heading's support.
"""

from collections.abc import Collection
from dataclasses import dataclass

from gradsight.app.datasets.context import Context
from gradsight.app.datasets.headings import ANY_CLASS, Claim, claim
from gradsight.app.datasets.names import quoted
from gradsight.app.datasets.sheet import Sheet
from gradsight.app.errors import UserError
from gradsight.app.imaging.formats import has_image_suffix
from gradsight.models.tables import whole_number

_SAMPLE = 2000


@dataclass(frozen=True)
class _Evidence:
    column: int
    claim: Claim
    images: int  #: How many of its values fit an image.
    by_name: bool  #: Whether one of those is neither a number nor a class.
    may_count_rows: bool = False  #: An id or index that runs 1, 2, 3 down the rows.
    is_unique: bool = False

    def outweighs(self, other: "_Evidence") -> bool:
        """Whether it is better in one respect and worse in none."""
        if self.claim == other.claim and self.by_name == other.by_name:
            return self.by_name and self.images > 2 * other.images
        # Row numbers fit every image of a numbered batch, so their many fits prove nothing.
        fits_fewer = 2 * self.images < other.images and other.claim > Claim.ROW_NUMBER
        if self.by_name == other.by_name and fits_fewer:
            return False
        is_rival = other.is_unique and other.claim > Claim.ROW_NUMBER
        if self.may_count_rows and is_rival and other.images >= self.images:
            return False
        # An unknown heading may be "image" in another language, or it may be "age".
        is_sure = self.claim >= Claim.ID or (self.claim, other.claim) == (
            Claim.OTHER_ID,
            Claim.ROW_NUMBER,
        )
        return is_sure and self.by_name >= other.by_name and self.claim >= other.claim


def image_columns(sheet: Sheet, context: Context, taken: Collection[int] = ()) -> list[int]:
    """The columns that may name the images: one, unless the evidence leaves a choice.

    `taken` are those that hold something else.
    """
    free = sorted(set(range(sheet.width)) - set(taken))
    if not free:
        raise UserError(f"The {sheet.title} has no column for the images' names; add one.")
    everything = [_weigh(sheet, column, context) for column in free]
    fitting = [each for each in everything if each.images]
    best = [each for each in fitting if not any(other.outweighs(each) for other in fitting)]
    if not best:  # The column that looks most like names is the one to complain about.
        return [max(everything, key=lambda e: (_has_suffixes(sheet, e.column), e.claim)).column]
    if len(best) == 1 and not best[0].by_name:
        _check_numbers(sheet, best[0], [each for each in everything if not each.images], context)

    def images_of(column: int) -> tuple[tuple[int, ...], ...]:
        return tuple(context.index.find(row.cell(column))[0] for row in sheet.rows)

    if len(best) == 1:
        return [best[0].column]
    return sorted({images_of(each.column): each.column for each in reversed(best[:10])}.values())


def two_image_columns(sheet: Sheet, columns: list[int], role: str = "image") -> UserError:
    first, second = columns[:2]
    return UserError(
        f"In the {sheet.title}, both {sheet.shown(first)} and {sheet.shown(second)} could name "
        f"the images, and they disagree; set columns to {sheet.option(role, first)} or "
        f"{sheet.option(role, second)}."
    )


def _weigh(sheet: Sheet, column: int, context: Context) -> _Evidence:
    values, heading = sheet.values[column], sheet.headings[column]
    if heading in ANY_CLASS:  # Whatever fits there is a class, unless the file is mislabelled.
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
    sheet: Sheet, chosen: _Evidence, others: list[_Evidence], context: Context
) -> None:
    """Refuse numbers that fit the images if another column, which does not, looks like the ids."""
    counts_rows = _counts_rows(sheet.values[chosen.column])
    doubtful = chosen.claim == Claim.ROW_NUMBER or (counts_rows and chosen.claim < Claim.ID)
    for other in others:
        values = sheet.values[other.column]
        if sheet.headings[other.column] in ANY_CLASS or not values:
            continue
        could_be_ids = (
            doubtful
            and 2 * len(values) > len(sheet.rows)
            and all(context.classes.find(value) is None for value in values)
        )
        if (
            other.claim > max(chosen.claim, Claim.UNKNOWN)
            or _has_suffixes(sheet, other.column)
            or could_be_ids
        ):
            row = next(row for row in sheet.rows if row.cell(other.column))
            raise sheet.error(
                row,
                f"{quoted(row.cell(other.column))} is not in the batch, nor is anything else in "
                f"{sheet.shown(other.column)}; name images as the batch does, such as "
                f"{context.index.example()}, or if the numbers in {sheet.shown(chosen.column)} "
                f"are the images, set columns to {sheet.option('image', chosen.column)}",
            )
    if sheet.header and chosen.claim < Claim.ID:
        context.warn(
            f"In the {sheet.title}, the numbers in {sheet.shown(chosen.column)} were taken for the "
            "images' names, though its heading does not say so."
        )


def _has_suffixes(sheet: Sheet, column: int) -> bool:
    return any(map(has_image_suffix, sheet.values[column]))
