"""Derivatives through integer tensors, which MindSpore has and torch has not.

Each integer tensor that descends from an input gets a float64 shadow that autograd can follow.
Values always come from the real integer operation; the shadow only carries the derivative.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from gradsight.explain.interceptor import Interceptor

_CASTS = {"to", "type", "type_as", "int", "long", "short", "char", "byte"}
# Their derivative is zero, and torch has no rule for them.
_STEP_FUNCTIONS = {"floor_divide", "__floordiv__", "__rfloordiv__"}


def is_integer(value: object) -> bool:
    return isinstance(value, Tensor) and not (
        value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
    )


class IntegerShadows(Interceptor):
    """Tracks integers through arithmetic and casts.

    An integer used as an index gets no gradient.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shadows = WeakIdKeyDictionary()

    def shadow(self, tensor: Tensor) -> Tensor:
        found: Tensor = self.shadows.get(tensor, tensor)
        return found

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if not torch.is_grad_enabled() or name in _STEP_FUNCTIONS or name == "grad":
            return result
        if name in _CASTS and is_integer(result):
            if (source := self.shadow(args[0])).requires_grad:
                self._attach(result, source.to(result.device))
            return result
        if not self.shadows or not any(self._has_shadow(a) for a in tree_leaves((args, kwargs))):
            return result
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            self._after_write(name, args, kwargs)
            return result
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            return result
        return self._join(result, self._on_shadows(func, args, kwargs))

    def _has_shadow(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self.shadows

    def _on_shadows(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `func` with every integer replaced by its shadow, or failing that only the first.

        The second attempt is for calls whose other integers are indices.
        """
        attempts = (
            tree_map_only(Tensor, self.shadow, (args, kwargs)),
            ((*tree_map_only(Tensor, self.shadow, args[:1]), *args[1:]), kwargs),
        )
        for shadow_args, shadow_kwargs in attempts:
            try:
                return func(*shadow_args, **shadow_kwargs)
            except (RuntimeError, IndexError, TypeError):
                continue
        return None

    def _after_write(self, name: str, args: Any, kwargs: Any) -> None:
        """Follow `a += b` as `a = a + b`. Any other write would lose the derivative silently."""
        written, *rest = args
        indexed = name.startswith(("__setitem__", "scatter", "index_add", "index_fill"))
        data = [written, *rest[1 if name == "__setitem__" else 2 :], kwargs.get("src")]
        if indexed and not any(map(self._has_shadow, [*data, kwargs.get("source")])):
            return
        if name not in {"add_", "sub_", "mul_"} or not is_integer(written):
            raise NotImplementedError(
                f"cannot differentiate the in-place {name} of an integer tensor; "
                "use the out-of-place form"
            )
        if not self._has_shadow(written) and name == "mul_":
            raise NotImplementedError("cannot differentiate `a *= b` on integers; write a = a * b")
        operation = getattr(Tensor, name[:-1])
        rest = tree_map_only(Tensor, self.shadow, rest)
        self._attach(written, operation(self.shadow(written), *rest, **kwargs))

    def _join(self, real: Any, followed: Any) -> Any:
        if isinstance(real, tuple | list) and isinstance(followed, tuple | list):
            parts = [self._join(*pair) for pair in zip(real, followed, strict=True)]
            return type(real)(parts)
        if not (isinstance(followed, Tensor) and followed.requires_grad):
            return real
        if is_integer(real):
            self._attach(real, followed)
            return real
        # Zeros that carry the derivative. Subtracting an infinity from itself would leave NaN.
        zeros = (followed - followed.detach()).nan_to_num()
        return real.detach() + zeros.to(real.dtype)

    def _attach(self, integers: Tensor, derivative: Tensor) -> None:
        values = integers.detach().double().detach()
        self.shadows[integers] = values + (derivative - derivative.detach())
