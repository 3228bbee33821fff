"""Images that come with their own names and labels, as a table's rows or a program's samples do."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gradsight.app.datasets.archive import BatchLimits
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import presentable
from gradsight.app.datasets.roles import Columns
from gradsight.app.errors import TooLargeError, image_too_large
from gradsight.app.imaging.sources import FileSource, Source
from gradsight.app.stores.files import StoredFile
from gradsight.app.stores.finding import Permit, each_at, permit_all, unreadable
from gradsight.app.stores.sources import RangeSource
from gradsight.models.labels import Labels
from gradsight.models.stores import is_url

_LONGEST_NAME = 1024


@dataclass(frozen=True)
class ListingOptions:
    """How a batch is to be listed. With no `classes`, its images' own labels are passed over."""

    limits: BatchLimits
    classes: Labels | None = None
    columns: Columns = field(default_factory=dict)  #: `image` and `label` may name a table's.
    permit: Permit = permit_all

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
    if isinstance(value, float) and value.is_integer():  # pandas widens whole numbers with gaps.
        value = int(value)
    return None if value is None or not str(value).strip() else str(value)
