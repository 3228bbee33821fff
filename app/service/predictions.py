"""One image's prediction, for a model of any task."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from torch import Tensor

from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import ImageSource
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.reader import Prepared
from gradsight.app.imaging.volumes.aligning import aligned_classes
from gradsight.app.options.analyses import PredictOptions
from gradsight.app.service.answers import Prediction, Predictions
from gradsight.app.service.device_thread import DeviceCall, Priority
from gradsight.app.service.erasing import moved_elsewhere
from gradsight.app.service.further import ImageInputs
from gradsight.app.service.identity import digest, stored_input
from gradsight.app.service.matching import matched
from gradsight.app.service.served import ServedModel
from gradsight.explain.geometry import Frame
from gradsight.models import Model
from gradsight.models.tasks.base import Found, ImageOutput, ResolvedQuestion, checked_box
from gradsight.models.tasks.embedding import Embedding
from gradsight.models.tasks.segmentation import Segmentation

NOT_FINITE_OUTPUT = "the model's output is not finite"
#: For each option of some tasks only, the question that such a task has.
_NEEDED_QUESTIONS = {"box": "box", "reference": "reference", "text": "text", "match": "detection"}


_Number = Annotated[float, Field(strict=True, gt=-1e300, lt=1e300)]


class _SavedVector(BaseModel):
    """What counts of a saved answer of `predict`, or of a bare vector."""

    vector: list[_Number] = Field(min_length=1)
    sha256: str | None = None
    space: str | None = None


def vector_space(model: Model) -> str:
    """Digest what decides an embedding beside the weights: the preprocessing."""
    return digest({k: v for k, v in stored_input(model.input).items() if k != "guessed"})[:16]


def predict(
    served: ServedModel,
    image: ImageSource,
    options: PredictOptions,
    abandoned: threading.Event | None = None,
) -> Predictions:
    model, known = served.model, options["match"]
    erasure, control = Erasure.of(options["erase"], options["fill"]), None
    read, warnings = _reading(served, options)
    inputs = ImageInputs.asked(served, options["inputs"])
    included = dict.fromkeys(served.labels.resolve(name) for name in options["include"])
    if options["control"]:
        served.require_pictures("control moves an erased rectangle, which only a picture has")
        if erasure is None:
            raise UserError("control moves the erased part elsewhere, so it needs erase.")
        frame = served.reader.prepare(image).frame
        erasure, control = moved_elsewhere(erasure, frame, options["seed"])
    prepared = served.reader.prepare(image, erasure=erasure)
    output = output_for(served, prepared.tensor, abandoned, inputs)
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
        [*served.warnings, *prepared.warnings, *warnings, *inputs.warnings, *doubts],
        model.task,
        vector=outcome.vector,
        mask=_mask(outcome, prepared, len(served.labels)),
        space=vector_space(model) if model.task == "embedding" else None,
        control=control,
        default_target=outcome.default_target,
        matches=None if known is None else matched(outcome.found, known),
    )


def _reading(
    served: ServedModel, options: PredictOptions
) -> tuple[Callable[[Any, Frame], ImageOutput], list[str]]:
    """Check the options against the task. Give what reads its output, and any warnings."""
    task = served.model.task_handler
    for name, needed in _NEEDED_QUESTIONS.items():
        if options.get(name) is not None and needed not in task.asks:
            raise UserError(f"{name} does not apply to this model, whose task is {task.name}.")
    if options["include"] and "target" not in task.asks:
        raise UserError(f"include does not apply to this model, whose task is {task.name}.")
    if isinstance(task, Segmentation) and options["box"] is not None:
        return partial(task.outcome_within, checked_box(options["box"])), []
    if isinstance(task, Embedding) and (options["text"] or options["reference"] is not None):
        vector, warnings = compared_vector(served, options["reference"], options["text"])
        task.check(question := ResolvedQuestion(reference=vector))
        return partial(_likeness, task, question), warnings
    return task.outcome, []


def output_for(
    served: ServedModel,
    tensor: Tensor,
    abandoned: threading.Event | None = None,
    inputs: ImageInputs | None = None,
) -> Any:
    """What the model's task makes an outcome of. For a classifier, that is the logits."""
    runner = inputs.runner(served) if inputs else served.runner

    def outputs(tensors: Sequence[Tensor]) -> list[Any]:
        return served.model.task_handler.outputs(runner, runner.place(torch.stack(list(tensors))))

    # With further inputs each image has a runner of its own, and so shares no pass.
    group, size = (runner, tensor.shape), runner.batch_size(tensor[None])
    return served.run(DeviceCall(outputs, tensor, Priority.QUICK, abandoned, group, size))


def compared_vector(
    served: ServedModel, reference: Any, text: str | None
) -> tuple[Tensor, list[str]]:
    """Give the vector that an embedding's question is about, and any warnings."""
    if text is None:
        return _reference_vector(served, reference)
    task = served.model.task_handler
    assert isinstance(task, Embedding)
    return served.call(partial(task.text_vector, text, reference), Priority.QUICK), []


def _reference_vector(served: ServedModel, given: bytes | list[float]) -> tuple[Tensor, list[str]]:
    """Give the vector of a reference, and the warnings about it if it is an image."""
    document: Any = given
    if isinstance(given, bytes):
        with suppress(ValidationError):
            document = TypeAdapter(list[Any] | dict[str, Any]).validate_json(given)
    if isinstance(document, bytes):
        return _vector_of(served, document)
    try:
        saved = _SavedVector.model_validate(
            document if isinstance(document, dict) else {"vector": document}
        )
    except ValidationError:
        raise UserError(
            "reference must be an image, or a vector as a flat list of finite numbers."
        ) from None
    model = served.model
    if saved.sha256 not in (None, model.sha256) or saved.space not in (None, vector_space(model)):
        raise UserError(
            f"reference is a vector of another model than {served.name}, whose weights or "
            "preprocessing differ. Give the image itself, or predict it again with this model."
        )
    return torch.tensor(saved.vector, dtype=torch.float64), []


def _vector_of(served: ServedModel, image: bytes) -> tuple[Tensor, list[str]]:
    served.require_images_alone(
        "A reference image would need its own; predict it with those, and give that answer"
    )
    try:
        prepared = served.reader.prepare(image)
    except UserError as error:
        raise type(error)(f"reference: {error}") from error
    vector = output_for(served, prepared.tensor)
    # Reading it waits for the device, which only that device's thread may do.
    vector = served.call(vector.cpu, Priority.QUICK).double()
    return vector, [f"reference: {warning}" for warning in prepared.warnings]


def _likeness(
    task: Embedding, question: ResolvedQuestion, output: Tensor, frame: Frame
) -> ImageOutput:
    """Give an embedding's outcome, with the cosine that its map would explain."""
    cosine, answer = task.settle(question, output, frame)
    value = float(cosine(output[None], frame.size))
    return replace(answer.outcome, found=[replace(answer.target, value=value)])


def _unlisted(served: ServedModel, output: Any, index: int) -> Found:
    """A classifier's unlikely class, or a segmenter's class that has no pixel."""
    if served.model.task == "classification":
        return served.classifier.found(output, [index])[0]
    return Found(index, served.labels[index], area=0)


def _mask(outcome: ImageOutput, prepared: Prepared, classes: int) -> NDArray[Any] | None:
    """The classes at the upright picture's own size, or on a volume's own voxels."""
    if outcome.classes is None:
        return None
    kind = np.uint8 if classes < 256 else np.uint16
    if prepared.volume is not None:
        return aligned_classes(outcome.classes, prepared.region, prepared.volume, kind)
    frame = prepared.frame
    # The border is for what the model did not see. In an unsigned type, -1 is the largest value.
    grid, (x, y) = np.pad(outcome.classes, 1, constant_values=-1).astype(kind), frame.steps

    def cells(pixels: int, start: float, step: float) -> NDArray[np.intp]:
        return np.floor((np.arange(pixels) + 0.5 - start) / step).astype(np.intp) + 1

    columns = grid.take(cells(frame.picture[0], frame.region.left, x), 1, mode="clip")
    mask: NDArray[Any] = columns.take(cells(frame.picture[1], frame.region.top, y), 0, mode="clip")
    return mask
