"""What a Keras model's configuration says, read as plain JSON before Keras sees it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradsight.models.errors import ModelError, shorten

Config = dict[str, Any]

EXPORT_INSTEAD = (
    'Where the model does load, run model.export("model.onnx", format="onnx"), and give that file.'
)
MODELS = ("Functional", "Model", "Sequential")

_OWN_MODULES = (
    "keras.layers",
    "keras.activations",
    "keras.src.activations",
    "keras.src.applications",
    "keras.src.engine",
    "keras.src.layers",
    "keras.src.models",
    "keras.src.ops",
)
# Keras's own layers that hold code, or that open a file which the configuration names.
_NOT_DATA = {"Lambda", "__lambda__", "TorchModuleWrapper", "TFSMLayer", "JaxLayer", "FlaxLayer"}
_NOT_DATA |= {"StringLookup", "IntegerLookup", "IndexLookup", "TextVectorization"}
_FOR_TRAINING = ("_initializer", "_regularizer", "_constraint", "compile_config")
# Layers that leave an image's values as they are, outside training.
_KEEP_VALUES = ("InputLayer", "Random", "Resizing", "CenterCrop", *MODELS)


def objects_in(value: object) -> Iterator[Config]:
    """Yield each serialised object, such as a layer, before those inside it."""
    if isinstance(value, dict):
        if "class_name" in value:
            yield value
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        yield from objects_in(child)


def strip(config: Config) -> None:
    """Remove what only training uses, such as a custom loss or mixed precision."""
    for each in objects_in(config):
        settings = each["config"] if isinstance(each.get("config"), dict) else {}
        for table in (each, settings):
            for key in [key for key in table if key.endswith(_FOR_TRAINING)]:
                del table[key]
        if "name" in settings and "float" in str(settings.get("dtype")):
            settings["dtype"] = "float32"


def refuse_code(path: Path, config: Config) -> None:
    """Refuse all but Keras's own layers. Where no module is named, Keras tries only its own."""
    for each in objects_in(config):
        name, module = each["class_name"], each.get("module")
        if name == "function":  # An activation. Keras looks up a bare name among its own.
            name = each["config"]
            is_own = module in ("builtins", "keras.activations") and ">" not in name
        elif module is None:  # In an archive, that marks a class of the user's.
            is_own = ">" not in name and "module" not in each
        else:
            is_own = module.startswith(_OWN_MODULES) or (module == "keras" and name in MODELS)
        if name in _NOT_DATA or not is_own:
            raise ModelError(
                f"{path} holds {shorten(name)!r}, which needs code or files from outside Keras's "
                f"built-in layers, and those are never run. {EXPORT_INSTEAD}"
            )


def image_shape(path: Path, config: Config) -> list[int | None]:
    """Find the shape of one image, with None for a free side."""
    inputs = config["config"].get("input_layers", [])
    if len(inputs) > 1 and not isinstance(inputs[0] if isinstance(inputs, list) else inputs, str):
        raise ModelError(
            f"{path} takes {len(inputs)} inputs. Save a model that takes images alone."
        )
    for each in objects_in(config):
        settings = each["config"] if isinstance(each.get("config"), dict) else {}
        for key in ("batch_shape", "batch_input_shape", "build_input_shape"):
            if settings.get(key):
                return list(settings[key][1:])
    raise ModelError(f"{path} does not say what shape it takes. {EXPORT_INSTEAD}")


def rescales_levels(config: Config) -> bool:
    """Tell whether the first thing done to the values is to divide them by 255, or by 127.5."""
    for each in objects_in(config):
        if not each["class_name"].startswith((*_KEEP_VALUES, "__")):
            return 0.99 / 255 < _factor(each) < 1.01 / 127.5
    return False


def _factor(layer: Config) -> float:
    """Give the number by which a layer multiplies all values, or 1 if it does something else."""
    match layer:
        case {"class_name": "Rescaling", "config": {"scale": float(scale)}}:
            return scale
        case {"class_name": "TrueDivide", "inbound_nodes": [{"args": [_, int() | float() as by]}]}:
            return 1 / by
    return 1
