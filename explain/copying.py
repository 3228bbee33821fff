"""Deep copies of networks."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from gradsight.explain.interceptor import Interceptor

_Network = TypeVar("_Network", bound=nn.Module)


def copy_of(network: _Network) -> _Network:
    """A deep copy, even of a network that keeps a result of its last pass, as LeViT does.

    torch refuses to copy a tensor that is part of an autograd graph. The copy gets its values.
    """
    with _DetachingResults():
        return copy.deepcopy(network)


class _DetachingResults(Interceptor):
    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs)
