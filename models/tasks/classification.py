"""Classification: a row of logits, and the question of which class."""

from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor, nn

from gradsight.explain import Batch, Runner, Sign, Target
from gradsight.explain.geometry import Frame
from gradsight.explain.methods.base import Activation as ActivationFn
from gradsight.models.errors import LabelError, ModelError, QuestionError, some
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.timm_config import is_timm, timm_labels
from gradsight.models.labels import Labels, imagenet
from gradsight.models.outputs.logits import dry_run
from gradsight.models.outputs.trial import NetworkOptions
from gradsight.models.parts import Activation
from gradsight.models.remarks import Remark
from gradsight.models.tasks.base import (
    Answer,
    Found,
    ImageOutput,
    ResolvedQuestion,
    Subject,
    Task,
    finite,
)

_SHOWN = 5
_SINGLE_OUTPUT = (
    "The network has a single output, and nothing says what it means. For a quantity, give --task "
    'regression, or task = "regression" in a manifest or in Python. For the logit of a binary '
    'classifier, give --task classification, or task = "classification", or two labels.'
)


class Classification(Task):
    name = "classification"
    asks = ("target", "versus", "weights")
    shares_batches = True

    def __init__(
        self, network: nn.Module, spec: InputSpec, stated: NetworkOptions, labels: Labels | None
    ) -> None:
        super().__init__(network, spec, stated, labels)
        self.refuse_keys(stated, "threshold")
        if spec.varies:
            raise ModelError(
                f'resize = "{spec.resize}" gives inputs of many sizes, and a classifier\'s go in '
                "batches. Make it crop, squash or pad."
            )
        run = dry_run(network, spec, stated)
        self.network, self.notes = run.network, run.notes
        self.activation = activation_for(stated.activation, run.activation, run.outputs)
        clues = stated.task, stated.activation, stated.returns, run.activation, stated.labels == 2
        if run.outputs == 1 and not any(clues):
            raise ModelError(_SINGLE_OUTPUT)
        self.labels = labels_for(
            self._default_labels(network, run.outputs) if labels is None else labels, run.outputs
        )

    def activate(self, columns: Tensor) -> Tensor:
        return torch.sigmoid(columns) if self.activation == "sigmoid" else columns.softmax(-1)

    def outputs(self, runner: Runner, images: Tensor) -> list[Tensor]:
        return list(runner.logits(images).cpu())

    def outcome(self, output: Tensor, frame: Frame | None = None) -> ImageOutput:
        """The five likeliest classes. The first is the one that `argmax` picks."""
        order = output.argsort(descending=True, stable=True)[:_SHOWN].tolist()
        return ImageOutput(self.found(output, order), bool(output.isfinite().all()))

    def found(self, logits: Tensor, classes: list[int]) -> list[Found]:
        probabilities = self.activate(logits.float())
        return [
            Found(n, self.labels[n], finite(probabilities[n]), finite(logits[n])) for n in classes
        ]

    def check(self, ask: ResolvedQuestion) -> None:
        super().check(ask)
        if ask.weights is not None and (ask.target, ask.versus) != (None, None):
            raise QuestionError("weights replaces target and versus; give one or the other.")
        if ask.versus is not None and ask.versus == ask.target:
            raise QuestionError("target and versus are the same class; choose two different ones.")

    def subject(self, ask: ResolvedQuestion, frame: Frame) -> Subject:
        return _Classes(self, Target(ask.target, ask.versus, ask.weights))

    def _default_labels(self, network: nn.Module, outputs: int) -> Labels:
        if is_timm(network) and (own := timm_labels(network)) and len(own) == outputs:
            return own
        if own := self.configured(outputs):
            return own
        if outputs == imagenet.CLASSES:
            note = "No labels were given, so the 1000 classes are assumed to be ImageNet's."
            self.notes.append(Remark.note(note))
            return imagenet.imagenet_labels()
        if outputs == 1:
            return Labels(["negative", "positive"])
        self.notes.append(
            Remark.note("No labels were given, so the classes are named by their indices.")
        )
        return self.named(None, outputs, "class")


class _Classes(Subject):
    """Every question of a classifier is a weighting of its logits, so all share one runner."""

    def __init__(self, task: Classification, target: Target) -> None:
        self._task, self.target = task, target

    def runner(self, whole: Runner) -> Runner:
        return whole

    def answer(self, logits: Tensor, weights: Tensor) -> Answer:
        task, versus = self._task, self.target.versus
        if not weights.any():
            raise QuestionError(
                f"versus is {task.labels[int(logits.argmax())]!r}, which is the prediction and "
                "so the default target too; give a target."
            )
        heaviest = int(weights.masked_fill(weights == 0, -torch.inf).argmax())
        target, *against = task.found(logits, [heaviest, *([] if versus is None else [versus])])
        value = finite((weights * logits)[weights != 0].sum())
        return Answer(task.outcome(logits), replace(target, value=value), next(iter(against), None))

    def scale(self, batch: Batch, sign: Sign | None) -> ActivationFn:
        return self._task.activate


def activation_for(given: Activation | None, own: Activation | None, outputs: int) -> Activation:
    if given is None:
        return own or ("sigmoid" if outputs == 1 else "softmax")
    if given not in get_args(Activation):
        raise ModelError(f"The activation is {given!r}. Make it softmax, or sigmoid (multi-label).")
    if given == "softmax" and outputs == 1:
        raise ModelError("The softmax of a single logit is always 1. Make the activation sigmoid.")
    if own not in (None, given):
        raise ModelError(
            f"The activation is {given}, but the network's own probabilities are a {own}'s. "
            "Leave the activation out."
        )
    return given


def labels_for(labels: Labels, outputs: int) -> Labels:
    if outputs == len(labels) == 1:
        return Labels([f"not {labels[0]}", labels[0]])
    if len(labels) == max(outputs, 2):
        return labels
    advice = (
        "a single logit. Give the negative class and then the positive one"
        if outputs == 1
        else f"{outputs} outputs. Give one name for each, in their order"
    )
    examples = some(map(repr, labels), 3)
    raise LabelError(f"There are {len(labels)} labels ({examples}) for a network with {advice}.")
