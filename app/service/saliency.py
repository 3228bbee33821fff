"""One image: its prediction, and its map."""

import copy
import json
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradsight.app.imaging.arrays import ImageSource
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.reader import Prepared
from gradsight.app.imaging.sources import Source
from gradsight.app.options.analyses import Question
from gradsight.app.service.answers import Prediction, Saliency
from gradsight.app.service.band_effects import effects_of
from gradsight.app.service.device_thread import DeviceCall, Priority
from gradsight.app.service.further import ImageInputs
from gradsight.app.service.questions import resolved
from gradsight.app.service.served import ServedModel
from gradsight.explain import Auto, Explainer, Explanation, Target
from gradsight.explain.methods.bands import band_drops
from gradsight.explain.methods.base import Sign, two_sided
from gradsight.models.parts import TaskName
from gradsight.models.tasks.base import Answer, Subject

_QUICK_PASSES = 4


class Answered(Protocol):
    """A question about one image, as far as its map tells of it."""

    @property
    def target(self) -> Target: ...

    def answer(self, logits: Tensor, weights: Tensor) -> Answer: ...


class MapMaker:
    """One method on one model. Every map, of one image or of a batch, is put together here."""

    def __init__(self, served: ServedModel, question: Question) -> None:
        self.served, self.question = served, question
        self.explainer: Explainer = served.settled_explainer(
            question["method"], question["params"], question["sign"], question["seed"]
        )
        self.passes = self.explainer.passes(served.model.input.size)
        spec = served.model.input
        #: What it costs to measure how much each band matters, or 0 if that is not done.
        self.band_passes = spec.channels + 1 if spec.has_bands and not question["skip_bands"] else 0

    def saliency(
        self,
        prepared: Prepared,
        subject: Answered,
        result: Explanation,
        row: int,
        doubts: Sequence[str] = (),
        drops: Sequence[float] = (),
        inputs: ImageInputs | None = None,
    ) -> Saliency:
        """Give the map in that row of `result`, of an image that was prepared `to_draw`."""
        served, question = self.served, self.question
        answer = subject.answer(result.logits[row], result.weights[row])
        assert prepared.canvas is not None
        warnings = [
            *served.warnings_for(self.explainer),
            *prepared.warnings,
            *doubts,
            *answer.warnings,
            *result.remarks[row].warnings,
            *self._sign_warnings(subject, result),
        ]
        method, params = method_used(question["method"], self.explainer)
        return Saliency(
            model=served.name,
            sha256=served.model.sha256,
            task=served.model.task,
            method=method,
            params=params,
            seed=question["seed"],
            sign=result.sign,
            legend=_legend(self.explainer, result.sign, served.model.task),
            predictions=[Prediction.of(each) for each in answer.outcome.found],
            target=Prediction.of(answer.target),
            versus=Prediction.of(answer.versus) if answer.versus else None,
            size=prepared.size,
            region=prepared.region,
            details=result.remarks[row].details,
            warnings=list(dict.fromkeys(warnings)),
            map=_array(result.maps[row, 0]),
            channels=None if result.attributions is None else _array(result.attributions[row]),
            inputs={name: _array(values[row]) for name, values in result.inputs.items()},
            input_values=inputs.values if inputs else {},
            _canvas=prepared.canvas.marked(prepared.size, answer.target.box, answer.pixels),
            bands=effects_of(served.model.input.bands, [drops]) if drops else None,
            georeference=prepared.georeference,
            volume=prepared.volume,
        )

    def _sign_warnings(self, subject: Answered, result: Explanation) -> list[str]:
        if two_sided([subject.target], result.logits) and (
            result.sign == "absolute" or "signed" not in self.explainer.signs
        ):
            return [
                "this map has no sign, so it does not show which of the classes a pixel favours"
            ]
        return []


class SaliencyRequest(MapMaker):
    """A question that has been checked against its model, and can be put to any one image."""

    def __init__(self, served: ServedModel, question: Question) -> None:
        super().__init__(served, question)
        self.erasure = Erasure.of(question["erase"], question["fill"])
        self.ask, self.warnings = resolved(served, question)
        self.inputs = ImageInputs.asked(served, question["inputs"])

    def answer(
        self, image: ImageSource | Source, abandoned: threading.Event | None = None
    ) -> Saliency:
        assert not self.question["tiles"], "a TiledRequest answers that"
        prepared = self.served.reader.prepare(image, to_draw=True, erasure=self.erasure)
        subject = self.served.model.task_handler.subject(self.ask, prepared.frame)
        result, row = self.explain(prepared.tensor, subject, abandoned)
        drops: list[float] = []
        if self.band_passes:
            asked = prepared.tensor, subject, result.weights[row]
            drops = self.served.run(DeviceCall(self._band_drops, asked, Priority.LONG, abandoned))
        doubts = [*self.warnings, *self.inputs.warnings]
        return self.saliency(prepared, subject, result, row, doubts, drops, self.inputs)

    def explain(
        self, tensor: Tensor, subject: Subject, abandoned: threading.Event | None
    ) -> tuple[Explanation, int]:
        """Explain a preprocessed image. Give the batch that it was in, and its row there."""
        served, question = self.served, self.question
        task = DeviceCall(self._explain, (tensor, subject), Priority.LONG, abandoned)
        if self.passes <= _QUICK_PASSES:
            task.priority = Priority.QUICK
        shares_batches = served.model.task_handler.shares_batches and not served.model.inputs
        if self.passes <= _QUICK_PASSES and shares_batches:
            task.group_size = served.runner.batch_size(tensor[None])
            settings = json.dumps(question["params"], sort_keys=True, default=id)
            task.group = (
                served,
                question["method"],
                settings,
                question["sign"],
                question["seed"],
                subject.target.contrastive,
            )
        found: tuple[Explanation, int] = served.run(task)
        return found

    def _explain(self, items: Sequence[tuple[Tensor, Subject]]) -> list[tuple[Explanation, int]]:
        tensors, subjects = zip(*items, strict=True)
        explainer = copy.copy(self.explainer)
        explainer.runner = subjects[0].runner(self.inputs.runner(self.served))
        explainer = explainer.on(explainer.runner)
        result = explainer.explain(torch.stack(tensors), [each.target for each in subjects])
        return [(result, row) for row in range(len(items))]

    def _band_drops(self, items: Sequence[tuple[Tensor, Subject, Tensor]]) -> list[list[float]]:
        return [
            band_drops(subject.runner(self.inputs.runner(self.served)), tensor, weights)
            for tensor, subject, weights in items
        ]


def method_used(asked: str, explainer: Explainer) -> tuple[str, dict[str, Any]]:
    """The name and the parameters that give an explainer's maps, with `auto` resolved."""
    if isinstance(explainer, Auto) and explainer.method and explainer.picked:
        return explainer.method, explainer.picked.settings
    return asked, explainer.settings


def _legend(explainer: Explainer, sign: Sign, task: TaskName) -> str:
    if task == "regression":
        return _regression_legend(explainer, sign)
    if sign == "absolute" or "signed" not in explainer.signs:
        return "Yellow: the pixels that matter most, whether for the target or against it."
    if explainer.is_slope:
        colours = "Red" if sign == "signed" else "Yellow"
        opposite = " Blue: darkening them does." if sign == "signed" else ""
        return f"{colours}: brightening these pixels raises the target's score.{opposite}"
    return (
        "Red: for the target. Blue: against it." if sign == "signed" else "Yellow: for the target."
    )


def _regression_legend(explainer: Explainer, sign: Sign) -> str:
    if sign == "absolute" or "signed" not in explainer.signs:
        return "Yellow: the pixels that matter most, whether they raise the output or lower it."
    effect = "brightening these pixels raises" if explainer.is_slope else "these pixels raise"
    if sign == "positive":
        return f"Yellow: {effect} the output."
    return (
        f"Red: {effect} the output. Blue: {'it lowers' if explainer.is_slope else 'they lower'} it."
    )


def _array(values: Tensor) -> NDArray[np.float32]:
    return np.asarray(values.float().numpy(), order="C")
