"""Attaches true classes and boxes to a batch."""

from collections.abc import Iterable
from dataclasses import replace

from gradsight.app.datasets.boxes import with_boxes
from gradsight.app.datasets.class_folders import truths_from_folders
from gradsight.app.datasets.classes import Resolve
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.labels import truths_from_file
from gradsight.app.datasets.matching import NameIndex
from gradsight.app.datasets.names import quoted, some


def annotate(
    items: Iterable[Item],
    *,
    resolve: Resolve,
    labels: bytes | None = None,
    boxes: bytes | None = None,
) -> tuple[list[Item], list[str]]:
    """The items in their order, with `truth` and `boxes` set, and warnings for the whole batch.

    `labels` and `boxes` are CSV files. Without `labels`, class-named folders give the truth.
    `resolve` is the model's: it turns a class's index or name into its index, or raises ValueError.
    A row that could be misread raises a `UserError` that names its line.
    """
    batch = list(items)
    warnings: list[str] = []
    if not batch:
        return batch, warnings
    index = NameIndex(batch)

    if labels is None:
        truths = truths_from_folders(batch, resolve, warnings)
    else:
        truths = truths_from_file(labels, index, resolve, warnings)
    batch = [replace(item, truth=truths.get(n, item.truth)) for n, item in enumerate(batch)]
    if labels is not None or truths:
        warnings += _lacking("label", [item for item in batch if item.truth is None])

    if boxes is not None:
        batch = with_boxes(boxes, index, batch, resolve, warnings)
        warnings += _lacking("box", [item for item in batch if not item.boxes])
    return batch, warnings


def _lacking(noun: str, items: list[Item]) -> list[str]:
    names = some([quoted(item.name) for item in items[:3]], len(items))
    return [f"There is no {noun} for {names}."] if items else []
