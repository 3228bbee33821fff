"""Applying a table of rules to the operations of one forward pass."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gradsight.explain.autodiff.class_gradients import ClassifierTape, logits_of
from gradsight.explain.eval_mode import is_private, mark_private
from gradsight.explain.interceptor import Interceptor
from gradsight.explain.rules.calls import Call

#: `rule(rules, call)` gives the call's usual value with another gradient, and leaves the arguments
#: as they are. It returns None for a call that it has nothing to change in.
Rule = Callable[[Any, Call], Any]

# These act on a tensor object and not on its values, so they must get the parameter itself.
_NEED_THE_OBJECT = {"set", "register_hook", "requires_grad"}


def table_of(*rows: tuple[Iterable[str], Rule]) -> dict[str, Rule]:
    """A table from rows of (operation names, their rule). A later row overrides an earlier one."""
    return {name: rule for names, rule in rows for name in names}


class Rules(Interceptor):
    """The rules for one forward pass. A subclass fills in `table`, and keeps what its rules share.

    torch shows a function mode every call on its own thread, from a module or not, so the network
    is neither changed nor copied. torch also avoids its fused transformer layers while one is on.
    """

    table: ClassVar[Mapping[str, Rule]] = {}

    def record(self, network: nn.Module, inputs: Tensor) -> ClassifierTape:
        """Run `network` under these rules, which are on only while its `forward` runs."""
        return ClassifierTape(_UnderRules(network, self), inputs)

    def finish(self, logits: Tensor) -> None:
        """Called once after the pass, with the output still attached to its graph."""

    def apply(self, call: Call) -> Any:
        """The result of a call that depends on the image."""
        rule = self.table.get(call.name)
        result = rule(self, call) if rule else None
        if result is None:
            return call.run()
        return call.input.copy_(result) if call.in_place and result is not call.input else result

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        call = Call.of(func, args, kwargs)
        if not torch.is_grad_enabled() or call.name in _NEED_THE_OBJECT:
            return call.run()
        if any(operand.is_leaf for operand in call.operands):
            call = call.map(_without_parameters)
        return self.apply(call) if call.operands else call.run()


def _without_parameters(value: Any) -> Any:
    """Weights are detached, so that requiring a gradient means depending on the image."""
    is_parameter = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    return value.detach() if is_parameter else value


class _UnderRules(nn.Module):
    def __init__(self, network: nn.Module, rules: Rules) -> None:
        super().__init__()
        self.network, self.rules, self.training = network, rules, False
        if is_private(network):
            mark_private(self)

    def forward(self, inputs: Tensor) -> Tensor:
        with self.rules:
            logits = logits_of(self.network(inputs))
        self.rules.finish(logits)
        return logits
