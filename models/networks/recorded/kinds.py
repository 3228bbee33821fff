"""What is known about a layer from the name of its class. No name is ever imported."""

import inspect
import re
import sys

from torch import nn

from gradsight.models.files.formats import SavedLayer

_LIBRARIES = ("torch", "torchvision", "timm", "transformers")
# The parts of torch.nn whose layers are wholly described by their plain attributes and tensors.
_PLAIN_MODULES = re.compile(
    r"torch\.nn\.modules\.(activation|batchnorm|channelshuffle|container|conv|dropout|flatten"
    r"|instancenorm|linear|normalization|padding|pixelshuffle|pooling|upsampling)"
)
STANDARD: dict[str, type[nn.Module]] = {
    f"{cls.__module__}.{name}": cls
    for name, cls in vars(nn).items()
    if isinstance(cls, type)
    and _PLAIN_MODULES.fullmatch(cls.__module__)
    and not name.startswith(("Lazy", "Parameter", "Container", "Multihead"))
}
# Wrappers whose forward only calls their one child.
_WRAPPERS = {
    *("DataParallel", "DistributedDataParallel", "OptimizedModule", "CheckpointWrapper"),
    *("AveragedModel", "ModelEmaV2", "ModelEmaV3"),
}
_IDLE_IN_EVALUATION = {
    *("Identity", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout"),
    *("FeatureAlphaDropout", "DropPath", "DropBlock2d", "StochasticDepth"),
}
# The names that torchvision has given to its Sequential of a convolution, a norm and an activation.
_RENAMED = dict.fromkeys(
    ("ConvBNReLU", "ConvBNActivation", "ConvNormActivation"), "Conv2dNormActivation"
)


def library(kind: str) -> str | None:
    """The library that a class or function is from, or None for the user's own."""
    package = kind.partition(".")[0]
    return package if package in _LIBRARIES else None


def is_wrapper(layer: SavedLayer) -> bool:
    return bool(library(layer.kind)) and layer.class_name in _WRAPPERS


def is_idle(layer: SavedLayer) -> bool:
    """Whether the layer returns its input as it is, once training is over."""
    if layer.hooks or "forward" in layer.settings:
        return False
    return bool(library(layer.kind)) and layer.class_name in _IDLE_IN_EVALUATION


def same_code(saved: str, built: str) -> bool:
    """Whether two dotted names mean one class or function.

    The user's code moves between `__main__` and a file, and timm's between its modules.
    """
    (module, _, name), (built_module, _, built_name) = saved.rpartition("."), built.rpartition(".")
    if saved == built:
        return True
    if library(saved) == library(built) == "torchvision" and _RENAMED.get(name) == built_name:
        return True
    if name != built_name or library(saved) != library(built) or library(saved) == "torch":
        return False
    if library(saved) is None:
        return True
    found, wanted = (
        getattr(sys.modules.get(each), "__dict__", {}).get(name) for each in (module, built_module)
    )
    return found is None or found is wanted


def blank(cls: type[nn.Module]) -> nn.Module:
    """A standard layer with only its default settings, which an older torch may not have saved."""
    if issubclass(cls, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return cls()
    layer = cls.__new__(cls)
    nn.Module.__init__(layer)
    for name, parameter in inspect.signature(cls).parameters.items():
        if name in getattr(cls, "__constants__", ()) and parameter.default is not parameter.empty:
            setattr(layer, name, parameter.default)
    return layer
