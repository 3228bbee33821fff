"""Classification: a row of logits, and the question of which class."""

from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor, nn

from gradsight.explain import Batch, Runner, Sign, Target
from gradsight.explain.geometry import Frame
from gradsight.explain.methods.base import Activation as ActivationFn
from gradsight.explain.screen.outputs import is_ranking
from gradsight.explain.state import recording
from gradsight.models.errors import LabelError, ModelError, QuestionError, TransformError, some
from gradsight.models.inputs.timm_config import is_timm, timm_labels
from gradsight.models.labels import Labels, imagenet
from gradsight.models.outputs.final_activation import find_inverse
from gradsight.models.outputs.parts import (
    CLASSIFIER_OUTPUT,
    choose_part,
    is_rows,
    parts_of,
    wrong_output,
)
from gradsight.models.outputs.trial import Logits, NetworkOptions, Reading, TrialPass, first_trial
from gradsight.models.parts import Activation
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
    unused_keys = ("threshold",)

    def __init__(self, network: nn.Module, stated: NetworkOptions) -> None:
        super().__init__(network, stated)
        if stated.input.varies and stated.input.transform:
            raise TransformError(
                "The transform gives inputs of many sizes, and a classifier's go in batches. "
                "End it with a crop or a pad to one size."
            )
        if stated.input.varies:
            raise ModelError(
                f'resize = "{stated.input.resize}" gives inputs of many sizes, and a classifier\'s '
                "go in batches. Make it crop, squash or pad."
            )
        outputs, own = self._try_out(network, stated)
        self.activation = activation_for(stated.activation, own, outputs)
        clues = stated.task, stated.activation, stated.returns, own, len(stated.labels or ()) == 2
        if outputs == 1 and not any(clues):
            raise ModelError(_SINGLE_OUTPUT)
        self.labels = labels_for(stated.labels or self._default_labels(network, outputs), outputs)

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

    def check(self, question: ResolvedQuestion) -> None:
        super().check(question)
        if question.weights is not None and (question.target, question.versus) != (None, None):
            raise QuestionError("weights replaces target and versus; give one or the other.")
        if question.versus is not None and question.versus == question.target:
            raise QuestionError("target and versus are the same class; choose two different ones.")

    def subject(self, question: ResolvedQuestion, frame: Frame) -> Subject:
        return _Classes(self, Target(question.target, question.versus, question.weights))

    def _try_out(self, network: nn.Module, stated: NetworkOptions) -> tuple[int, Activation | None]:
        """Set `network` to one that gives logits. Returns their number and its own activation.

        It runs two images and then one, since a stray `squeeze()` shows only in a batch of one.
        """
        pair, self.notes = first_trial(network, stated)
        count = len(stated.labels) if stated.labels else None
        name, choice_notes = choose_part(pair.output, 2, stated.output, count)
        scores = parts_of(pair.output)[name]
        alone = parts_of(TrialPass.run(network, stated.input, pair.reading, 1).output).get(name)
        if not is_rows(scores, 2) or alone is None or scores.numel() != 2 * alone.numel():
            raise wrong_output(scores, CLASSIFIER_OUTPUT)
        if is_ranking(scores):
            raise ModelError(
                "The network returns its best scores in order, so a column is no one class. Return "
                "the scores of all classes, without max, topk or sort."
            )
        with recording():
            rows = scores.reshape(2, -1)
            inverse, notes = find_inverse(rows, pair.calls, stated.returns, stated.activation)
        self.notes += [*choice_notes, *notes]
        if not inverse.logits(rows.detach(), pair.calls).isfinite().all():
            self.warn("The logits for a trial image are not finite: the weights may be damaged.")
        reading = replace(pair.reading, part=name, inverse=inverse)
        declared = stated.returns is not None
        is_plain = reading == Reading() and not declared and scores.ndim == alone.ndim == 2
        self.network = network if is_plain else Logits(network, reading, declared=declared)
        return rows.shape[1], inverse.activation

    def _default_labels(self, network: nn.Module, outputs: int) -> Labels:
        if is_timm(network) and (own := timm_labels(network)) and len(own) == outputs:
            return own
        if own := self.configured(outputs):
            return own
        if outputs == imagenet.CLASSES:
            self.note("No labels were given, so the 1000 classes are assumed to be ImageNet's.")
            return imagenet.imagenet_labels()
        if outputs == 1:
            return Labels(["negative", "positive"])
        self.note("No labels were given, so the classes are named by their indices.")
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
