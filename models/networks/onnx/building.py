"""The steps from an ONNX file to a checked network and what the file says about it."""

import warnings
from pathlib import Path

from gradsight.models.errors import ModelError
from gradsight.models.files.manifest import Manifest
from gradsight.models.networks.graph_input import GraphInput, given_bytes
from gradsight.models.networks.onnx import ultralytics
from gradsight.models.networks.onnx.converting import convert
from gradsight.models.networks.onnx.operators import refuse_unsupported
from gradsight.models.networks.onnx.reading import declared_inputs, read
from gradsight.models.networks.onnx.reference import examples_of, run_onnxruntime
from gradsight.models.parts import ModelParts
from gradsight.models.remarks import Remark


def build(path: Path, manifest: Manifest) -> ModelParts:
    model = read(path)
    metadata = ultralytics.metadata_of(path, model)
    declared, others = declared_inputs(path, model, manifest.inputs)
    layout = GraphInput.of(path, declared.shape, manifest, metadata.size if metadata else None)
    if manifest.input.get("resize") in ("fit", "limit"):
        raise ModelError(f'{path} is run at one size. Make its resize "pad", "squash" or "crop".')
    try:
        with warnings.catch_warnings(action="ignore"):
            refuse_unsupported(model.graph)
            further = {
                x.name: examples_of(x, manifest.inputs[x.name], layout.shape) for x in others
            }
            reference = run_onnxruntime(model, declared, layout.shape, further)
            network = convert(model, declared, reference)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    note = f"Read {path.name} as an ONNX graph. Its outputs agree with onnxruntime's."
    parts = ModelParts(
        network, layout.spec, notes=[Remark.note(note)], unknown_input=layout.unknown
    )
    if declared.dtype in ("uint8", "int32", "int64"):
        parts = given_bytes(path, parts, manifest)
    return ultralytics.described(parts, metadata) if metadata else parts
