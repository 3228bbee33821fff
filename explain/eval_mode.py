"""Putting a network in eval mode for one block, and leaving no trace on it afterwards.

A tensor that `forward` stores on a layer is therefore gone afterwards, so read it with a hook.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import chain
from operator import is_not
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gradsight.explain.interceptor import Interceptor

# What torch itself keeps on every layer, such as its hooks. A buffer may be a cache.
_NOT_CACHES = vars(nn.Module()).keys() - {"_buffers"}
_PRIVATE: WeakSet[nn.Module] = WeakSet()


def mark_private(network: nn.Module) -> None:
    """Note that nobody else has this copy, which is in eval mode and has no `bprop`.

    A pass then has nothing to set up on it, or to restore.
    """
    _PRIVATE.add(network)


def is_private(network: nn.Module) -> bool:
    return network in _PRIVATE


def layers_of(network: nn.Module) -> list[nn.Module]:
    """The network's `modules`, parents first. It is several times as fast, as it makes no names."""
    layers: list[Any] = [network]
    seen = {id(network), id(None)}
    for layer in layers:
        children = layer._modules.values()
        # A `Wrapper` holds the network that it wraps outside its table of children.
        if (wrapped := vars(layer).get("wrapped")) is not None and isinstance(wrapped, nn.Module):
            children = [wrapped, *children]
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                layers.append(child)
    return layers


@contextmanager
def in_eval_mode(network: nn.Module) -> Iterator[bool]:
    """Afterwards each layer has its own mode, buffers and cached tensors back.

    It yields whether any layer was in training mode.
    """
    layers = layers_of(network)
    # A frozen TorchScript module has no mode.
    training = [layer for layer in layers if getattr(layer, "training", False)]
    plain = [layer for layer in layers if not isinstance(layer, torch.jit.ScriptModule)]
    with ExitStack() as undo:
        undo.callback(_set_training, training, True)
        # A copy made in the caller's inference mode could not take part in a gradient.
        with torch.inference_mode(False):
            # Some layers, such as quantisation's observers, write to buffers in eval mode too.
            undo.enter_context(_scratch_buffers(plain))
            switching = [layer for layer in training if _has_own_switch(layer)]
            undo.callback(_Attributes(plain).undo_caching, always=bool(switching))
            for layer in switching:
                if layer.training:
                    # A module from torch.export refuses to change its mode.
                    with _CopyOnTouch(undo, layer), suppress(NotImplementedError):
                        layer.eval()
        _set_training(training, False)
        yield bool(training)


def scratch_statistics(network: object) -> AbstractContextManager[None]:
    """Give layers in training mode copies of their buffers, so that running statistics stay put."""
    if not isinstance(network, nn.Module) or is_private(network):
        return nullcontext()
    layers = layers_of(network)
    return _scratch_buffers(layer for layer in layers if getattr(layer, "training", False))


@contextmanager
def _scratch_buffers(layers: Iterable[nn.Module]) -> Iterator[None]:
    copies: dict[int, Tensor] = {}  # Layers that share a buffer share its copy.
    own = [
        (layer._buffers, name, buffer)
        for layer in layers
        for name, buffer in layer._buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer)
    ]
    try:
        for table, name, buffer in own:
            if id(buffer) not in copies:
                copies[id(buffer)] = buffer.clone()
            table[name] = copies[id(buffer)]
        yield
    finally:
        for table, name, buffer in own:
            table[name] = buffer


def _set_training(layers: Iterable[nn.Module], training: bool) -> None:
    for layer in layers:
        layer.training = training


def _has_own_switch(layer: nn.Module) -> bool:
    """Whether leaving training mode does more than set a flag, such as fill or clear a cache."""
    return type(layer).train is not nn.Module.train or type(layer).eval is not nn.Module.eval


class _Attributes:
    """Some layers' attributes and the contents of their dicts, as they were."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        own = list(map(vars, layers))
        attributes = chain.from_iterable(map(dict.items, own))
        dicts = [x for name, x in attributes if name not in _NOT_CACHES and isinstance(x, dict)]
        self._tables = own + dicts
        self._saved = list(map(dict, self._tables))

    def undo_caching(self, *, always: bool) -> None:
        """Undo what the block stored, if that includes a tensor.

        It is all or nothing, because a cache and the note of its size may be on different layers.
        With no tensor among them, changes are a user's counters or a lazy layer's shape, and stay.
        """
        if not (always or (self._has_changed() and self._has_new_tensor())):
            return
        for table, saved in zip(self._tables, self._saved, strict=True):
            for name in table.keys() - saved.keys():
                del table[name]
            for name, value in saved.items():
                table[name] = value

    def _has_changed(self) -> bool:
        if list(map(len, self._tables)) != list(map(len, self._saved)):
            return True
        now = chain.from_iterable(map(dict.values, self._tables))
        before = chain.from_iterable(map(dict.values, self._saved))
        return any(map(is_not, now, before))

    def _has_new_tensor(self) -> bool:
        new = [
            value
            for table, saved in zip(self._tables, self._saved, strict=True)
            for name, value in table.items()
            if saved.get(name) is not value
        ]
        return any(isinstance(leaf, Tensor) for leaf in tree_leaves(new))


class _CopyOnTouch(Interceptor):
    """Lends a parameter a copy of its values when first used, until `undo` closes.

    LoRA layers merge their weights in `eval()`, and unmerging them would leave rounding errors.
    """

    def __init__(self, undo: ExitStack, layer: nn.Module) -> None:
        super().__init__()
        self._undo, self._untouched = undo, {id(weight) for weight in layer.parameters()}

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        for weight in tree_leaves((args, kwargs)):
            if id(weight) in self._untouched:
                self._untouched.remove(id(weight))
                self._undo.callback(weight.requires_grad_, weight.requires_grad)
                self._undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.clone()
        return func(*args, **kwargs)
