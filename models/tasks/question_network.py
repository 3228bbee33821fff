"""A question as a network, for the explainers and benchmarks that take tensors."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.explain import Batch, ExplanationWarning, Runner
from gradsight.explain.backend.batch import check_images
from gradsight.explain.backend.further import Further
from gradsight.explain.backend.runner import BoundNetwork
from gradsight.explain.geometry import Frame
from gradsight.explain.methods.base import Activation as ActivationFn
from gradsight.models.errors import QuestionError
from gradsight.models.tasks.base import Found, ResolvedQuestion, Task, checked_box
from gradsight.models.tasks.embedding import Embedding


@dataclass(frozen=True)
class QuestionNetwork:
    """`network` maps the image, and any altered copy of it, to the (N, 1) number to explain."""

    network: nn.Module
    target: Found  #: What was asked about. Its `value` is the number for the image itself.
    predictions: list[Found]
    _measure_scale: Callable[[], ActivationFn] = field(repr=False)

    @cached_property
    def activation_fn(self) -> ActivationFn:
        """For benchmarks: brings the number to the range from 0 to 1. It may cost five passes."""
        return self._measure_scale()


def ask(task: Task, image: Tensor, further: Further, **question: Any) -> QuestionNetwork:
    if task.shares_batches:
        raise QuestionError("A classifier needs no ask: explain its network, and give a target.")
    task.check_asks(question)
    images, whole = _one(image, task), Runner(task.network).given(further)
    if question.get("target") is not None:
        question["target"] = task.labels.resolve(question["target"])
    if question.get("box") is not None:
        question["box"] = checked_box(question["box"])
    if question.get("reference") is not None:
        reference = torch.as_tensor(question["reference"]).detach()
        if reference.ndim > 2:
            (reference,) = task.outputs(whole, whole.place(_one(reference, task)))
        question["reference"] = reference.cpu().flatten()
    if (text := question.pop("text", None)) is not None:
        assert isinstance(task, Embedding)
        question["reference"] = task.text_vector(text, question.get("reference"))
    task.check(asked := ResolvedQuestion(**question))
    subject = task.subject(asked, Frame.plain(*images.shape[2:]))
    runner = subject.runner(whole)
    batch = Batch(runner, images)
    values = batch.logits()[0].cpu()
    answer = subject.answer(values, torch.ones_like(values))
    for doubt in answer.warnings:
        warnings.warn(doubt, ExplanationWarning, stacklevel=3)
    scale = partial(subject.scale, batch, task.scored_sign)
    return QuestionNetwork(BoundNetwork(runner), answer.target, answer.outcome.found, scale)


def _one(image: Tensor, task: Task) -> Tensor:
    is_single = isinstance(image, Tensor) and image.ndim == 1 + len(task.input.size)
    images = image[None] if is_single else image
    check_images(images)
    if len(images) > 1:
        raise QuestionError(f"A question is about one image, not {len(images)}; ask for each.")
    return images
