"""Reading an ONNX file and the weights beside it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from gradsight.models.errors import ModelError, as_model_error, require_known, some
from gradsight.models.files.formats.checkpoint import DAMAGED

LARGEST = 2**31 - 1  # Of a protobuf message, in which onnxruntime is handed the model.


@dataclass(frozen=True)
class DeclaredInput:
    name: str
    batch: int | None
    shape: list[int | None]  #: Of one image, with None for a free axis.
    dtype: np.dtype[Any]


def read(path: Path) -> onnx.ModelProto:
    """Read the model with all its weights, and with its functions spelled out."""
    _check_size(path, path.stat().st_size)
    with as_model_error(f"{path} is a truncated or corrupt ONNX file, or no ONNX file", DAMAGED):
        model = onnx.load(path, format="protobuf", load_external_data=False)
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise ModelError(
            f"{path} holds no whole ONNX graph, so it is cut or no ONNX file. {DAMAGED}"
        )
    _check_external_files(path, model)
    with as_model_error(f"Cannot read the weights beside {path}", DAMAGED):
        onnx.load_external_data_for_model(model, str(path.parent))
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def declared_inputs(
    path: Path, model: onnx.ModelProto, stated: Collection[str] = ()
) -> tuple[DeclaredInput, list[DeclaredInput]]:
    """Give the graph's input for the image, and the further ones, which have to be `stated`."""
    weights = {tensor.name for tensor in model.graph.initializer}  # Old files list them as inputs.
    inputs = {x.name: _declared(path, x) for x in model.graph.input if x.name not in weights}
    for name in stated:
        require_known(name, inputs, "input")
    if len(images := [each for each in inputs.values() if each.name not in stated]) != 1:
        raise ModelError(
            f"{path} takes {len(inputs)} inputs ({some(inputs)}). Below [inputs] in a manifest, "
            'state a default for each but the image: a number, a list, or "image" for a view.'
        )
    return images[0], [inputs[name] for name in stated]


def _declared(path: Path, declared: onnx.ValueInfoProto) -> DeclaredInput:
    kind = declared.type.tensor_type
    sides = [side.dim_value if side.dim_value > 0 else None for side in kind.shape.dim]
    batch, *shape = sides or [None] * 4
    with as_model_error(f"{path} does not take a tensor", "Export a network that takes images."):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    return DeclaredInput(declared.name, batch, shape, dtype)


def external_locations(model: onnx.ModelProto) -> list[str]:
    """List the files that hold the model's weights, relative to its folder."""
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def _check_external_files(path: Path, model: onnx.ModelProto) -> None:
    """Refuse weights that are missing or elsewhere. onnx checks again as it opens each file."""
    total = path.stat().st_size
    for location in external_locations(model):
        file = path.parent / location
        if not file.resolve().is_relative_to(path.parent.resolve()):
            raise ModelError(
                f"{path} keeps weights in {location!r}, which is outside its folder and is not "
                "read. Save the model with its data beside it, as a file and not as a link."
            )
        if not file.is_file():
            raise ModelError(
                f"{path} keeps its weights in {location!r}, which is missing. Copy that file "
                "from where the model was exported, and put it beside this one."
            )
        total += file.stat().st_size
    _check_size(path, total)


def _check_size(path: Path, size: int) -> None:
    if size > LARGEST:
        raise ModelError(
            f"{path} has {size / 2**30:.1f} GiB with its weights, and an ONNX model may have 2. "
            "Save the torch network with Model.save instead."
        )
