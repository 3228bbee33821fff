"""Images that join a batch only to judge what was made of the others."""

from dataclasses import replace

from gradsight.app.datasets.items import Item
from gradsight.models.remarks import Remark, texts

#: The fields of a request that carry a holdout, by the fields that carry a batch.
HOLDOUT_FIELDS = {
    "archive": "holdout",
    "images": "holdout_images",
    "sidecars": "holdout_sidecars",
    "labels": "holdout_labels",
}

_Annotated = tuple[list[Item], list[Remark]]


def with_holdout(batch: _Annotated, holdout: _Annotated) -> _Annotated:
    """Append a holdout that was labelled by itself, since its names may be the batch's too."""
    (items, remarks), (held, about_held) = batch, holdout
    held = [replace(item, name=f"holdout/{item.name}", held_out=True) for item in held]
    news = [each for each in about_held if each not in remarks]
    notes = [Remark.note(f"The holdout: {text}") for text in texts(news, "note")]
    warnings = [Remark.warning(f"The holdout: {text}") for text in texts(news, "warning")]
    return [*items, *held], [*remarks, *notes, *warnings]
