"""What Ultralytics writes into the metadata of a YOLO's ONNX export. Its package is never used."""

import ast
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
from torch import Tensor, nn

from gradsight.explain.backend.wrapper import Wrapper
from gradsight.models.errors import ModelError, as_model_error, shorten
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.labels import Labels
from gradsight.models.labels.files import names_from
from gradsight.models.labels.imagenet import readable_labels
from gradsight.models.outputs.parts import parts_of
from gradsight.models.parts import ModelParts
from gradsight.models.remarks import Remark

# The tasks whose output has boxes and scores first, with what follows them.
_BESIDE_BOXES = {"segment": "masks", "pose": "keypoints"}
_TASKS = ("detect", "classify", *_BESIDE_BOXES)


@dataclass(frozen=True)
class YoloMetadata:
    task: str
    labels: Labels
    size: tuple[int, ...] | None
    suppressed: bool  #: Whether the output is a list of detections.


def metadata_of(path: Path, model: onnx.ModelProto) -> YoloMetadata | None:
    entries = {entry.key: entry.value for entry in model.metadata_props}
    # YOLOv5 names no task. Its classifiers have the same two entries, but another preprocessing.
    gives_boxes = len(model.graph.output[0].type.tensor_type.shape.dim) == 3
    if entries.keys() == {"stride", "names"} and gives_boxes:
        entries["task"] = "detect"
    if not entries.keys() >= {"task", "names"} or not entries.keys() & {"imgsz", "stride"}:
        return None
    if entries["task"] not in _TASKS:
        raise ModelError(
            f"{path} is a YOLO for the task {shorten(entries['task'])!r}, whose output cannot be "
            f"read. The tasks that can are {', '.join(_TASKS)}; rotated boxes (obb) cannot."
        )
    with as_model_error(f"Cannot read the names and imgsz in {path}", "Export it again."):
        labels = readable_labels(names_from(ast.literal_eval(entries["names"])))
        size = InputSpec(ast.literal_eval(entries["imgsz"])).size if "imgsz" in entries else None
    return YoloMetadata(entries["task"], labels, size, entries.get("end2end") == "True")


def described(parts: ModelParts, metadata: YoloMetadata) -> ModelParts:
    """Add the task, the labels, and the preprocessing of Ultralytics's own predictions."""
    spec = InputSpec(parts.input.size, parts.input.channels, mean=(0,), std=(1,))
    note = "Its YOLO metadata gives the task, labels and preprocessing, where none are stated."
    parts = replace(parts, labels=metadata.labels, unknown_input=())
    parts.notes.append(Remark.note(note))
    if metadata.task == "classify":
        is_square = spec.size[0] == spec.size[1]
        spec = replace(spec, resize="crop" if is_square else "squash")
        return replace(parts, input=spec, task="classification")
    if beside := _BESIDE_BOXES.get(metadata.task):
        parts.network = _BoxesOnly(parts.network, metadata)
        parts.notes.append(Remark.note(f"Its detections are explained, and not their {beside}."))
    # torch's resizing is within one level of OpenCV's, which Ultralytics uses.
    letterboxed = replace(
        spec,
        resize="pad",
        pad_color=(114,),
        resizer="torch",
        antialias=False,
        size_rounding="nearest",
    )
    return replace(parts, input=letterboxed, task="detection")


class _BoxesOnly(Wrapper):
    """Drops the numbers of masks or keypoints, which follow each box and its scores."""

    def __init__(self, network: nn.Module, metadata: YoloMetadata) -> None:
        super().__init__(network)
        self._kept: Any = (..., slice(6))
        if not metadata.suppressed:
            self._kept = (slice(None), slice(4 + len(metadata.labels)))

    def forward(self, images: Tensor) -> Tensor:
        return next(iter(parts_of(self.wrapped(images)).values()))[self._kept]
