"""Training some of a network's parameters by gradient descent, a batch at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.training.objective import Objective
from gradsight.explain.training.trainee import Trainee, as_classes

# A rate is a step's size against that of its tensor's values. Networks differ a hundredfold in what
# they bear, so it is set to where a step down the gradient's signs moves the logits this far.
_LOGITS_A_STEP = 1.0
_TRIAL_RATE, _HIGHEST_RATE = 1e-4, 0.03
_LEAST_SCALE = 0.01  # Of a tensor, so that one of zeros moves too.
_WARM_UP_STEPS = 10
_AVERAGED_STEPS = 20
STRENGTH = 0.2  #: Of the penalty on a change's effect.
_LONGEST_GRADIENT = 5.0


class Tuner:
    """Adam on the named parameters. The result is a moving average of them, which is steadier.

    Every class must be taught, since nothing here would keep the answers for any other.
    """

    def __init__(self, trainee: Trainee, names: Sequence[str], objective: Objective) -> None:
        self._trainee, self._names, self._objective = trainee, names, objective
        self._parameters = [trainee.parameters[name] for name in names]
        self._averages = [each.detach().clone() for each in self._parameters]
        scales = [max(float(each.square().mean().sqrt()), _LEAST_SCALE) for each in self._averages]
        groups = zip(self._parameters, scales, strict=True)
        self._optimiser = torch.optim.Adam([{"params": [p], "scale": s} for p, s in groups])
        self._steps, self._rate = 0, 0.0

    def step(self, views: Tensor, truths: Tensor) -> None:
        """Learn from a batch and its multi-hot labels, in as many passes as memory needs."""
        targets = self._objective.targets(truths, torch.zeros_like(truths))
        sums = [torch.zeros_like(each) for each in self._averages]

        def add_gradients(rows: slice) -> None:
            with self._trainee.running(self._names):
                outputs = self._trainee.outputs(views[rows].flatten(0, 1))
                logits = as_classes(outputs.unflatten(0, (-1, views.shape[1])))
                losses = self._objective.losses(logits, targets[rows].to(logits.device), STRENGTH)
                shares = torch.full_like(losses, 1 / len(views))
                gradients = pull_back([losses], self._parameters, [shares], retain_graph=False)
            for total, gradient in zip(sums, gradients, strict=True):
                total += gradient

        self._trainee.in_chunks(views, add_gradients)
        for parameter, gradient in zip(self._parameters, sums, strict=True):
            parameter.grad = gradient
        if not torch.nn.utils.clip_grad_norm_(self._parameters, _LONGEST_GRADIENT).isfinite():
            return
        if not self._steps:
            self._rate = self._bearable_rate(views)
        self._steps += 1
        for group in self._optimiser.param_groups:
            group["lr"] = self._rate * group["scale"] * min(1, self._steps / _WARM_UP_STEPS)
        self._optimiser.step()
        self._optimiser.zero_grad()
        for average, parameter in zip(self._averages, self._parameters, strict=True):
            average.lerp_(parameter.detach(), 1 / min(self._steps, _AVERAGED_STEPS))

    def slow_down(self) -> None:
        self._rate /= 2

    def swap_in_averages(self) -> None:
        """Exchange the network's weights and their averages. A second call undoes the first."""
        for average, parameter in zip(self._averages, self._parameters, strict=True):
            present = parameter.detach().clone()
            parameter.detach().copy_(average)
            average.copy_(present)

    def state(self) -> dict[str, Any]:
        """Give all that `restore` needs to go on exactly as this one would."""
        return {
            "weights": self._trainee.weights(self._names),
            "averages": self._averages,
            "optimiser": self._optimiser.state_dict(),
            "steps": self._steps,
            "rate": self._rate,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._trainee.load(state["weights"])
        self._averages = [each.to(self._trainee.device) for each in state["averages"]]
        self._optimiser.load_state_dict(state["optimiser"])
        self._steps, self._rate = state["steps"], state["rate"]

    def _bearable_rate(self, views: Tensor) -> float:
        """Take a small step and undo it, to see how far the logits move."""
        weights, before = self._trainee.weights(self._names), self._trainee.logits(views)
        for group in self._optimiser.param_groups:
            (parameter,) = group["params"]
            parameter.detach().sub_(_TRIAL_RATE * group["scale"] * parameter.grad.sign())
        moved = float((self._trainee.logits(views) - before).square().mean().sqrt())
        self._trainee.load(weights)
        return min(_TRIAL_RATE * _LOGITS_A_STEP / moved, _HIGHEST_RATE) if moved else _TRIAL_RATE
