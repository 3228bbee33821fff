"""Finding an evaluation's files, or saying why it lacks them."""

from collections.abc import Sequence
from pathlib import Path

from gradsight.app.analyses import ANALYSES
from gradsight.app.datasets import Item
from gradsight.app.datasets.names import quoted
from gradsight.app.errors import ConflictError, NotFoundError
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.places import require_allowed_items


def stored_item(folder: RunFolder, position: int, allowed_urls: Sequence[str]) -> Item:
    if position >= (total := folder.record.total):
        raise NotFoundError(f"The evaluation's images have the positions 0 to {total - 1}.")
    [item] = folder.items(range(position, position + 1))
    if item.error is not None:
        raise NotFoundError(f"That image was not kept. {item.error}")
    require_allowed_items([item], allowed_urls)
    return item


def result_file_of(folder: RunFolder, name: str) -> Path:
    analysis = folder.record.analysis
    layout = folder.record.layout
    if name not in (*layout.files, *layout.optional_files):
        makers = [other for other in ANALYSES if name in ANALYSES[other].cls.files]
        advice = f"submit the images with analysis={makers[0]}" if makers else "see its `files`"
        advice += " or audit=true" * ("audit" in makers)
        raise NotFoundError(f"This evaluation, of {analysis}, has no {quoted(name)}; {advice}.")
    if (outcome := folder.outcome()) is None:
        raise ConflictError(f"The evaluation has not finished; get {name} once it has succeeded.")
    if outcome.status != "succeeded":
        raise ConflictError(
            f"The evaluation's status is {outcome.status}, so it has no {name}; resubmit it."
        )
    if name not in folder.result_files():
        raise NotFoundError(f"This {analysis} ended with no {name}; {layout.files[0]} says why.")
    return folder.file(name)
