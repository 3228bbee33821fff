"""Embedding: a vector, and the question of why it is like another."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, runtime_checkable

import torch.nn.functional as F
from torch import Tensor, nn

from gradsight.explain.backend.readout import Quantity, Traits
from gradsight.explain.geometry import Frame
from gradsight.models.errors import ModelError, QuestionError
from gradsight.models.labels import Labels, imagenet
from gradsight.models.outputs.parts import is_rows, only_part, parts_of, wrong_output
from gradsight.models.outputs.trial import NetworkOptions, Reading, first_trial
from gradsight.models.tasks.base import Answer, Found, ImageOutput, ResolvedQuestion
from gradsight.models.tasks.grids import has_channels_last, patch_counts
from gradsight.models.tasks.numbers import AsItIs, NumberTask

# The names that transformers gives to the vector, with the most finished form first.
_USUAL_PARTS = ("image_embeds", "pooler_output", "last_hidden_state")
_SAME_DIRECTION = 1e-9  # One minus the cosine of two vectors that differ only by rounding.
_AT_THE_PEAK = (
    "reference is this image's own vector. The cosine's gradient is zero there, so a map made from "
    "the plain gradient shows only rounding; give another image, or use auto or occlusion"
)
_LIKE_LOGITS = (
    f"The vector has {imagenet.CLASSES} numbers, as an ImageNet classifier's logits do. For its "
    "features, take the head off the network."
)

#: The axes that are averaged, or "first" for the class token.
_Pooling = tuple[int, ...] | Literal["first"]


@runtime_checkable
class _ReadsText(Protocol):
    def embed_text(self, text: str) -> Tensor: ...


class Embedding(NumberTask):
    name = "embedding"
    asks = ("reference", "text")
    traits = Traits(compares=True)
    unused_keys = ("activation", "returns", "threshold", "labels")

    def __init__(self, network: nn.Module, stated: NetworkOptions) -> None:
        super().__init__(network, stated)
        trial, self.notes = first_trial(network, stated)
        part = only_part(trial.output, stated.output, _USUAL_PARTS, lambda t: is_rows(t, 2))
        if part == "logits" and stated.output is None:
            raise ModelError(
                "The network gives class logits, and an embedding is the features before them. "
                'Give its backbone, or its folder to load_model; or state output = "logits" if '
                "the head was trained as the embedding."
            )
        values = parts_of(trial.output)[part]
        if values.ndim not in (2, 3, 4) or len(values) != 2 or not values.is_floating_point():
            raise wrong_output(values, "An embedding is a row of numbers for each image.")
        pooling, how = _pooling(values, trial.reading, stated.input.trial_size)
        call = _Vectors(replace(trial.reading, part=part, axes=values.ndim), pooling)
        self.length = call.pooled(values).shape[1]
        if self.length < 2:
            raise ModelError('The network gives one number an image. Make the task "regression".')
        if part or how:
            where = f"the network's output {part}".rstrip()
            self.note(f"The vector is {how}{where}.")
        if self.length == imagenet.CLASSES:
            self.warn(_LIKE_LOGITS)
        # Texts lie in the space of the finished vector, and of no other part of the output.
        self._reads_text = isinstance(network, _ReadsText) and not pooling
        self.labels = Labels(["similarity"])
        self.network = self.read(network, call, AsItIs())

    @property
    def usable_asks(self) -> tuple[str, ...]:
        return self.asks if self._reads_text else ("reference",)

    def outcome(self, output: Tensor, frame: Frame) -> ImageOutput:
        return ImageOutput([], bool(output.isfinite().all()), vector=output.tolist())

    def text_vector(self, text: str, reference: object = None) -> Tensor:
        """Embed a question's `text`, which stands for a `reference`. This runs the network."""
        if reference is not None:
            raise QuestionError("text replaces reference; give one or the other.")
        if not self._reads_text:
            raise QuestionError(
                "text needs a model that also embeds texts, such as CLIP or SigLIP in "
                "transformers' form; give this one an image as reference."
            )
        if not isinstance(text, str) or not text.strip():
            raise QuestionError('text must be words, such as "a photo of a cat".')
        network: Any = self.network.wrapped
        vector: Tensor = network.embed_text(text.strip())
        return vector.cpu().double()

    def check(self, question: ResolvedQuestion) -> None:
        super().check(question)
        if question.reference is None:
            or_words = " Or give words as text." if self._reads_text else ""
            raise QuestionError(
                "An embedding's map shows why an image is like another; give that image, or its "
                f"vector, as reference.{or_words}"
            )
        if question.reference.shape != (self.length,):
            raise QuestionError(
                f"reference has {question.reference.numel()} numbers, but this model's vectors "
                f"have {self.length}; give one that the same model made."
            )
        if not (question.reference.isfinite().all() and question.reference.any()):
            raise QuestionError("reference is all zero or not finite, so it has no direction.")

    def settle(
        self, question: ResolvedQuestion, output: Tensor, frame: Frame
    ) -> tuple[Quantity, Answer]:
        assert question.reference is not None
        direction = F.normalize(question.reference.double() / question.reference.abs().max(), dim=0)
        cosine = F.normalize(output.cpu().double(), dim=0) @ direction
        doubts = (_AT_THE_PEAK,) if 1 - cosine < _SAME_DIRECTION else ()
        answer = Answer(self.outcome(output, frame), Found(0, self.labels[0]), warnings=doubts)
        return _Cosine(direction.to(output.dtype).to(output.device)), answer


@dataclass(frozen=True)
class _Vectors:
    reading: Reading
    pooling: _Pooling

    def __call__(self, network: nn.Module, images: Tensor) -> Tensor:
        return self.pooled(self.reading.read(network, images))

    def pooled(self, values: Tensor) -> Tensor:
        if self.pooling == "first":
            return values[:, 0]
        return values.mean(self.pooling) if self.pooling else values.flatten(1)


@dataclass(frozen=True)
class _Cosine(Quantity):
    direction: Tensor  #: Of length 1.

    def __call__(self, output: Tensor, size: tuple[int, ...]) -> Tensor:
        return F.normalize(output, dim=1) @ self.direction[:, None]


def _pooling(values: Tensor, reading: Reading, size: tuple[int, ...]) -> tuple[_Pooling, str]:
    """How a trial's output becomes (N, D), and the words for that."""
    if is_rows(values, 2):
        return (), ""
    if values.ndim == 4:
        last = has_channels_last(values.shape, size, usually=reading.channels_last)
        return (1, 2) if last else (2, 3), "the mean over the grid of "
    # With one token for each patch there is no class token, and the first is only a corner.
    tokens, patches = values.shape[1], patch_counts(size)
    if tokens in patches and tokens - 1 not in patches:
        return (1,), "the mean over the tokens of "
    return "first", "the first token of "
