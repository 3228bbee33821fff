"""Rebuild a replaced head from the names and shapes of its weights.

A state dict holds nothing of a layer without weights. The numbers of a Sequential's layers show
where such layers were, but not what they were, so between two layers with weights the manifest's
`head_activation` has to say.
"""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import pairwise, takewhile

from torch import Tensor, nn

from gradsight.models.errors import ModelError, require_known, some
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.matching import (
    is_counter,
    is_under,
    network_tensors,
    plain_name,
    shapes_of,
)
from gradsight.models.files.weights import choose_copy
from gradsight.models.remarks import Remark

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "none": nn.Identity,
}
_SLOPE = re.compile(r"leaky_relu\((\d*\.?\d+)\)")


def fit(network: nn.Module, tensors: Mapping[str, Tensor], manifest: Manifest) -> list[Remark]:
    """Replace the head of `network` if only the head differs from `tensors`, and return notes.

    Any other difference is left for the loading of the weights to report.
    """
    copy = choose_copy(network, tensors, manifest.selection)
    saved = {
        plain_name(key.removeprefix(copy.prefix)): value
        for key, value in tensors.items()
        if key.startswith(copy.prefix) and not manifest.selection.ignores(key, copy.prefix)
    }
    path = _differing_head(network, saved) if copy.substantial else None
    if path is None and copy.substantial and manifest.head_activation:
        path = _deep_head(network)  # A new head may differ from it in its activation alone.
    if path is None or not all(is_under(name, path) for name in copy.missing):
        return []
    if manifest.task == "embedding" and not _below(saved, path):
        network.set_submodule(path, nn.Identity())
        note = f"The head {path!r} has no weights, so the features before it are the embedding."
        return [Remark.note(note)]
    stock = network.get_submodule(path)
    kept = _kept_start(stock, _below(saved, path))
    layers = _weighted_layers(_below(saved, path), kept or ())
    if kept is None or not layers or not _takes_the_features(stock, layers):
        return []
    activations = _activations(path, layers, manifest.head_activation)
    network.set_submodule(path, head := _assembled(kept, layers, activations))

    shown = ", ".join(type(layer).__name__ for layer in head.modules() if not [*layer.children()])
    note = f"Rebuilt the head {path!r} from its weights, as {shown}."
    if "" not in layers:
        note += " Any other layers in it are taken to be dropout, and any settings the defaults."
    return [Remark.note(note)]


def last_layer(network: nn.Module) -> str | None:
    """Name the last linear layer or convolution."""
    layers = network.named_modules(remove_duplicate=False)
    names = [name for name, layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)]
    return names[-1] if names else None


def end_with(network: nn.Module, activation: str) -> None:
    """Put the named activation at the end of the head."""
    layer, last = _activation(activation.strip().lower()), last_layer(network)
    if last is None or isinstance(layer, nn.Identity):
        return
    parent = network.get_submodule(last.rpartition(".")[0])
    if type(parent) is nn.Sequential:
        parent.add_module("final_activation", layer)
    else:
        network.set_submodule(last, nn.Sequential(network.get_submodule(last), layer))


def _below(tensors: Mapping[str, Tensor], path: str) -> dict[str, Tensor]:
    return {n.removeprefix(f"{path}."): t for n, t in tensors.items() if n.startswith(f"{path}.")}


def _differing_head(network: nn.Module, saved: Mapping[str, Tensor]) -> str | None:
    """The smallest part around the last Linear that holds every difference near it."""
    linears = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if hasattr(network, "get_classifier"):  # timm's, which is an Identity in a backbone.
        named = {layer: name for name, layer in network.named_modules()}
        linears += filter(None, [named.get(network.get_classifier())])  # type: ignore[operator]
    if not linears:
        return None
    differing = [
        name.split(".")[:-1]
        for name, _ in shapes_of(saved) ^ shapes_of(network_tensors(network))
        if is_under(name, linears[-1].partition(".")[0])
    ]
    columns = zip(linears[-1].split("."), *differing, strict=False)
    levels = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, columns)]
    return ".".join(levels) if differing and levels else None


def _deep_head(network: nn.Module) -> str | None:
    """The stock head, if it is a Sequential with hidden layers, as VGG's and MobileNetV3's are."""
    name, head = list(network.named_children())[-1]
    if type(head) is nn.Sequential and sum(isinstance(each, nn.Linear) for each in head) > 1:
        return name
    return None


def _kept_start(stock: nn.Module, saved: Mapping[str, Tensor]) -> dict[str, nn.Module] | None:
    """The stock layers before the first Linear, as ConvNeXt's norm. None if they were changed."""
    if type(stock) is not nn.Sequential:
        return {}
    start = takewhile(lambda named: not isinstance(named[1], nn.Linear), stock.named_children())
    kept = {name: layer for name, layer in start if not isinstance(layer, nn.Dropout)}
    fits = all(shapes_of(_below(saved, n)) == shapes_of(network_tensors(kept[n])) for n in kept)
    return kept if fits else None


def _weighted_layers(saved: Mapping[str, Tensor], kept: Collection[str]) -> dict[str, nn.Module]:
    """The head's layers that have weights, in order. Empty if one of them is not recognised."""
    groups: dict[str, dict[str, Tensor]] = {}
    for key, value in saved.items():
        name, _, tensor = key.rpartition(".")
        if name not in kept and not is_counter(key):
            groups.setdefault(name, {})[tensor] = value
    names = list(groups)
    if all(re.fullmatch(r"[\d.]+", name) for name in names):
        names.sort(key=lambda name: [int(level) for level in name.split(".")])
    layers: dict[str, nn.Module] = {}
    for name in names:
        parts, shape = groups[name].keys(), groups[name].get("weight", Tensor()).shape
        # A lone Linear without its bias is more likely a damaged file, or a cosine classifier.
        if len(shape) == 2 and (parts == {"weight", "bias"} or (name and len(parts) == 1)):
            layers[name] = nn.Linear(shape[1], shape[0], bias="bias" in parts)
        elif len(shape) == 1 and parts == {"weight", "bias", "running_mean", "running_var"}:
            layers[name] = nn.BatchNorm1d(shape[0])
        elif len(shape) == 1 and parts == {"weight", "bias"}:
            layers[name] = nn.LayerNorm(shape[0])
        else:
            return {}
    nested = any(is_under(b, a) for a in layers for b in layers if a != b)
    return {} if nested else layers


def _takes_the_features(stock: nn.Module, layers: Mapping[str, nn.Module]) -> bool:
    """Whether the layers form a chain that can stand where `stock` does, and ends in a Linear."""
    if not isinstance(stock, nn.Linear | nn.Identity) and type(stock) is not nn.Sequential:
        return False  # Such a head also pools, in a way that its replacement does not show.
    weights = [layer.get_parameter("weight") for layer in layers.values()]
    first = next((layer for layer in stock.modules() if isinstance(layer, nn.Linear)), None)
    return (
        (first is None or first.in_features == weights[0].shape[-1])
        and all(a.shape[0] == b.shape[-1] for a, b in pairwise(weights))
        and weights[-1].ndim == 2
    )


def _following(name: str) -> str:
    """A name for the layer after this one."""
    parent, dot, last = name.rpartition(".")
    return f"{parent}{dot}{int(last) + 1}" if last.isdecimal() else f"{name}_activation"


def _activations(
    path: str, layers: Mapping[str, nn.Module], stated: str | None
) -> dict[str, nn.Module]:
    """The activation that follows each layer, for those that may have had one."""
    names = list(layers)
    open_after = [name for name, after in pairwise(names) if _following(name) != after]
    # For each hidden Linear, the places between it and the next where its activation may have been.
    linears = [index for index, name in enumerate(names) if isinstance(layers[name], nn.Linear)]
    places = [[n for n in names[a:b] if n in open_after] for a, b in pairwise(linears)]
    unsure = [name for each in places for name in each]
    given = [name.strip().lower() for name in stated.split(",")] if stated else []
    if len(given) == len(open_after) > 0:
        return dict(zip(open_after, map(_activation, given), strict=True))
    if not given and unsure:
        raise ModelError(
            f"The head {path!r} has hidden layers, and a state dict does not say what is "
            f"between them. {_advice(path, places)}"
        )
    if not given and not all(re.fullmatch(r"[\d.]*", name) for name in names):
        raise ModelError(
            f"The head {path!r} may be a module with a forward of its own. If it only applies "
            'its layers in order, add head_activation = "none" to a manifest.'
        )
    if len(given) == 1 and all(len(each) <= 1 for each in places):
        if not unsure and not isinstance(_activation(given[0]), nn.Identity):
            raise ModelError(
                f"{path!r} has no place for head_activation between layers with weights. For the "
                "head's last layer, state final_activation; for its first, build it in a net.py."
            )
        given *= len(unsure)
    if len(given) != len(unsure):
        raise ModelError(
            f"head_activation does not settle the {len(unsure)} places in {path!r} where "
            f"an activation may be. {_advice(path, places)}"
        )
    if early := [f"{path}.{name}" for name in open_after if name not in unsure]:
        settled = ", ".join(["none"] * len(early) + given)
        raise ModelError(
            f"A layer without weights follows {some(early)}. If it was dropout, add "
            f'head_activation = "{settled}" to a manifest; if not, name it in place of "none".'
        )
    return dict(zip(unsure, map(_activation, given), strict=True))


def _advice(path: str, places: list[list[str]]) -> str:
    if all(len(each) <= 1 for each in places):
        return 'Add head_activation = "relu", or the activation that was trained, to a manifest.'
    example = ", ".join(
        "none" if index else "relu" for each in places for index in range(len(each))
    )
    after = ", ".join(f"{path}.{name}" for each in places for name in each)
    return f'In a manifest, name what follows each of {after}, as in head_activation = "{example}".'


def _activation(name: str) -> nn.Module:
    if slope := _SLOPE.fullmatch(name):
        return nn.LeakyReLU(float(slope[1]))
    require_known(name, _ACTIVATIONS, "activation")
    return _ACTIVATIONS[name]()


def _assembled(
    kept: Mapping[str, nn.Module],
    layers: Mapping[str, nn.Module],
    activations: Mapping[str, nn.Module],
) -> nn.Module:
    """The layers in Sequentials, under the names that their weights have."""
    if "" in layers:
        return layers[""]
    ordered = dict(kept)
    for name, layer in layers.items():
        ordered[name] = layer
        if name in activations:
            ordered[_following(name)] = activations[name]
    head = nn.Sequential()
    for name, layer in ordered.items():
        *parents, last = name.split(".")
        parent: nn.Module = head
        for level in parents:
            if not hasattr(parent, level):
                parent.add_module(level, nn.Sequential())
            parent = parent.get_submodule(level)
        parent.add_module(last, layer)
    return head
