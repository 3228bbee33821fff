"""One image's prediction, for a model of any task."""

import base64
import io
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gradsight.app.errors import UserError
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.reader import ImageSource
from gradsight.app.options.analyses import PredictOptions
from gradsight.app.plain import plain
from gradsight.app.service.device_thread import DeviceCall, Priority
from gradsight.app.service.identity import digest, stored_input
from gradsight.app.service.served import Prediction, ServedModel
from gradsight.explain.geometry import Frame
from gradsight.models import Model
from gradsight.models.parts import TaskName
from gradsight.models.tasks.base import Found, ImageOutput, checked_box
from gradsight.models.tasks.segmentation import Segmentation

NOT_FINITE_OUTPUT = "the model's output is not finite"


class Vector(list[float]):
    """An embedding that knows its model, so that another model can refuse it."""

    sha256: str = ""
    space: str | None = None


def vector_space(model: Model) -> str:
    """Digest what decides an embedding beside the weights: the preprocessing."""
    return digest({k: v for k, v in stored_input(model.input).items() if k != "guessed"})[:16]


class Predictions(list[Prediction]):
    """A list that also says which model gave it.

    It holds the five likeliest classes, a regression's outputs, the classes of a segmentation by
    area, or the detections, best first. An embedding has only its `vector`. A segmentation's `mask`
    has each pixel's class, and the largest number of its type where there is none.
    """

    def __init__(
        self,
        predictions: Iterable[Prediction],
        model: str,
        sha256: str,
        warnings: list[str],
        task: TaskName = "classification",
        vector: list[float] | None = None,
        mask: NDArray[Any] | None = None,
        space: str | None = None,
    ) -> None:
        super().__init__(predictions)
        self.model, self.sha256, self.warnings = model, sha256, warnings
        self.task, self.mask, self.space = task, mask, space
        self.vector = None if vector is None else Vector(vector)
        if self.vector is not None:
            self.vector.sha256, self.vector.space = sha256, space

    @classmethod
    def from_dict(cls, answer: Mapping[str, Any]) -> Self:
        predictions, mask = map(Prediction.model_validate, answer["predictions"]), None
        if "mask_png" in answer:
            with Image.open(io.BytesIO(base64.b64decode(answer["mask_png"]))) as picture:
                mask = np.asarray(picture)
        about = answer["model"], answer["sha256"], answer["warnings"]
        return cls(
            predictions, *about, answer["task"], answer.get("vector"), mask, answer.get("space")
        )

    def to_dict(self) -> dict[str, Any]:
        """The answer of `/v1/predict`."""
        answer = {name: value for name, value in vars(self).items() if value is not None}
        if self.mask is not None:
            Image.fromarray(answer.pop("mask")).save(file := io.BytesIO(), "PNG")
            answer["mask_png"] = base64.b64encode(file.getvalue()).decode()
        return plain(answer | {"predictions": list(self)})


def predict(
    served: ServedModel,
    image: ImageSource,
    options: PredictOptions,
    abandoned: threading.Event | None = None,
) -> Predictions:
    erasure = Erasure.of(options["erase"], options["fill"])
    include, box = options["include"], options["box"]
    model, read = served.model, served.model.task_handler.outcome
    if box is not None:
        if not isinstance(model.task_handler, Segmentation):
            raise UserError(f"box does not apply to this model, whose task is {model.task}.")
        read = partial(model.task_handler.outcome_within, checked_box(box))
    if include and "target" not in model.task_handler.asks:
        raise UserError(f"include does not apply to this model, whose task is {model.task}.")
    included = dict.fromkeys(served.labels.resolve(name) for name in include)
    prepared = served.reader.prepare(image, erasure=erasure)
    output = output_for(served, prepared.tensor, abandoned)
    outcome_of = partial(read, output, prepared.frame)
    # Other outputs than a row of logits may be as large as an image, and are still on the device.
    is_small = model.task == "classification"
    outcome = outcome_of() if is_small else served.call(outcome_of, Priority.QUICK, abandoned)
    listed = {each.index for each in outcome.found}
    others = [_unlisted(served, output, index) for index in included if index not in listed]
    doubts = [] if outcome.finite else [NOT_FINITE_OUTPUT]
    return Predictions(
        map(Prediction.of, [*outcome.found, *others]),
        served.name,
        model.sha256,
        [*served.warnings, *prepared.warnings, *doubts],
        model.task,
        outcome.vector,
        _mask(outcome, prepared.frame, len(served.labels)),
        vector_space(model) if model.task == "embedding" else None,
    )


def output_for(
    served: ServedModel, tensor: Tensor, abandoned: threading.Event | None = None
) -> Any:
    """What the model's task makes an outcome of. For a classifier, that is the logits."""
    runner = served.runner

    def outputs(tensors: Sequence[Tensor]) -> list[Any]:
        return served.model.task_handler.outputs(runner, runner.place(torch.stack(list(tensors))))

    group, size = (served, tensor.shape), runner.batch_size(tensor)
    return served.run(DeviceCall(outputs, tensor, Priority.QUICK, abandoned, group, size))


def _unlisted(served: ServedModel, output: Any, index: int) -> Found:
    """A classifier's unlikely class, or a segmenter's class that has no pixel."""
    if served.model.task == "classification":
        return served.classifier.found(output, [index])[0]
    return Found(index, served.labels[index], area=0)


def _mask(outcome: ImageOutput, frame: Frame, classes: int) -> NDArray[Any] | None:
    """The classes at the upright picture's own size."""
    if outcome.classes is None:
        return None
    kind = np.uint8 if classes < 256 else np.uint16
    # The border is for what the model did not see. In an unsigned type, -1 is the largest value.
    grid, (x, y) = np.pad(outcome.classes, 1, constant_values=-1).astype(kind), frame.pixel

    def cells(pixels: int, start: float, step: float) -> NDArray[np.intp]:
        return np.floor((np.arange(pixels) + 0.5 - start) / step).astype(np.intp) + 1

    columns = grid.take(cells(frame.picture[0], frame.region.left, x), 1, mode="clip")
    mask: NDArray[Any] = columns.take(cells(frame.picture[1], frame.region.top, y), 0, mode="clip")
    return mask
