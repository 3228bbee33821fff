"""Running a function in float64, as the reference against which a derivative is checked."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from gradsight.explain.copying import copy_of
from gradsight.explain.interceptor import Interceptor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NARROW = (torch.float32, torch.float16, torch.bfloat16)


def float64_copy(fn: _Function) -> _Function:
    """A module's float64 copy, in eval mode. A plain function needs only `InFloat64`."""
    if not isinstance(fn, nn.Module):
        return fn
    with torch.no_grad():  # Or TorchScript's copied weights would be results of the originals.
        return cast(_Function, copy_of(fn).double().eval())


def widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype in _NARROW else value
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value


class InFloat64(Interceptor):
    """Casts to float64 what `float64_copy` misses: captured tensors, constants and casts."""

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        result = func(*tree_map(widened, args), **tree_map(widened, kwargs or {}))
        return widened(result) if isinstance(result, Tensor) else result
