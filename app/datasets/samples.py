"""Images that come with their own names and labels, as a table's rows or a program's samples do."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gradsight.app.datasets.archive import BatchLimits
from gradsight.app.datasets.files import MAX_TOTAL_BYTES, AnnotationFile, Listing
from gradsight.app.datasets.input_values import json_of
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import presentable
from gradsight.app.datasets.roles import INPUT_ROLE, Columns
from gradsight.app.errors import TooLargeError, image_too_large
from gradsight.app.imaging.sources import FileSource, Source
from gradsight.app.stores.files import StoredFile
from gradsight.app.stores.finding import Permit, each_at, permit_all, unreadable
from gradsight.app.stores.sources import RangeSource
from gradsight.models.inputs.further import FurtherInput
from gradsight.models.labels import Labels
from gradsight.models.stores import is_url
from gradsight.models.tables import heading

_LONGEST_NAME = 1024


@dataclass(frozen=True)
class ListingOptions:
    """How a batch is to be listed. With no `classes`, its images' own labels are passed over."""

    limits: BatchLimits
    classes: Labels | None = None
    columns: Columns = field(default_factory=dict)  #: `image` and `label` may name a table's.
    permit: Permit = permit_all
    inputs: Mapping[str, FurtherInput] = field(default_factory=dict)  #: The model's further ones.

    def input_in(self, column: object) -> FurtherInput | None:
        """Find the further input that a column or a key holds, alone or as one of `name_0` on."""
        own = heading(str(column))
        for name, about in self.inputs.items():
            stated = self.columns.get(INPUT_ROLE + name)
            names = map(heading, [stated, *stated.split("+")] if stated else [name])
            if any(each in (own, own.rstrip("0123456789")) for each in names):
                return about
        return None

    def check_count(self, count: int) -> None:
        if count > self.limits.max_images:
            raise TooLargeError(
                f"There are more than {self.limits.max_images:,} images; give fewer, or raise "
                "GRADSIGHT_MAX_EVALUATION_IMAGES."
            )

    def stored_item(self, name: str, file: StoredFile) -> Item:
        """Make the item of a whole file. One that is too large is never fetched."""
        if not is_url(file.url):
            return Item(name, FileSource(Path(file.url)))
        most = self.limits.max_image_bytes
        error = str(image_too_large(most)) if file.size > most else None
        return Item(name, RangeSource.whole(file), error=error)


class Sample(NamedTuple):
    name: str
    #: Text is a URL or a path. None is a row with no image.
    source: Source | str | None
    truths: tuple[int, ...] = ()
    cells: Mapping[str, Any] = {}  #: By column, those of its row that hold further inputs.


def as_listing(samples: Sequence[Sample], options: ListingOptions, *, is_table: bool) -> Listing:
    """List the samples, with their further inputs as a table that is read like any other."""
    items = as_items(samples, options)
    if not options.inputs or not (is_table or any(sample.cells for sample in samples)):
        return Listing(items, is_table=is_table)
    columns = list(dict.fromkeys(column for sample in samples for column in sample.cells))
    # The rows' numbers keep it a table even with no input's column, so that their lack is refused.
    rows = [
        [item.name, number, *map(sample.cells.get, columns)]
        for number, (item, sample) in enumerate(zip(items, samples, strict=True))
        if sample.cells or not columns
    ]
    table = json_of({"columns": ["file", "row", *columns], "data": rows})
    return Listing(items, [AnnotationFile("rows.json", table, MAX_TOTAL_BYTES)], is_table)


def as_items(samples: Sequence[Sample], options: ListingOptions) -> list[Item]:
    """Give each sample a name of its own, and ask the stores about those that are URLs."""
    for sample in samples:
        if isinstance(sample.source, str):
            options.permit(sample.source)
    files = each_at(sample.source for sample in samples if is_url(sample.source))

    def item(name: str, source: Source | str | None) -> Item:
        if source is None:
            return failed_item(name, "The row has no image.")
        if isinstance(source, Source):
            return Item(name, source)
        if not is_url(source):
            return Item(name, FileSource(Path(source)))
        if isinstance(file := next(files), OSError):
            return failed_item(name, str(unreadable(source, file)))
        return options.stored_item(name, file)

    names = unique_names([sample.name for sample in samples])
    return [
        item(name, sample.source).labelled(sample.truths)
        for name, sample in zip(names, samples, strict=True)
    ]


def failed_item(name: str, error: str) -> Item:
    """Make an item with no content, whose rows have the `error`."""
    return Item(name, RangeSource.whole(StoredFile("", 0, "none")), error=error)


def unique_names(names: Iterable[str]) -> Iterator[str]:
    """Number each repeat, as in `cat.jpg (2)`, since results go by the name."""
    shown = [presentable(name[:_LONGEST_NAME]) for name in names]
    taken, seen = set(shown), Counter[str]()
    for name in shown:
        seen[name] += 1
        if seen[name] == 1:
            yield name
            continue
        while (numbered := f"{name} ({seen[name]})") in taken:
            seen[name] += 1
        taken.add(numbered)
        yield numbered


def id_as_name(value: object) -> str | None:
    """Write an id as a name, or give None if it is missing."""
    if hasattr(value, "item"):  # One of NumPy's numbers, or of a collated batch's.
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and value.is_integer():  # pandas widens whole numbers with gaps.
        value = int(value)
    return None if value is None else str(value).strip() or None  # A database may pad its ids.
