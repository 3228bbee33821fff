"""Make a built network into the one that a pickle records, or say which layer prevents that.

The aim is what `torch.load` would return, without importing or calling anything that the file
names. Two layers of one class, with the same attributes, hooks and children, compute the same.
So attributes that are plain data are copied, standard torch.nn layers are made anew, and any other
difference is refused.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from gradsight.models.errors import NeedsCodeError, shorten, some
from gradsight.models.files.formats import SavedLayer
from gradsight.models.files.formats.records import Code, name_of, read_own
from gradsight.models.files.reparametrised import fold, is_folded_hook
from gradsight.models.files.weights import is_training_only
from gradsight.models.networks.recorded import kinds
from gradsight.models.networks.recorded.values import is_data, is_inert, respelt, same
from gradsight.models.remarks import Remark

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
# A torchvision detector that began from a pretrained backbone has these for its batch norms.
_FROZEN_BATCH_NORM = "torchvision.ops.misc.FrozenBatchNorm2d"
# These only repeat the shape of a weight, so a change in them is not worth a note.
_SIZES = ("in_features", "out_features", "in_channels", "out_channels", "num_features")


class Restorer:
    """`ignores` tells which layers may go unused. `spares` are built layers that may be moved."""

    def __init__(
        self, ignores: Callable[[str], bool] = lambda _: False, spares: Iterable[nn.Module] = ()
    ) -> None:
        self.changes: list[str] = []
        self.doubts: list[str] = []
        self._ignores = ignores
        self._spares = list(spares)
        self._used: dict[nn.Module, SavedLayer] = {}

    def restore(self, saved: SavedLayer, built: nn.Module | None, path: str = "") -> nn.Module:
        """`built`, changed to be as `saved` says, or a layer to put in its place."""
        saved = self._unwrapped(saved, path)
        own = read_own(built)
        if built is not None and kinds.is_wrapper(own):
            ((name, inner),) = built.named_children()
            setattr(built, name, self.restore(saved, inner, path))
            return built
        if built is not None and kinds.is_idle(saved) and kinds.is_idle(own):
            return built
        if built is not None and self._can_become(saved, built, path):
            self._match(saved, built, path)
            return built
        layer, known = self._new(saved, built, path), len(self.changes)
        if saved.kind in kinds.STANDARD or not kinds.is_idle(saved):
            self._match(saved, layer, path)
        del self.changes[known:]  # All of a new layer differs, so its class says enough.
        if built is not None or not kinds.is_idle(saved):
            parts = f"({some(type(part).__name__ for part in layer.children())})"
            shown = saved.class_name + (parts if isinstance(layer, nn.Sequential) else "")
            self.changes.append(f"{path or 'the network'} is {shown}")
        return layer

    def notes(self) -> list[Remark]:
        change = f"Rebuilt the network as the file records it: {some(self.changes, 6)}."
        doubt = f"The net.py may not build the network that was saved: {some(self.doubts)}."
        notes = [Remark.note(change)] if self.changes else []
        return [*notes, Remark.warning(doubt)] if self.doubts else notes

    def _unwrapped(self, saved: SavedLayer, path: str) -> SavedLayer:
        while kinds.is_wrapper(saved) and len(saved.children) == 1:
            if saved.hooks:
                raise _refusal(path, f"has a hook ({some(saved.hooks)})")
            saved = next(iter(saved.children.values())) or SavedLayer()
        return saved

    def _can_become(self, saved: SavedLayer, built: nn.Module, path: str) -> bool:
        kind = name_of(type(built))
        if built in self._used and kind in kinds.STANDARD:
            # The built network has this one layer in two places, which the saved one may not.
            return _alike(saved, self._used[built])
        if saved.kind == name_of(nn.SyncBatchNorm) and type(built) in _BATCH_NORMS:
            return True
        if kinds.same_code(saved.kind, kind):
            return True
        if kinds.library(kind) or saved.kind in kinds.STANDARD:
            return False
        self.doubts.append(f"{path or 'the network'} was a {saved.class_name}")
        return True

    def _new(self, saved: SavedLayer, built: nn.Module | None, path: str) -> nn.Module:
        if saved.kind in kinds.STANDARD:
            return kinds.blank(kinds.STANDARD[saved.kind])
        if kinds.is_idle(saved):
            return nn.Identity()
        if saved.kind == _FROZEN_BATCH_NORM and (weight := saved.tensors.get("weight")) is not None:
            from torchvision.ops import FrozenBatchNorm2d

            frozen: nn.Module = FrozenBatchNorm2d(len(weight))
            return frozen
        for spare in self._spares:
            if spare not in self._used and kinds.same_code(saved.kind, name_of(type(spare))):
                return spare
        had = "none" if built is None else f"a {name_of(type(built))}"
        raise _refusal(path, f"is a {saved.kind}, where the architecture has {had}")

    def _match(self, saved: SavedLayer, built: nn.Module, path: str) -> None:
        self._used[built] = saved
        own = read_own(built)
        if len(saved.hooks) != len(own.hooks) or not all(
            map(kinds.same_code, saved.hooks, own.hooks)
        ):
            if own.hooks or not all(map(is_folded_hook, saved.hooks)):
                hooks = some(saved.hooks) or "none"
                raise _refusal(path, f"has other hooks than the architecture's ({hooks})")
            saved = _folded(saved)
        self._match_tensors(saved, own, built, path)
        self._match_settings(saved, own, built, path)
        self._match_children(saved, built, path)

    def _match_tensors(
        self, saved: SavedLayer, own: SavedLayer, built: nn.Module, path: str
    ) -> None:
        """Give the layer room for the saved weights. Their values are loaded later."""
        for name, value in saved.tensors.items():
            had = own.tensors.get(name)
            if name in own.buffers and name not in built.state_dict(keep_vars=True):
                # A buffer that the layer computes for itself, and that nothing else will load.
                if not same(value, had):
                    setattr(built, name, _as_float32(value))
                    self.changes.append(f"{_join(path, name)} has other values")
            elif own.kind in kinds.STANDARD and _is_standard_tensor(name):
                shape = None if value is None else tuple(value.shape)
                if name in own.tensors and shape == (None if had is None else tuple(had.shape)):
                    continue
                room = None if value is None else torch.zeros_like(_as_float32(value))
                if name in saved.buffers:
                    built.register_buffer(name, room)
                else:
                    built.register_parameter(name, None if room is None else nn.Parameter(room))
                self.changes.append(f"{_join(path, name)} is {shape}")

    def _match_settings(
        self, saved: SavedLayer, own: SavedLayer, built: nn.Module, path: str
    ) -> None:
        standard = own.kind in kinds.STANDARD
        # Another release of the library may have meant something else by an attribute.
        lacking = [
            name for name in own.settings.keys() - saved.settings.keys() if not is_inert(name)
        ]
        other_release = bool(lacking) and not standard and kinds.library(own.kind)
        for name, value in saved.settings.items():
            if name in saved.tensors:
                continue  # Pruning and weight norm leave their last result as an attribute.
            if name not in own.settings and hasattr(type(built), name):
                if callable(had := getattr(type(built), name)) or isinstance(had, property):
                    raise _refusal(path, f"has its own `{name}`")
            elif name in own.settings:
                had = own.settings[name]
            elif standard and is_data(value) and not hasattr(built, name):
                setattr(built, name, value)  # A new layer takes its settings from here.
                continue
            else:
                continue  # The class has no such attribute, so its code does not read it.
            if is_inert(name) or same(value, had) or (other_release and respelt(name, value, had)):
                continue
            if is_data(value) and is_data(had) and not other_release:
                setattr(built, name, _as_float32(value))
                if name not in _SIZES and not name.startswith("_"):
                    self.changes.append(f"{_join(path, name)} is {_shown(value)}")
            elif kinds.library(own.kind) or _is_function(value) or _is_function(had):
                was, now = _shown(value), _shown(had)
                raise _refusal(
                    path, f"has another {name}" if was == now else f"has {name} = {was}, not {now}"
                )
            else:
                self.doubts.append(f"{_join(path, name)} differs")
        if type(built) is nn.Conv2d:
            # The image's channels are read from here, and swapping a weight leaves it stale.
            built.in_channels = built.weight.shape[1] * built.groups

    def _match_children(self, saved: SavedLayer, built: nn.Module, path: str) -> None:
        own = dict(built._modules)
        container = isinstance(built, _CONTAINERS)
        if container:
            built._modules.clear()  # Its order counts too.
            if [n for n in own if n in saved.children] != [n for n in saved.children if n in own]:
                self.changes.append(f"{path or 'the network'} has another order")
        for name, child in saved.children.items():
            place, had = _join(path, name), own.get(name)
            if child is None:
                if had is not None:
                    self.changes.append(f"{place} is removed")
                if container or had is not None:
                    built._modules[name] = None
            elif container or had is not None:
                built._modules[name] = self.restore(child, had, place)
            elif is_training_only(name) or self._ignores(place) or _is_loss(child):
                continue
            elif getattr(built, name, built) is None:  # An optional layer, as a shortcut is.
                setattr(built, name, self.restore(child, None, place))
            elif not kinds.is_idle(child):
                raise _refusal(place, f"({child.class_name}) is not in the architecture")
        for name, had in own.items():
            if name in saved.children or had is None:
                continue
            if container or saved.settings.get(name, saved) is None:
                if not container:
                    built._modules[name] = None
                if not kinds.is_idle(read_own(had)):
                    self.changes.append(f"{_join(path, name)} is removed")
            elif name in saved.settings:
                raise _refusal(
                    _join(path, name), f"is {_shown(saved.settings[name])}, and not a layer"
                )
            elif not kinds.is_idle(read_own(had)):
                raise _refusal(path, f"lacks the architecture's {name} ({type(had).__name__})")


def _refusal(path: str, difference: str) -> NeedsCodeError:
    what = f"The saved network's layer {path}" if path else "The saved network"
    return NeedsCodeError(
        f"{what} {difference}. Name the architecture and [arch_args] that it was made with, "
        "or build it in a net.py."
    )


def _folded(saved: SavedLayer) -> SavedLayer:
    """The layer without its pruning or weight norm, and with the weight that they compute."""
    present = {name: value for name, value in saved.tensors.items() if value is not None}
    absent = dict.fromkeys(saved.tensors.keys() - present.keys())
    return replace(saved, tensors={**absent, **fold(present)[0]}, hooks=())


def _alike(first: SavedLayer, second: SavedLayer) -> bool:
    fields = attrgetter("kind", "settings", "tensors", "hooks")
    return same(fields(first), fields(second)) and list(first.children) == list(second.children)


def _is_standard_tensor(name: str) -> bool:
    return name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def _is_loss(layer: SavedLayer) -> bool:
    return layer.kind.startswith(("torch.nn.modules.loss.", "torchmetrics."))


def _is_function(value: object) -> bool:
    return isinstance(value, Code) and (value.parts is None or value.name == "functools.partial")


def _as_float32(value: Any) -> Any:
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _shown(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return "another tensor"
    return value.name if isinstance(value, Code) else shorten(repr(value), 40)
