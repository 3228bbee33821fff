"""The two forms in which a YOLO answers: a tensor of all its anchors, or of its detections."""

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
_SAME_BOX = 0.7
_MOST_DETECTIONS = 300

_FORMS = (
    "Return (N, 4 + classes, anchors) with each box's centre and size in pixels and then its class "
    "probabilities, or (N, detections, 6) with its corners in pixels, probability and class."
)


def tensor_in(output: object) -> Tensor | None:
    """Find a YOLO's tensor, which a live module returns ahead of its feature maps."""
    first = next(iter(parts_of(output).values()), None)
    return first if first is not None and first.ndim == 3 and first.is_floating_point() else None


def own_labels(network: nn.Module) -> Labels | None:
    """Read the `names` in which a live YOLO keeps its classes."""
    names = getattr(network, "names", None)
    return Labels(names_from(names)) if isinstance(names, dict | list) and names else None


def is_suppressed(values: Tensor) -> bool:
    """Tell a trial's (N, detections, 6) from (N, 4 + classes, anchors), and refuse all else."""
    values = values.detach()
    _, rows, columns = values.shape
    suppressed = columns == 6 and torch.equal(values[..., 5], values[..., 5].round())
    if not (suppressed or 4 < rows < columns or _are_probabilities(values[:, 4:])):
        raise _unreadable(values, "which is in neither of YOLO's layouts")
    boxes, scores = (
        (values[..., :4], values[..., 4]) if suppressed else (values[:, :4], values[:, 4:])
    )
    if scores.numel() and not _are_probabilities(scores):
        raise _unreadable(values, "whose scores are not all from 0 to 1")
    if boxes.any() and boxes.abs().max() <= 2:
        raise _unreadable(values, "whose boxes seem to be shares of the image")
    return suppressed


def _are_probabilities(values: Tensor) -> bool:
    return bool(values.numel()) and not ((values < 0) | (values > 1)).any()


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
    """Reads (N, 4 + classes, anchors). An anchor is of its likeliest class.

    Of the anchors over `threshold`, those that a better one of their class overlaps are dropped.
    Those below it all stay, so that an object's score can be followed as it fades.
    """

    reading: Reading
    threshold: float

    def __call__(self, network: nn.Module, images: Tensor) -> list[Candidates]:
        output = tensor_in(self.reading.call(network, images))
        assert output is not None
        return [self._of_one(each.T) for each in output]

    def _of_one(self, anchors: Tensor) -> Candidates:
        from torchvision.ops import batched_nms

        centres, sides = anchors[:, :4].detach().chunk(2, 1)
        boxes = torch.cat([centres - sides / 2, centres + sides / 2], 1)
        classes = anchors[:, 4:].detach().argmax(1)
        scores = anchors[:, 4:].gather(1, classes[:, None])[:, 0]
        is_over = scores.detach() > self.threshold
        (over,) = is_over.nonzero(as_tuple=True)
        best = batched_nms(boxes[over], scores.detach()[over], classes[over], _SAME_BOX)
        kept = ~is_over
        kept[over[best[:_MOST_DETECTIONS]]] = True
        return Candidates(scores[kept], classes[kept], boxes[kept])
