"""One image: its prediction, and its map."""

import copy
import io
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gradsight.app.imaging.draw import Canvas, aligned
from gradsight.app.imaging.erase import EraseSource, Erasure
from gradsight.app.imaging.png import png_bytes
from gradsight.app.imaging.reader import ImageSource, Prepared
from gradsight.app.imaging.sources import Source
from gradsight.app.options.analyses import Question
from gradsight.app.plain import plain
from gradsight.app.service.device_thread import DeviceCall, Priority
from gradsight.app.service.erasing import BRIGHTEST_SHARE, brightest_part
from gradsight.app.service.questions import resolved
from gradsight.app.service.served import Prediction, ServedModel
from gradsight.explain import Auto, Explainer, Explanation
from gradsight.explain.geometry import Frame, Region
from gradsight.explain.methods.base import Sign, two_sided
from gradsight.models.parts import TaskName
from gradsight.models.tasks.base import Subject

_QUICK_PASSES = 4


@dataclass(frozen=True)
class Saliency:
    """A map and all that goes with it. In a notebook it shows as its overlay."""

    model: str
    method: str  #: For `auto`, the method that it picked.
    params: dict[str, Any]
    seed: int
    sign: Sign
    legend: str  #: How to read the overlay's colours.
    predictions: list[Prediction]
    target: Prediction  #: With `weights`, the class of the largest weight.
    versus: Prediction | None
    size: tuple[int, int]  #: The upright image's width and height.
    region: Region
    details: dict[str, Any]
    warnings: list[str]
    map: NDArray[np.float32] = field(repr=False)  #: (H, W), on the model's input grid.
    channels: NDArray[np.float32] | None = field(repr=False)  #: (C, H, W), signed.
    _canvas: Canvas = field(repr=False)
    sha256: str = ""  #: Of the model's weights.
    task: TaskName = "classification"

    @cached_property
    def overlay(self) -> Image.Image:
        return self._canvas.overlay(self.map, signed=self.sign == "signed")

    @cached_property
    def heatmap(self) -> Image.Image:
        return self._canvas.heatmap(self.map, signed=self.sign == "signed")

    @cached_property
    def aligned(self) -> NDArray[np.float32]:
        """The map at the upright image's own size, and NaN where the model did not look."""
        return aligned(self.map, self.region, self.size)

    def brightest(
        self, share: float = BRIGHTEST_SHARE, without: EraseSource | None = None
    ) -> list[tuple[int, int, int, int]]:
        """Give the boxes where the map is highest, for `erase`. They cover `share` of the region.

        `without` is a part to leave out, such as one that is erased already.
        """
        height, width = self.map.shape
        frame = Frame(self.region, self.size, (height, width))
        return brightest_part(self.map, frame, share, without, signed=self.sign == "signed")

    def to_dict(self) -> dict[str, Any]:
        """The JSON answer of `/v1/saliency`, with `map` in place of the overlay."""
        return plain(self.about() | {"map": self.map})

    def about(self) -> dict[str, Any]:
        """All but the arrays and pictures, under the names that `/v1/saliency` gives them."""
        found = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        width, height = found.pop("size")
        return found | {"image": {"width": width, "height": height}}

    def to_npz(self) -> bytes:
        """The whole result as a NumPy archive, which `from_npz` reads."""
        arrays: dict[str, Any] = {
            "answer": json.dumps(plain(self.about())),
            "map": self.map,
            "photo": np.asarray(self._canvas.gray),
        }
        optional = {"channels": self.channels, "asked": self._canvas.asked}
        arrays |= {name: array for name, array in optional.items() if array is not None}
        file = io.BytesIO()
        np.savez(file, **arrays)
        return file.getvalue()

    @classmethod
    def from_npz(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as arrays:
            about = json.loads(arrays["answer"].item())
            size = about["image"]["width"], about["image"]["height"]
            region = Region(**about["region"])
            canvas = Canvas.of_shrunk(Image.fromarray(arrays["photo"]), size, region)
            about |= {
                "predictions": [Prediction(**each) for each in about["predictions"]],
                "target": Prediction(**about["target"]),
                "versus": about["versus"] and Prediction(**about["versus"]),
                "size": size,
                "region": region,
                "map": arrays["map"],
                "channels": arrays.get("channels"),
                "_canvas": replace(canvas, asked=arrays.get("asked")),
            }
        return cls(**{each.name: about[each.name] for each in fields(cls)})

    def _repr_png_(self) -> bytes:
        return png_bytes(self.overlay)


class MapMaker:
    """One method on one model. Every map, of one image or of a batch, is put together here."""

    def __init__(self, served: ServedModel, question: Question) -> None:
        self.served, self.question = served, question
        self.explainer: Explainer = served.settled_explainer(
            question["method"], question["params"], question["sign"], question["seed"]
        )
        self.passes = self.explainer.passes(served.model.input.size)

    def saliency(
        self,
        prepared: Prepared,
        subject: Subject,
        result: Explanation,
        row: int,
        doubts: Sequence[str] = (),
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
            _canvas=prepared.canvas.marked(prepared.size, answer.target.box, answer.pixels),
        )

    def _sign_warnings(self, subject: Subject, result: Explanation) -> list[str]:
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

    def answer(
        self, image: ImageSource | Source, abandoned: threading.Event | None = None
    ) -> Saliency:
        prepared = self.served.reader.prepare(image, to_draw=True, erasure=self.erasure)
        subject = self.served.model.task_handler.subject(self.ask, prepared.frame)
        result, row = self.explain(prepared.tensor, subject, abandoned)
        return self.saliency(prepared, subject, result, row, self.warnings)

    def explain(
        self, tensor: Tensor, subject: Subject, abandoned: threading.Event | None
    ) -> tuple[Explanation, int]:
        """Explain a preprocessed image. Give the batch that it was in, and its row there."""
        served, question = self.served, self.question
        task = DeviceCall(self._explain, (tensor, subject), Priority.LONG, abandoned)
        if self.passes <= _QUICK_PASSES:
            task.priority = Priority.QUICK
        if self.passes <= _QUICK_PASSES and served.model.task_handler.shares_batches:
            task.group_size = served.runner.batch_size(tensor)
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
        explainer.runner = subjects[0].runner(self.served.runner)
        result = explainer.explain(torch.stack(tensors), [each.target for each in subjects])
        return [(result, row) for row in range(len(items))]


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
    return np.ascontiguousarray(values.float().numpy())
