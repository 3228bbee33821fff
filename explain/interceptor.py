"""The base of the modes that see, and may change, each torch call on their thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack


class Interceptor(TorchFunctionMode, ABC):
    """Inside a `with` block of one, each torch call goes to `intercept` instead."""

    #: Whether a network must run as written for it, and not by a replay of its operations.
    needs_every_call: ClassVar[bool] = True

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


def is_intercepting() -> bool:
    """Whether an interceptor that needs every call would see one made here."""
    modes = _get_current_function_mode_stack()
    return any(isinstance(mode, Interceptor) and mode.needs_every_call for mode in modes)
