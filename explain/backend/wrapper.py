"""The base of modules that change what a network returns, but not the names of its layers."""

from collections.abc import Iterator
from typing import Self

from torch import nn

_TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


class Wrapper(nn.Module):
    """It shares the network's tables of layers instead of holding the network as a child."""

    wrapped: nn.Module

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        vars(self)["wrapped"] = network
        self._share_tables()
        self.training = getattr(network, "training", False)  # Frozen TorchScript has no mode.

    def __getstate__(self) -> dict[str, object]:
        """Without the shared tables, because TorchScript's cannot be copied on their own."""
        return {name: value for name, value in vars(self).items() if name not in _TABLES}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._share_tables()

    def _share_tables(self) -> None:
        vars(self).update({table: getattr(self.wrapped, table) for table in _TABLES})

    def modules(self, *args: bool, **kwargs: bool) -> Iterator[nn.Module]:
        """With the wrapped network too, since it has a mode, hooks and caches of its own."""
        yield from super().modules(*args, **kwargs)
        inner: nn.Module = self
        while isinstance(inner, Wrapper):
            inner = inner.wrapped
            yield inner

    def train(self, mode: bool = True) -> Self:
        self.wrapped.train(mode)
        self.training = mode
        return self
