"""Telling which detections of two answers are the same object."""

from collections.abc import Sequence

import torch

from gradsight.app.options.analyses import KnownObject
from gradsight.models.tasks.base import Found
from gradsight.models.tasks.detection import SAME_OBJECT, box_overlaps


def matched(detections: Sequence[Found], known: Sequence[KnownObject]) -> list[int | None]:
    """Give each detection's place among the known objects, or None if it is new.

    A detection can only be the object of its label that it overlaps most, so a neighbour never
    stands in for one that is gone. Of several detections of one object, the first is taken.
    """
    if not (detections and known):
        return [None] * len(detections)
    overlaps = box_overlaps(
        torch.tensor([each.box for each in detections], dtype=torch.float64),
        torch.tensor([each["box"] for each in known], dtype=torch.float64),
    )
    places: list[int | None] = []
    for found, row in zip(detections, overlaps, strict=True):
        is_alike = torch.tensor([each["label"] == found.label for each in known])
        overlap, nearest = (row * is_alike).max(0)
        is_it = overlap >= SAME_OBJECT and int(nearest) not in places
        places.append(int(nearest) if is_it else None)
    return places
