"""The forms in which a YOLO answers: a tensor of all its anchors, or of its detections."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsight.models.errors import ModelError
from gradsight.models.labels import Labels
from gradsight.models.labels.files import names_from
from gradsight.models.outputs.parts import parts_of
from gradsight.models.outputs.trial import Reading
from gradsight.models.tasks.detectors import Candidates

# Those of Ultralytics's predictions.
THRESHOLD = 0.25
_SAME_BOX, _SAME_BOX_IN_V5 = 0.7, 0.45
_MOST_DETECTIONS = 300

_FORMS = (
    "Return (N, 4 + classes, anchors) with each box's centre and size in pixels and then its class "
    "probabilities; (N, anchors, 5 + classes) with its objectness before those, and give the "
    "labels; or (N, detections, 6) with its corners in pixels, probability and class."
)


def tensor_in(output: object) -> Tensor | None:
    """Find a YOLO's tensor, which a live module returns ahead of its feature maps."""
    first = next(iter(parts_of(output).values()), None)
    return first if first is not None and first.ndim == 3 and first.is_floating_point() else None


def own_labels(network: nn.Module) -> Labels | None:
    """Read the `names` in which a live YOLO keeps its classes."""
    names = getattr(network, "names", None)
    return Labels(names_from(names)) if isinstance(names, dict | list) and names else None


def reader_of(
    values: Tensor, size: Sequence[int], labels: Labels | None, reading: Reading, threshold: float
) -> "Rows | Anchors":
    """Find the layout of a trial's output for an input of this `size`, and refuse all others."""
    table = values.detach()[0]
    if _is_suppressed(table):
        if table[:, :4].any() and table[:, :4].abs().max() <= 2:
            raise _unreadable(values, "whose boxes seem to be shares of the image")
        return Rows(reading)
    if classes := _count_scores(table.T[:, 4:], len(labels or ())):
        reader, boxes = Anchors(reading, threshold, classes), table.T[:, :4]
    elif labels and _has_objectness(table, len(labels)):
        reader, boxes = Anchors(reading, threshold, len(labels), objectness=True), table[:, :4]
    elif 4 < len(table) < table.shape[1]:
        raise _unreadable(values, "whose scores are not all from 0 to 1")
    else:
        raise _unreadable(values, "which is in none of YOLO's layouts")
    if boxes[:, :2].max() < min(size) / 4:  # Anchors lie all over the input.
        raise _unreadable(values, "whose boxes seem to be shares of the image, or of its cells")
    if _are_corners(boxes):
        raise _unreadable(values, "whose boxes seem to be corners, and not centres and sizes")
    return reader


def _is_suppressed(table: Tensor) -> bool:
    """Tell whether each row is a box's corners, a probability and a class's number."""
    if table.shape[1] != 6 or not torch.equal(table[:, 5], table[:, 5].round()):
        return False
    is_inside_out = (table[:, 2:4] < table[:, :2]).any(1)
    return _are_probabilities(table[:, 4]) and 2 * int(is_inside_out.sum()) <= len(table)


def _has_objectness(table: Tensor, classes: int) -> bool:
    """Tell whether each row is a box, its objectness and the probabilities of so many classes."""
    return _count_scores(table[:, 4:], 1 + classes) == 1 + classes and bool(table[:, 5].any())


def _count_scores(columns: Tensor, expected: int) -> int:
    """Count the leading columns that are scores, or give 0 if they cannot be told.

    A mask's or keypoints' numbers may follow the `expected` ones. A single further number may be
    a box's angle, without which the box would be wrong.
    """
    if _are_probabilities(columns):
        return columns.shape[1]
    scores, others = columns[:, :expected], columns[:, expected:]
    is_followed = others.shape[1] > 1 and not _are_probabilities(others[:, 0])
    return expected if is_followed and _are_probabilities(scores) else 0


def _are_corners(boxes: Tensor) -> bool:
    """Tell whether the last two numbers exceed the first two and rise with them, as no sizes do."""
    rise_together = (torch.corrcoef(boxes.T.float()).diagonal(2) > 0.5).all()
    return bool(rise_together and (boxes[:, 2:] >= boxes[:, :2]).float().mean() > 0.9)


def _are_probabilities(values: Tensor) -> bool:
    return not ((values < 0) | (values > 1)).any()


def _unreadable(values: Tensor, why: str) -> ModelError:
    return ModelError(
        f"The network returns a tensor of shape {tuple(values.shape)}, {why}. {_FORMS}"
    )


@dataclass(frozen=True)
class Rows:
    """Reads (N, detections, 6): left, top, right, bottom, probability and class."""

    reading: Reading

    def __call__(self, network: nn.Module, images: Tensor) -> list[Candidates]:
        output = tensor_in(self.reading.call(network, images))
        assert output is not None
        return [Candidates(rows[:, 4], rows[:, 5].long(), rows[:, :4].detach()) for rows in output]


@dataclass(frozen=True)
class Anchors:
    """Reads (N, 4 + classes, anchors), or with `objectness` YOLOv5's (N, anchors, 5 + classes).

    An anchor is of its likeliest class. Of the anchors over `threshold`, those that a better one of
    their class overlaps are dropped. Those below it all stay, so that an object's score can be
    followed as it fades.
    """

    reading: Reading
    threshold: float
    classes: int
    objectness: bool = False

    def __call__(self, network: nn.Module, images: Tensor) -> list[Candidates]:
        output = tensor_in(self.reading.call(network, images))
        assert output is not None
        return [self._of_one(each if self.objectness else each.T) for each in output]

    def _probabilities(self, anchors: Tensor) -> Tensor:
        if self.objectness:
            return anchors[:, 4:5] * anchors[:, 5 : 5 + self.classes]
        return anchors[:, 4 : 4 + self.classes]

    def _of_one(self, anchors: Tensor) -> Candidates:
        from torchvision.ops import batched_nms

        centres, sides = anchors[:, :4].detach().chunk(2, 1)
        boxes = torch.cat([centres - sides / 2, centres + sides / 2], 1)
        probabilities = self._probabilities(anchors)
        classes = probabilities.detach().argmax(1)
        scores = probabilities.gather(1, classes[:, None])[:, 0]
        is_over = scores.detach() > self.threshold
        (over,) = is_over.nonzero(as_tuple=True)
        same_box = _SAME_BOX_IN_V5 if self.objectness else _SAME_BOX
        best = batched_nms(boxes[over], scores.detach()[over], classes[over], same_box)
        kept = ~is_over
        kept[over[best[:_MOST_DETECTIONS]]] = True
        return Candidates(scores[kept], classes[kept], boxes[kept])
