"""A recorded pass, rewritten and laid out as two flat lists of calls: forward and backward."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from gradsight.explain.accelerate.replay.merging import merged
from gradsight.explain.accelerate.replay.narrowing import Narrowing
from gradsight.explain.accelerate.replay.nodes import Node, in_order, rewritten
from gradsight.explain.accelerate.replay.passes import Pass, RecordedPass, record
from gradsight.explain.accelerate.replay.products import Arithmetic, Convolution
from gradsight.explain.accelerate.replay.recorder import UnrecordableError
from gradsight.explain.accelerate.replay.simplifying import simplified
from gradsight.explain.accelerate.replay.steps import Steps
from gradsight.explain.accelerate.replay.winograd import suits_size
from gradsight.explain.backend.devices import is_out_of_memory

logger = logging.getLogger("gradsight")

# These limits catch a wrong rewrite on a new shape of input. How much rounding is too much is for
# calibration to say, on real pictures.
_FLOAT32_LIMIT = 1e-3
_ROUNDED_LIMIT = 0.2


class Program:
    """A faster form of a recorded pass. Raises `UnrecordableError` unless the two agree."""

    def __init__(self, recorded: RecordedPass, arithmetic: Arithmetic) -> None:
        self.structure, self.differentiable = recorded.structure, recorded.differentiable
        self._strides = [cotangent.stride() for cotangent in recorded.cotangents.values()]
        images = len(next(iter(recorded.inputs.values())))
        results = _optimised([node for node, _ in recorded.results], arithmetic, images)
        self._count = len(self.differentiable)
        outputs, gradients = results[: self._count], results[self._count :]
        nodes = in_order(results)
        backward = [node for node in nodes if node.is_backward]
        needed = [*gradients, *(read for node in backward for read in node.reads)]
        kept = [node for node in dict.fromkeys(needed) if not node.is_backward]
        forward = [node for node in nodes if not node.is_backward]
        self._forward = Steps(list(recorded.inputs), forward, [*outputs, *kept])
        self._backward = Steps([*recorded.cotangents, *kept], backward, gradients)
        with torch.no_grad():
            self._check(recorded, rounds_forward=arithmetic.forward != torch.float32)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the tensors that `backward` needs."""
        results = self._forward([x.detach() for x in inputs])
        return results[: self._count], results[self._count :]

    def backward(self, cotangents: Sequence[Tensor], kept: Sequence[Tensor]) -> list[Tensor]:
        """The gradients, given a cotangent for each of the pass's ends."""
        laid_out = [
            x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)
            for x, strides in zip(cotangents, self._strides, strict=True)
        ]
        return self._backward([*laid_out, *kept])

    def _check(self, recorded: RecordedPass, *, rounds_forward: bool) -> None:
        true = [tensor for _, tensor in recorded.results]
        outputs, kept = self.forward(list(recorded.inputs.values()))
        if _storages(outputs) & _storages(recorded.inputs.values()):
            raise UnrecordableError("it returns its input, which the caller may then write to")
        if len(_storages(outputs)) != len(_storages(true[: self._count])):
            raise UnrecordableError("its outputs would share their memory in another way")
        _compare(outputs, true[: self._count], _ROUNDED_LIMIT if rounds_forward else _FLOAT32_LIMIT)
        # Negated, to expose a gradient that left torch and so was taken for a constant.
        gradients = self.backward([-x for x in recorded.cotangents.values()], kept)
        if not rounds_forward:
            _compare([-x for x in gradients], true[self._count :], _ROUNDED_LIMIT)


class Programs:
    """The programs of one module, each recorded when it is first needed."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._known: dict[Hashable, Program | None] = {}

    def get(
        self,
        key: Hashable,
        run: Callable[[Sequence[Tensor]], Pass],
        inputs: Sequence[Tensor],
        arithmetic: Arithmetic,
    ) -> Program | None:
        """The program for `run`, which `key` names, on such inputs. None if none will do."""
        key = key, *((x.shape, x.stride(), x.dtype) for x in inputs)
        # A program is checked on the input that it is recorded from, which NaN would not allow.
        if key not in self._known and all(x.isfinite().all() for x in inputs):
            try:
                recorded = record(run, inputs, rounds_forward=arithmetic.forward != torch.float32)
                self._known[key] = Program(recorded, arithmetic)
            except Exception as error:  # This runs the user's network, so any type is possible.
                if is_out_of_memory(error):
                    raise
                logger.debug("Running a %s as written: %s", self._name, error)
                self._known[key] = None
        return self._known.get(key)


def _optimised(results: Sequence[Node], arithmetic: Arithmetic, images: int) -> list[Node]:
    results = rewritten(results, partial(simplified, products=arithmetic.products, images=images))
    if arithmetic.backward != torch.float32:
        narrowing = Narrowing(arithmetic.backward, forward=arithmetic.forward != torch.float32)
        results = [narrowing.wide(node) for node in rewritten(results, narrowing)]
    results = merged(results)
    if arithmetic.winograd_forward or arithmetic.winograd_backward:
        results = rewritten(results, partial(_by_winograd, arithmetic=arithmetic))
    return results


def _by_winograd(node: Node, arithmetic: Arithmetic) -> Node:
    is_allowed = arithmetic.winograd_backward if node.is_backward else arithmetic.winograd_forward
    if not (is_allowed and isinstance(node.function, Convolution) and suits_size(*node.shape[2:])):
        return node
    form = node.function.winograd
    return node.computed_by(form, *node.args) if form else node


def _storages(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    return {x.untyped_storage() for x in tensors}


def _compare(found: Sequence[Tensor], true: Sequence[Tensor], limit: float) -> None:
    for ours, theirs in zip(found, true, strict=True):
        alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not (
            alike and torch.dist(ours.float(), theirs.float()) <= limit * theirs.float().norm()
        ):
            raise UnrecordableError("its replay gives another result")
