"""Running a function forward and backward once, with a recorder on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from gradsight.explain.accelerate.replay.nodes import Node
from gradsight.explain.accelerate.replay.recorder import Recorder, UnrecordableError
from gradsight.explain.autodiff.escapes import REBUILDING, TO_NUMBERS, TO_NUMPY
from gradsight.explain.interceptor import Interceptor
from gradsight.explain.rules import composites
from gradsight.explain.rules.calls import Call
from gradsight.explain.state import recording

# Past this many weights a head, torch's fused attention is kept, because it stores none of them.
_MOST_ATTENTION_WEIGHTS = 600 * 600
_READ_UNSEEN = {*TO_NUMBERS, *TO_NUMPY, "__dlpack__", "data_ptr"}


class Pass(NamedTuple):
    """A forward pass's output, and `pull`, from a cotangent for each of `ends` to gradients."""

    output: Any
    ends: Sequence[Tensor]
    pull: Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Structure:
    """A tree of arguments or results with its tensors taken out."""

    def __init__(self, tree: Any) -> None:
        leaves, self._spec = tree_flatten(tree)
        self._leaves = tuple(Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves)

    @property
    def is_plain(self) -> bool:
        """Whether it holds no object in which a tensor or a state could hide."""
        plain = int | float | str | None
        return all(leaf is Tensor or isinstance(leaf, plain) for leaf in self._leaves)

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is Tensor else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._spec)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._leaves)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class RecordedPass:
    """A pass as a graph, with the tensor that each of the graph's ends had."""

    inputs: dict[Node, Tensor]
    cotangents: dict[Node, Tensor]  #: One for each of the pass's ends.
    results: list[tuple[Node, Tensor]]  #: The outputs, and then the gradients.
    differentiable: list[bool]  #: For each output.
    structure: Structure  #: Of the outputs.


def record(
    run: Callable[[Sequence[Tensor]], Pass],
    inputs: Sequence[Tensor],
    *,
    rounds_forward: bool = False,
) -> RecordedPass:
    """Record `run` on copies of `inputs`, and then its backward pass.

    `rounds_forward` says that the forward pass will be replayed in 16 bits.
    """
    recorder = Recorder()
    with recording():
        sources = [x.detach().clone() for x in inputs]
        input_nodes = [recorder.add_input(source) for source in sources]
        with recorder, _NoEscapes(recorder), _Spellings(rounds_forward):
            output, ends, pull = run(sources)
        if not (structure := Structure(output)).is_plain:
            raise UnrecordableError("it returns an object that is no tensor, list or dict")
        outputs = tensors_in(output)
        cotangents = {recorder.add_input(x, is_cotangent=True): x for x in map(_noise_like, ends)}
        with recorder:
            gradients = pull(list(cotangents.values()))
    return RecordedPass(
        dict(zip(input_nodes, inputs, strict=True)),
        cotangents,
        [(recorder.result(x), x.detach()) for x in (*outputs, *gradients)],
        [x.requires_grad for x in outputs],
        structure,
    )


def _noise_like(tensor: Tensor) -> Tensor:
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return torch.empty_like(tensor).copy_(noise)


class _NoEscapes(Interceptor):
    """Refuses the calls that read a tensor's contents with no operation that the recorder sees."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name, read = getattr(func, "__name__", ""), []
        if name in _READ_UNSEEN:
            read = tensors_in(args)
        elif name in REBUILDING:  # Given one tensor and no list, these run an ordinary copy.
            read = tensors_in([x for x in (*args, *kwargs.values()) if not isinstance(x, Tensor)])
        if any(map(self._recorder.node_of, read)):
            raise UnrecordableError(f"{name} takes the image's values out of torch")
        return func(*args, **kwargs)


class _Spellings(Interceptor):
    """Spells some of torch's functions in the operations that the rewrites know."""

    def __init__(self, rounds_forward: bool) -> None:
        super().__init__()
        self._rounds_forward = rounds_forward

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        call = Call.of(func, args, kwargs)
        match call.name:
            case "linear":
                # With other strides, torch would multiply each image by its own copy of the weight.
                # The result is copied because torch's is a view, which a write would spoil.
                return func(call.input.contiguous(), *call.args[1:], **call.kwargs).clone()
            # torch's own global pooling changes its result's strides in place.
            case "adaptive_avg_pool1d" if call.argument(1, "output_size") in (1, (1,), [1]):
                return call.input.mean(-1, keepdim=True)
            case "adaptive_avg_pool2d" if call.argument(1, "output_size") in (1, (1, 1), [1, 1]):
                return call.input.mean((-2, -1), keepdim=True)
            case "gelu" if call.input.ndim == 4 and call.input.stride(1) == 1:
                # torch gives only contiguous tensors to oneDNN's kernel, which is faster.
                return func(call.input.movedim(1, 3), *call.args[1:], **call.kwargs).movedim(3, 1)
            case "multi_head_attention_forward":
                return composites.look_inside(self, call)
            case "scaled_dot_product_attention":
                query, key = call.argument(0, "query"), call.argument(1, "key")
                is_small = query.size(-2) * key.size(-2) <= _MOST_ATTENTION_WEIGHTS
                # For a forward pass alone in float32, torch's fused kernel is the faster.
                may_gain = self._rounds_forward or query.requires_grad or key.requires_grad
                if is_small and may_gain and not call.argument(4, "dropout_p"):
                    return composites.attention(call)
        return call.run()
