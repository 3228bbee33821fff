"""MindSpore's `GradOperation`, on torch."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from gradsight.explain.autodiff.tape import Tape, is_variable


class GradOperation:
    """Turns a function or a module into one that returns its gradients.

    `GradOperation([name,] get_all=False, get_by_list=False, sens_param=False)`

    That is the first input's gradient, or a tuple for all inputs (`get_all`), or a tuple in the
    order of `weights` (`get_by_list`), or both tuples. With `sens_param`, the function takes the
    cotangent as a last argument or as `sens=`; without, all outputs are summed. Unused inputs and
    frozen weights get zeros. Integers are differentiated too, and operations nest.

    A module runs in the mode that it is in, but does not update its running statistics. Keyword
    arguments get no gradient, and the cotangent is neither broadcast nor cast. A result carries a
    graph only if an input requires a gradient, or the call is nested in another.

    >>> GradOperation(get_all=True)(lambda x, y: x * y)(2, 3)
    (3, 2)
    """

    def __init__(self, *arguments: str | bool, name: str | None = None, **flags: bool) -> None:
        if arguments and isinstance(arguments[0], str) and name is None:
            name, arguments = arguments[0], arguments[1:]
        self.name = name
        self.get_all, self.get_by_list, self.sens_param = _flags(*arguments, **flags)

    def __call__(
        self, fn: Callable[..., Any], weights: Tensor | Iterable[Tensor] | None = None
    ) -> Callable[..., Any]:
        listed = _listed(weights) if self.get_by_list else []

        def gradient(*args: Any, **kwargs: Any) -> Any:
            sens = None
            if self.sens_param:
                args, sens = _split_sens(args, kwargs)
            tape = self.record(fn, *args, **kwargs)
            wanted = _used_parameters(fn, tape) if listed is None else listed
            for_inputs, for_weights = tape.pull(sens, wanted, last=True)
            for_inputs = tuple(g for g, a in zip(for_inputs, args, strict=False) if is_variable(a))
            by_list = for_weights[0] if isinstance(weights, Tensor) and wanted else for_weights
            if self.get_by_list:
                return (for_inputs, by_list) if self.get_all else by_list
            return for_inputs if self.get_all or not for_inputs else for_inputs[0]

        return gradient

    def record(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tape:
        """Run only the forward pass, for a caller who chooses the cotangent from the output."""
        first = next((i + 1 for i, arg in enumerate(args) if is_variable(arg)), 0)
        if not first and is_variable(kwargs) and (self.get_all or not self.get_by_list):
            raise TypeError("keyword arguments get no gradient; pass the inputs by position")
        variables = first
        if self.get_all:
            variables = len(args)
        elif self.get_by_list:
            variables = 0
        return Tape(fn, args, kwargs, variables=variables)


def _flags(
    get_all: object = False, get_by_list: object = False, sens_param: object = False
) -> list[bool]:
    given = {"get_all": get_all, "get_by_list": get_by_list, "sens_param": sens_param}
    for name, flag in given.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    return [flag is True for flag in given.values()]


def _listed(weights: Tensor | Iterable[Tensor] | None) -> list[Tensor] | None:
    if weights is None:
        return None
    listed = [weights] if isinstance(weights, Tensor) else list(weights)
    if not all(isinstance(weight, Tensor) for weight in listed):
        raise TypeError("weights must be parameters, as in network.parameters()")
    return listed


def _used_parameters(fn: object, tape: Tape) -> list[Tensor]:
    """The parameters that the call used, in the module's own order where `fn` is one."""
    order = {id(p): i for i, p in enumerate(fn.parameters())} if isinstance(fn, nn.Module) else {}
    return sorted(tape.parameters(), key=lambda parameter: order.get(id(parameter), len(order)))


def _split_sens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
    if "sens" in kwargs:
        sens = kwargs.pop("sens")
    else:
        args, sens = args[:-1], args[-1] if args else None
    if sens is None:
        raise TypeError("with sens_param=True, pass the cotangent last or as sens=")
    return args, sens


grad_all_with_sens = GradOperation(get_all=True, sens_param=True)
