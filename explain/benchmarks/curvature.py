"""Maps that can be differentiated with respect to their image.

A ReLU network's gradient is piecewise constant, so its true second derivative points nowhere.
Here each ReLU keeps its value and its slope, and is given a softplus's curvature, which says how
near it is to switching (after Ghorbani et al. 2017, arXiv:1710.10547).
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradsight.explain.autodiff.class_gradients import ClassifierTape
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.probes import AT_INPUT, Probe, Recording
from gradsight.explain.backend.runner import Runner
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.interceptor import Interceptor
from gradsight.explain.layers.layer import Layer
from gradsight.explain.layers.outputs import capturing
from gradsight.explain.methods.relu_rules import ThroughRule
from gradsight.explain.rules.calls import Call
from gradsight.explain.rules.relu import relu_ceiling

_WIDTH = 0.1  # The softplus's scale, as a share of the spread of its layer's inputs.


class UnknownProbeError(NotApplicableError):
    """A probe whose recording cannot be differentiated. The message is its class's name."""


class CurvedBatch(Batch):
    """A batch whose gradients and activations stay attached to `inputs`.

    A method that reads nothing else from its batch gives its usual map, with a derivative.
    """

    def __init__(self, runner: Runner, inputs: Tensor) -> None:
        super().__init__(runner, inputs)
        self.inputs = inputs
        self._recordings: dict[Probe, Recording] = {}

    def logits(self, probe: Probe | None = None) -> Tensor:
        return self._recording(probe or AT_INPUT).logits

    def gradient(self, weights: Tensor, probe: Probe = AT_INPUT) -> Tensor:
        return self._recording(probe).gradient(weights)

    def activation(self, probe: Probe) -> Tensor:
        activation = self._recording(probe).activation
        return self.inputs if activation is None else activation

    def _recording(self, probe: Probe) -> Recording:
        if probe not in self._recordings:
            self._recordings[probe] = self._record_curved(probe)
        return self._recordings[probe]

    def _record_curved(self, probe: Probe) -> Recording:
        """Each probe needs a differentiable twin here, and a subclass may record something else."""
        if type(probe) is Layer:
            return self._at_layer(probe)
        if probe in (AT_INPUT, ThroughRule(guided=True)):
            return self._at_input(guided=probe != AT_INPUT)
        raise UnknownProbeError(type(probe).__name__)

    def _at_input(self, *, guided: bool) -> Recording:
        relus = _Curvature()
        with relus:
            tape = ClassifierTape(self.runner.original, self.inputs)

        def pull(cotangent: Tensor) -> Tensor:
            # The guided rule applies to this backward pass only, because the derivative of the map
            # itself has to be the true one.
            with ExitStack() as hooks:
                for output in relus.outputs if guided else ():
                    hooks.enter_context(output.register_hook(torch.relu))
                return tape.gradient(cotangent)

        return Recording.of(self.runner, tape, len(self), pull)

    def _at_layer(self, layer: Layer) -> Recording:
        """Like `Layer.record`, but without detaching the layer's output from the input."""
        with capturing(self.runner.original, [layer]) as outputs, _Curvature():
            tape = ClassifierTape(self.runner.original, self.inputs)
        grid = layer.grid.at(self.inputs, outputs[layer])

        def pull(cotangent: Tensor) -> Tensor:
            return grid.read(tape.gradient_at(outputs[layer], cotangent))

        return Recording.of(self.runner, tape, len(self), pull, grid.read(outputs[layer]))


class _Curvature(Interceptor):
    """Adds `k (x - x₀)² / 2` to each ReLU, where x₀ is the current value of x.

    The term and its slope are zero there, so only the second derivative changes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        call = Call.of(func, args, kwargs)
        if (ceiling := relu_ceiling(call)) is None:
            return call.run()
        x = call.input
        value = F.relu6(x.clone()) if ceiling == 6 else F.relu(x)
        shift = x - x.detach()
        curved = value.addcmul(_curvature(x.detach(), ceiling), shift * shift, value=0.5)
        if curved.requires_grad:
            self.outputs.append(curved)
        return x.copy_(curved) if call.in_place else curved


def _curvature(x: Tensor, ceiling: float) -> Tensor:
    """The second derivative of a softplus whose width follows the spread of each image's values."""
    spread = x.std(tuple(range(1, x.ndim)), correction=0, keepdim=True)
    width = _WIDTH * spread.clamp(min=1e-6)

    def at(kink: float) -> Tensor:
        slope = torch.sigmoid((x - kink) / width)
        return slope * (1 - slope) / width

    return at(0) - at(ceiling) if ceiling == 6 else at(0)
