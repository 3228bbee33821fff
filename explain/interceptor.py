"""The base of the modes that see, and may change, each torch call on their thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from torch.overrides import TorchFunctionMode


class Interceptor(TorchFunctionMode, ABC):
    """Inside a `with` block of one, each torch call goes to `intercept` instead."""

    @abstractmethod
    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the call's result. The calls that this method makes are not intercepted."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return self.intercept(func, args, kwargs or {})
