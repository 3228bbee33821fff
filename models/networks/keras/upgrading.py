"""Rewriting the configurations that Keras 3 cannot load as they were saved, chiefly Keras 2's."""

from pathlib import Path
from typing import Any

from gradsight.models.errors import ModelError, shorten
from gradsight.models.networks.keras.configs import EXPORT_INSTEAD, MODELS, Config, objects_in

_OPERATIONS = "keras.src.ops.numpy"
#: TensorFlow's arithmetic, which Keras 2 saved as layers, and the operations that stand for it.
_ARITHMETIC = {
    "__operators__.add": "Add",
    "math.add": "Add",
    "nn.bias_add": "Add",
    "math.subtract": "Subtract",
    "math.multiply": "Multiply",
    "math.truediv": "TrueDivide",
}
# `x[..., ::-1]`, with which `preprocess_input` turns RGB into BGR.
_REVERSED_CHANNELS = [{"class_name": "__ellipsis__"}, {"start": None, "stop": None, "step": -1}]
_WITHOUT_GROUPS = ("DepthwiseConv2D", "SeparableConv2D", "Conv2DTranspose")


def upgrade(path: Path, config: Config, version: str) -> None:
    if not version.startswith(("1.", "2")):
        for each in objects_in(config):
            # In HDF5, Keras 3 saves an operation such as `x / 255` without its module.
            if "inbound_nodes" in each and not each["config"].keys() & {"trainable", "batch_shape"}:
                each.setdefault("module", _OPERATIONS)
        return
    for each in list(objects_in(config)):
        if each["class_name"] == "Sequential" and isinstance(each["config"], list):  # Before 2.2.3.
            each["config"] = {"layers": each["config"]}
        if isinstance(each.get("config"), dict):
            _upgrade_layer(path, each)
    for each in list(objects_in(config)):
        if each["class_name"] in MODELS and _has_calls_as_lists(each["config"]):
            _upgrade_graph(path, each["config"])
    config["module"] = (
        "keras" if config["class_name"] == "Sequential" else "keras.src.models.functional"
    )


def _upgrade_layer(path: Path, layer: Config) -> None:
    settings = layer["config"]
    if settings.get("activation") == "hard_sigmoid" or layer["class_name"] == "RandomCrop":
        name = settings.get("activation", layer["class_name"])
        raise ModelError(f"{path} uses {name}, which Keras 3 computes otherwise. {EXPORT_INSTEAD}")
    for key in ("module", "registered_name", "build_config"):
        layer.pop(key, None)  # Keras then reads the layer as one of Keras 2.
    if layer["class_name"] in _WITHOUT_GROUPS:
        settings.pop("groups", None)
    for table in (layer, settings):
        if "name" in table:
            table["name"] = _name(table["name"])


def _has_calls_as_lists(graph: Config) -> bool:
    calls = (call for layer in graph["layers"] for call in layer.get("inbound_nodes", ()))
    return any(isinstance(call, list) for call in calls)


def _upgrade_graph(path: Path, graph: Config) -> None:
    """Rewrite each call of a layer. Keras 2 counts the calls of a model in a model from 1."""
    references = [*_references([layer["inbound_nodes"] for layer in graph["layers"]])]
    ends = [*_references([graph["input_layers"], graph["output_layers"]])]
    for reference in (*references, *ends):
        reference[0] = _name(reference[0])
    from_zero = {reference[0] for reference in (*references, *ends) if reference[1] == 0}
    # Keras 3 itself subtracts 1 where a functional model gives the output.
    functional = {x["name"] for x in graph["layers"] if "input_layers" in x["config"]}
    for reference in (*references, *(end for end in ends if end[0] not in functional)):
        reference[1] -= reference[0] not in from_zero
    for key in ("input_layers", "output_layers"):
        if isinstance(graph[key], list) and len(graph[key]) == 1:
            graph[key] = graph[key][0]  # Keras 3 would take and give a list of one tensor.
    for layer in graph["layers"]:
        layer["inbound_nodes"] = [_call(node) for node in layer["inbound_nodes"]]
        if layer["class_name"] in ("TFOpLambda", "SlicingOpLambda"):
            _as_operation(path, layer)


def _call(node: list[Any]) -> Config:
    """Rewrite a list of [layer, call, output, keywords], or one of those, as arguments."""
    entries = [node] if isinstance(node[0], str) else node
    tensors = [each[2] if each[0] == "_CONSTANT_VALUE" else _tensor(each) for each in entries]
    keywords = entries[0][3] if len(entries[0]) > 3 else {}
    return {
        "args": [tensors if len(tensors) > 1 else tensors[0]],
        "kwargs": {k: _tensor(v) if _is_reference(v) else v for k, v in keywords.items()},
    }


def _as_operation(path: Path, layer: Config) -> None:
    function, (call,) = layer["config"]["function"], layer["inbound_nodes"]
    keywords, settings = call["kwargs"], {"name": layer["name"]}
    if function in _ARITHMETIC and keywords.get("data_format") in (None, "NHWC"):
        kind = _ARITHMETIC[function]
        call["args"].append(keywords["bias"] if "bias" in keywords else keywords["y"])
    elif keywords.get("slice_spec") == _REVERSED_CHANNELS:
        kind, settings = "Flip", {**settings, "axis": -1}
    else:
        raise ModelError(
            f"{path} calls TensorFlow's {shorten(function)}, which is no layer of Keras. "
            "Convert it with tf2onnx, and give that file."
        )
    if isinstance(call["args"][-1], list):
        constant = {"value": call["args"][-1], "dtype": "float32"}
        call["args"][-1] = {"class_name": "__tensor__", "config": constant}
    call["kwargs"] = {}
    layer.update(module=_OPERATIONS, class_name=kind, config=settings)


def _references(value: Any) -> list[list[Any]]:
    if _is_reference(value):
        return [value, *_references(value[3:])]
    children = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    )
    return [reference for child in children for reference in _references(child)]


def _is_reference(value: object) -> bool:
    match value:
        case [str(name), int(), int(), *_]:
            return name != "_CONSTANT_VALUE"
    return False


def _tensor(reference: list[Any]) -> Config:
    history = {"shape": [], "dtype": "float32", "keras_history": reference[:3]}
    return {"class_name": "__keras_tensor__", "config": history}


def _name(name: str) -> str:
    return name.replace("/", "_")  # Keras 3 allows no slash.
