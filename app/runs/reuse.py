"""Taking an earlier run's images, labels and boxes for a new run, perhaps of another model."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gradsight.app.datasets import Item
from gradsight.app.datasets.names import quoted, some
from gradsight.app.imaging.sources import FileSource, Source
from gradsight.app.runs.folder import RunFolder
from gradsight.models import Labels
from gradsight.models.remarks import Remark


def reused_items(
    source: RunFolder, into: Path, labels_then: Mapping[int, str], labels: Labels
) -> tuple[list[Item], list[Remark]]:
    """The items with files of their own under `into`, and remarks about them.

    A class is matched by its name, since retraining may reorder the classes. `labels_then` has the
    names that are still known of the source's.
    """
    items = source.items(range(source.record.total))
    used = {c for item in items for c in item.truths}
    classes = {c: _same_class(c, labels_then.get(c), labels) for c in sorted(used)}

    def reused(position: int, item: Item) -> Item:
        views = {
            name: _linked(view, into / f"{position:06d}-view-{number}")
            for number, (name, view) in enumerate(item.views.items())
        }
        item = replace(item, source=_linked(item.source, into / f"{position:06d}"), views=views)
        truths = [match for c in item.truths if (match := classes[c]) is not None]
        # With a label missing, it might look mistaken.
        if not truths or len(truths) < len(item.truths):
            return replace(item, truth=None, other_truths=())
        return replace(item, truth=truths[0], other_truths=tuple(truths[1:]))

    title = quoted(name) if (name := source.name()) else "an earlier batch"
    remarks: list[Remark] = [
        Remark.note(f"The images, with any labels and boxes, are from {title}.")
    ]
    if lost := [quoted(labels_then.get(c, f"index:{c}")) for c in classes if classes[c] is None]:
        remarks.append(
            Remark.warning(f"Labels that name no class of this model were left out: {some(lost)}.")
        )
    return [reused(*each) for each in enumerate(items)], remarks


def _linked(source: Source, path: Path) -> Source:
    if not isinstance(source, FileSource):  # It stays in its store.
        return source
    try:
        path.hardlink_to(source.path)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source.path, path)
    return FileSource(path)


def _same_class(index: int, name: str | None, labels: Labels) -> int | None:
    """The index settles a name that several classes share."""
    if index < len(labels) and labels[index] == name:
        return index
    return None if name is None else labels.find(f"label:{name}")
