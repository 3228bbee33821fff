"""Detection: objects with boxes, and the question of one object's score."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from gradsight.explain import Batch, Sign
from gradsight.explain.backend.readout import Quantity, Traits
from gradsight.explain.geometry import Frame, PixelBox, clipped
from gradsight.explain.methods.base import Activation as ActivationFn
from gradsight.models.errors import ModelError, QuestionError
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.labels import Labels
from gradsight.models.outputs.trial import NetworkOptions, first_trial
from gradsight.models.parts import Activation
from gradsight.models.tasks import detectors, yolo
from gradsight.models.tasks.base import Answer, Found, ImageOutput, ResolvedQuestion
from gradsight.models.tasks.classification import activation_for
from gradsight.models.tasks.detectors import Candidates, Listed, Queried
from gradsight.models.tasks.numbers import Call, NumberTask

#: Two boxes show the same object from this intersection over union, as in Pascal VOC's metric.
SAME_OBJECT = 0.5
_QUERY_THRESHOLD = 0.5  # That of transformers' pipeline.
_PROPOSALS = "the gradient holds the region proposals fixed, as training does"
_TWICE = (
    "The input is normalised twice, since torchvision's detectors do that themselves. Unless this "
    "one was trained so, give the input a mean of 0 and a std of 1."
)


class Detection(NumberTask):
    name = "detection"
    asks = ("detection",)
    traits = Traits(located=True)
    unused_keys = ("returns", "output")

    def __init__(self, network: nn.Module, stated: NetworkOptions) -> None:
        super().__init__(network, stated)
        trial, self.notes = first_trial(network, stated, count=1)
        call: Call
        if Listed.fits(trial.output):
            self.refuse_keys(stated, "activation")
            # Such a network has dropped its weak detections already.
            call, usual, count = Listed(trial.reading), 0.0, detectors.torchvision_classes(network)
        elif parts := Queried.parts(trial.output):
            width = parts[0].shape[-1]
            self.activation = _query_activation(network, stated, width)
            call, usual = Queried(trial.reading, self.activation), _QUERY_THRESHOLD
            count = width - 1 if self.activation == "softmax" else width
        elif (values := yolo.tensor_in(trial.output)) is not None:
            self.refuse_keys(stated, "activation")
            stated = replace(stated, labels=stated.labels or yolo.own_labels(network))
            usual = yolo.THRESHOLD if stated.threshold is None else stated.threshold
            size = stated.input.trial_size
            call = yolo.reader_of(values, size, stated.labels, trial.reading, usual)
            count = call.classes if isinstance(call, yolo.Anchors) else None
        else:
            raise detectors.no_detector(trial.output)
        self.threshold: float = usual if stated.threshold is None else stated.threshold
        if not 0 <= self.threshold < 1:
            raise ModelError(f"The threshold is {self.threshold}. Make it from 0 to below 1.")
        if detectors.has_proposals(network):
            self.detached_part = _PROPOSALS
            self.note(f"This detector has two stages, and {_PROPOSALS}.")
        if detectors.normalises_twice(network, stated.input):
            self.warn(_TWICE)
        self.labels = self._labels(network, stated.labels, count)
        # A network that enlarges its inputs takes far more memory than their size suggests.
        singly = detectors.torchvision_in(network) is not None
        self.network = self.read(network, call, _AllScores(), singly=singly)

    @classmethod
    def usual_input(cls, network: nn.Module, known: InputSpec) -> InputSpec:
        return detectors.torchvision_input(network) or super().usual_input(network, known)

    def one(self, output: list[Candidates], row: int) -> Candidates:
        return Candidates(*(each.detach() for each in output[row]))

    def outcome(self, output: Candidates, frame: Frame) -> ImageOutput:
        rows = zip(*(each.tolist() for each in self._kept(output)), strict=True)
        found = [
            Found(index, self.label(index), score, score, frame.to_picture(PixelBox(*box)))
            for score, index, box in rows
        ]
        return ImageOutput(found, bool(output.scores.isfinite().all()))

    def settle(
        self, question: ResolvedQuestion, output: Candidates, frame: Frame
    ) -> tuple[Quantity, Answer]:
        outcome, kept, place = (
            self.outcome(output, frame),
            self._kept(output),
            question.detection or 0,
        )
        if not outcome.found:
            raise QuestionError("The model detects nothing in this image, so there is no map.")
        if not 0 <= place < len(outcome.found):
            last = len(outcome.found) - 1
            choice = f"from 0 to {last}" if last else "0"
            raise QuestionError(
                f"detection is {place}, but the model finds {last + 1} in this image; "
                f"make it {choice}."
            )
        alike = kept.classes == kept.classes[place]
        alike[place] = False
        boxes = torch.cat([kept.boxes[place, None], kept.boxes[alike]])
        followed = _Followed(int(kept.classes[place]), boxes, frame.size[1])
        pixels = np.zeros(frame.size, bool)
        box = frame.to_picture(PixelBox(*boxes[0].tolist()))
        pixels[frame.cells(clipped(box, frame.seen))] = True
        return followed, Answer(outcome, outcome.found[place], pixels=pixels)

    def scale(self, batch: Batch, sign: Sign | None) -> ActivationFn:
        return self.activate  # The score is a probability.

    def _kept(self, found: Candidates) -> Candidates:
        """The detections, best first."""
        order = found.scores.argsort(descending=True, stable=True)
        order = order[(found.scores[order] > self.threshold) & found.boxes[order].isfinite().all(1)]
        return Candidates(*(each[order] for each in found))

    def _labels(self, network: nn.Module, given: Labels | None, count: int | None) -> Labels:
        if count is None:  # Only the detections themselves tell which classes there are.
            return given or self.named(None, 1, "class")
        given = given or self.configured(count)
        if given is None and count == len(coco := detectors.coco_names()):
            self.note("No labels were given, so the 91 classes are assumed to be COCO's.")
            return Labels(coco)
        if given and len(given) == count - 1 and detectors.has_proposals(network):
            self.note("Class 0 is the background, so the labels name the classes from 1.")
            return Labels(["background", *given])
        return self.named(given, count, "class")


class _AllScores(Quantity):
    def __call__(self, output: list[Candidates], size: tuple[int, ...]) -> Tensor:
        return torch.stack([each.scores.sum() for each in output])[:, None]


@dataclass(frozen=True)
class _Followed(Quantity):
    """One object's score in any copy of its image, or 0 where it is no longer found.

    The object is the best candidate of its class that overlaps its box enough, and that overlaps no
    other detection of that class more. So a neighbour's score never stands in for its own.
    """

    index: int
    boxes: Tensor  #: (M, 4): the object's own, and then those of the others of its class.
    width: int  #: Of the input.

    def __call__(self, output: list[Candidates], size: tuple[int, ...]) -> Tensor:
        return torch.stack([self.score(each) for each in output])[:, None]

    def score(self, found: Candidates) -> Tensor:
        overlaps = box_overlaps(found.boxes, self.boxes)
        own = overlaps[:, 0]
        is_it = (found.classes == self.index) & (own >= SAME_OBJECT) & (own >= overlaps.amax(1))
        scores = found.scores.detach()
        return _best(found.scores, torch.where(is_it | scores.isnan(), scores, -1))

    def moved(self, down: int, right: int, *, mirrored: bool) -> Quantity:
        boxes = self.boxes + self.boxes.new_tensor([right, down, right, down])
        if mirrored:
            boxes[:, 0::2] = self.width - boxes[:, 0::2].flip(1)
        return replace(self, boxes=boxes)

    def untrained(self) -> Quantity:
        return _Nearest(self.index, self.boxes, self.width)

    def place(self, size: tuple[int, ...]) -> Tensor:
        pixels = torch.zeros(size, dtype=torch.bool)
        pixels[Frame.plain(*size).cells(self.boxes[0].tolist())] = True
        return pixels


class _Nearest(_Followed):
    """Random weights find no object, so whichever candidate lies nearest stands in for it."""

    def score(self, found: Candidates) -> Tensor:
        return _best(found.scores, box_overlaps(found.boxes, self.boxes[:1])[:, 0])


def _best(scores: Tensor, merit: Tensor) -> Tensor:
    """The score with the greatest merit, or 0 if none has a merit of 0 or more."""
    if not len(scores) or merit.max() < 0:
        return scores[:0].sum()  # This stays in the graph, and has a gradient of zero.
    return scores[int(merit.argmax())]


def box_overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """Intersection over union. Equal boxes have 1, even if they have no area."""
    from torchvision.ops import box_iou

    overlaps: Tensor = box_iou(boxes, others.to(boxes)).nan_to_num(0)
    return overlaps.masked_fill((boxes[:, None] == others).all(-1), 1)


def _query_activation(network: nn.Module, stated: NetworkOptions, width: int) -> Activation:
    """A network with no logit for "no object" has a sigmoid, as Deformable DETR and RT-DETR do."""
    if stated.activation is not None:
        return activation_for(stated.activation, None, width)
    configs = (getattr(layer, "config", None) for layer in network.modules())
    configured = next(filter(None, (getattr(each, "num_labels", None) for each in configs)), None)
    classes = configured or len(stated.labels or ())
    activation: Activation = "sigmoid" if width in (classes, 1) else "softmax"
    # As many labels as logits prove nothing, since the last label may be "no object".
    if classes == width - 1 or width in (configured, 1):
        return activation
    raise ModelError(
        f"Nothing says how to read each query's {width} logits. In a manifest or to Model, state "
        'activation = "softmax" if the last logit is "no object", as in DETR, and otherwise '
        'activation = "sigmoid".'
    )
