"""Running a module by programs, as one autograd node, so that its gradient can stay in 16 bits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from gradsight.explain.accelerate.replay.packing import PackedProducts
from gradsight.explain.accelerate.replay.passes import Pass, Structure, tensors_in
from gradsight.explain.accelerate.replay.products import Arithmetic
from gradsight.explain.accelerate.replay.programs import Program, Programs
from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.interceptor import is_intercepting


class Block:
    """A replacement for `module.forward`, which records a program for each new shape of input.

    Where no program will do, the module runs as written, and any blocks among its layers run by
    theirs. So make those blocks first. If `sizes_vary`, a program would seldom be used twice, so
    the module runs as written, with packed products.
    """

    def __init__(self, module: nn.Module, arithmetic: Arithmetic, sizes_vary: bool = False) -> None:
        self.arithmetic, self._sizes_vary = arithmetic, sizes_vary
        self.programs, self._as_written = Programs(type(module).__name__), module.forward
        layers = [vars(layer) for layer in module.modules() if layer is not module]
        self._layers = [(layer, layer.get("forward")) for layer in layers]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_intercepting():
            return self._as_written(*args, **kwargs)
        if self._sizes_vary:
            with PackedProducts(self.arithmetic):
                return self._as_written(*args, **kwargs)
        if self._is_watched():
            return self._as_written(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        wanted = tuple(x.requires_grad and torch.is_grad_enabled() for x in inputs)
        program = self._program(Structure((args, kwargs)), inputs, wanted)
        if program is None:
            return self._as_written(*args, **kwargs)
        outputs = _Replay.apply(program, *inputs) if any(wanted) else program.forward(inputs)[0]
        return program.structure.filled(outputs)

    def _is_watched(self) -> bool:
        """Whether a layer has to run, for a hook such as a CAM's, or for a `forward` put there."""
        return any(
            layer["_forward_hooks"]
            or layer["_forward_pre_hooks"]
            or layer.get("forward") is not own
            for layer, own in self._layers
        )

    def _program(
        self, arguments: Structure, inputs: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Program | None:
        def run(tensors: Sequence[Tensor]) -> Pass:
            variables = [x.requires_grad_() for x in compress(tensors, wanted)]
            args, kwargs = arguments.filled(tensors)
            output = self._as_written(*args, **kwargs)
            ends = [x for x in tensors_in(output) if x.requires_grad]
            return Pass(output, ends, partial(pull_back, ends, variables, retain_graph=False))

        if not (inputs and arguments.is_plain):
            return None
        arithmetic = self.arithmetic
        if arithmetic.winograd_forward and torch.is_grad_enabled():
            # A gradient may be taken here or in a later layer, as a CAM's is.
            arithmetic = replace(arithmetic, winograd_forward=False)
        key = arguments, wanted, arithmetic.winograd_forward
        return self.programs.get(key, run, inputs, arithmetic)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, kept = program.forward(inputs)
        ctx.program = program
        ctx.save_for_backward(*kept)
        # Detached so that no output is a view, which the next layer could not change in place.
        outputs = tuple(x.detach() for x in results)
        pairs = zip(outputs, program.differentiable, strict=True)
        ctx.mark_non_differentiable(*(x for x, differentiable in pairs if not differentiable))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        used = list(compress(cotangents, ctx.program.differentiable))
        gradients = iter(ctx.program.backward(used, ctx.saved_tensors))
        return tuple(next(gradients) if needs else None for needs in ctx.needs_input_grad)
