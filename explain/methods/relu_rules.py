"""Deconvolution and guided backpropagation: the gradient, with another rule at each ReLU.

The rules reach ReLU and ReLU6 as layers, as functions and in place. Any other activation keeps its
gradient. They are not linear in the score, so swapping two classes does not negate a map.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsight.explain.accelerate.ruled import network_for_rules
from gradsight.explain.backend.batch import Batch
from gradsight.explain.backend.probes import Probe, Recording
from gradsight.explain.backend.runner import Runner
from gradsight.explain.errors import NotApplicableError
from gradsight.explain.methods.base import METHODS
from gradsight.explain.methods.gradient import Gradient
from gradsight.explain.rules.relu import ReluRules


@METHODS.register("deconvolution")
class Deconvolution(Gradient):
    """The gradient, with each ReLU passing back only what is positive.

    `max(g, 0)`, whatever the ReLU's input was. It shows edges more than it shows the class.

    >>> maps = Deconvolution(network)(images)
    """

    paper = "Zeiler and Fergus 2013, arXiv:1311.2901"

    def probe(self, batch: Batch) -> Probe:
        return ThroughRule(guided=False)


@METHODS.register("guided_backprop")
class GuidedBackprop(Gradient):
    """The gradient, with each active ReLU passing back only what is positive.

    `max(g, 0)` where the ReLU's input was positive. Sharp, but it barely depends on the class.

    >>> maps = GuidedBackprop(network)(images)
    """

    paper = "Springenberg et al. 2014, arXiv:1412.6806"

    def probe(self, batch: Batch) -> Probe:
        return ThroughRule(guided=True)


@dataclass(frozen=True)
class ThroughRule:
    """The probe for the input gradient under the guided or the deconvolution rule for ReLUs."""

    guided: bool

    one_pass = True

    def record(self, runner: Runner, inputs: Tensor) -> Recording:
        if any(map(_hides_a_relu, runner.original.modules())):
            raise NotApplicableError(
                "this method changes how ReLUs pass the gradient back, and cannot reach those "
                "inside TorchScript; pass the network as it was before scripting, or use gradient"
            )
        rules = ReluRules(self.guided)
        with network_for_rules(runner, inputs) as network:
            tape = rules.record(network, inputs)

        def pull(cotangent: Tensor) -> Tensor:
            gradient = tape.gradient(cotangent)
            if not rules.applied:
                raise NotApplicableError(
                    "this method changes how ReLUs pass the gradient back, and no ReLU lies "
                    "between this network's input and its output; use gradient or smoothgrad"
                )
            return gradient

        return Recording.of(runner, tape, len(inputs), pull)


def _hides_a_relu(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        with suppress(AttributeError, RuntimeError):  # A container has no code.
            return any(name in str(module.code) for name in ("relu", "hardtanh"))
    return False
