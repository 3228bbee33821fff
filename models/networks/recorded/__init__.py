"""A network that was pickled whole loads as the tree of layers that it records, or not at all."""

from contextlib import AbstractContextManager
from itertools import product

from torch import nn

from gradsight.models.errors import NeedsCodeError, as_model_error
from gradsight.models.files.formats import Checkpoint, SavedLayer
from gradsight.models.files.formats.records import name_of
from gradsight.models.files.matching import Copy, find_copies, is_under, network_tensors
from gradsight.models.files.weights import WeightSelection, choose_copy, is_training_only
from gradsight.models.networks.recorded import kinds
from gradsight.models.networks.recorded.restoring import Restorer
from gradsight.models.networks.recorded.values import same
from gradsight.models.remarks import Remark


def largest(checkpoint: Checkpoint, selection: WeightSelection) -> tuple[str, SavedLayer] | None:
    """The pickled network with the most tensors, or the part of one that `weights` names.

    A small module that was pickled beside a state dict, such as a loss, does not count.
    """
    networks = checkpoint.networks
    found = {
        prefix: layer
        for top, network in networks.items()
        for prefix, layer in network.named_layers(top)
        if is_under(prefix, selection.weights or "")
        and prefix in (top, (selection.weights or "").rstrip(".") + ".")
    }
    sizes = {prefix: len(dict(layer.named_tensors())) for prefix, layer in found.items()}
    best = max(sizes, key=sizes.__getitem__, default=None)
    loose = sum(
        not (key.startswith(tuple(networks)) or is_training_only(key)) for key in checkpoint.tensors
    )
    return None if best is None or 2 * sizes[best] <= loose else (best, found[best])


def is_standard(network: SavedLayer) -> bool:
    """Whether the record alone is enough to build the network."""
    return all(
        layer.kind in kinds.STANDARD or kinds.is_wrapper(layer) or kinds.is_idle(layer)
        for _, layer in network.named_layers()
    )


def rebuild(network: SavedLayer) -> nn.Module:
    """A network of standard layers, with room for its weights."""
    with _unreadable():
        return Restorer().restore(network, None)


def restore(
    built: nn.Module, checkpoint: Checkpoint, selection: WeightSelection
) -> tuple[nn.Module, list[Remark]] | None:
    """`built` as the checkpoint records it, and notes. None if it has no such record."""
    networks, tensors = checkpoint.networks, checkpoint.tensors
    if not networks:
        return None
    copy = choose_copy(built, tensors, selection)
    # A state dict may be saved beside the network that it came from, which then describes it.
    equals = find_copies(network_tensors(built), tensors)
    for each in (copy, *(other for other in equals if len(other.missing) <= len(copy.missing))):
        for top, network in networks.items():
            if each.substantial and each.prefix.startswith(top):
                return _restore(built, top, network, each, selection)
    if not copy.substantial and (found := largest(checkpoint, selection)):
        return _restore(built, *found, Copy(found[0], {}, []), selection)
    return _restore_head(built, checkpoint, copy.prefix)


def _restore_head(
    built: nn.Module, checkpoint: Checkpoint, prefix: str
) -> tuple[nn.Module, list[Remark]] | None:
    """Use a part that was pickled beside the state dict, as in {"classifier": model.classifier}."""
    for saved, (name, part) in product(checkpoint.networks.values(), built.named_children()):
        own = dict(saved.named_tensors(f"{prefix}{name}."))
        if own and all(same(value, checkpoint.tensors.get(key)) for key, value in own.items()):
            restorer = Restorer()
            with _unreadable():
                built.set_submodule(name, restorer.restore(saved, part, name))
            return built, restorer.notes()
    return None


def _restore(
    built: nn.Module, top: str, saved: SavedLayer, copy: Copy, selection: WeightSelection
) -> tuple[nn.Module, list[Remark]]:
    """`copy` says where the built network lies within `saved`, whose prefix is `top`."""
    chosen = f"{selection.weights.rstrip('.')}." if selection.weights else top
    layers = dict(saved.named_layers(top))
    if chosen in layers:
        top, saved = chosen, layers[chosen]
    around = [
        layer
        for prefix, layer in saved.named_layers(top)
        if copy.prefix.startswith(prefix) and not kinds.is_wrapper(layer)
    ]
    for layer in around[:-1]:
        if layer.kind not in kinds.STANDARD:
            raise NeedsCodeError(
                f"The architecture is saved inside a {layer.kind}, whose forward the file does not "
                "hold. Build that in a net.py; or, if it only calls the network inside it, add "
                f'weights = "{copy.place}" to a manifest.'
            )
    # A Sequential may hold the built network, or its layers, among others.
    regrouped = len(around) > 1 or (
        [layer.kind for layer in around] == [name_of(nn.Sequential)]
        and type(built) is not nn.Sequential
    )
    restorer = Restorer(
        lambda path: selection.ignores(top + path, top), built.modules() if regrouped else ()
    )
    with _unreadable():
        return restorer.restore(saved, None if regrouped else built), restorer.notes()


def _unreadable() -> AbstractContextManager[None]:
    return as_model_error("The pickled network cannot be rebuilt", "Save its state_dict().")
