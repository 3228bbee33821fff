"""Gradient checkers: derivatives against finite differences, on a float64 copy."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gradsight.explain.autodiff.bprop import custom_derivatives
from gradsight.explain.autodiff.float64 import InFloat64, float64_copy, widened
from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.autodiff.tape import as_tensor
from gradsight.explain.state import recording

# A finite difference is wrong if its step crosses a kink or meets strong curvature, so it is tried
# again at these fractions of the step.
_STEP_FRACTIONS = (1.0, 1e-2, 1e-4)


class GradientMismatchError(AssertionError):
    """A derivative that finite differences contradict."""


class _GradChecker(ABC):
    """Compares each derivative with a central difference of step `delta`, to within `max_error`.

    The error is absolute. `input_selector` and `output_selector` are lists of indices (empty: all).
    `sampling_times` checks that many elements of each tensor (-1: all), and `reduce_output` sums
    each output first. Exactly on a kink, any slope between the two sides' is accepted.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        delta: float = 1e-3,
        max_error: float = 1e-3,
        input_selector: Sequence[int] | None = None,
        output_selector: Sequence[int] | None = None,
        sampling_times: int = -1,
        reduce_output: bool = False,
    ) -> None:
        if not (delta > 0 and max_error >= 0 and (sampling_times > 0 or sampling_times == -1)):
            raise ValueError(
                "delta and sampling_times must be positive, and max_error not negative"
            )
        self.delta, self.max_error = delta, max_error
        self.output_selector, self.sampling_times = output_selector, sampling_times
        self.reduce_output = reduce_output
        with recording():
            self.fn = float64_copy(fn)
            given = [args] if isinstance(args, Tensor | np.ndarray) else list(args)
            self.args = tree_map_only(
                (Tensor, np.ndarray), lambda a: widened(as_tensor(a).detach()).clone(), given
            )
            chosen = _select(self._variables(), input_selector, "input_selector")
        self.variables = [
            (name, leaf.requires_grad_())
            for name, value in chosen
            for leaf in tree_leaves(value)
            if isinstance(leaf, Tensor) and leaf.is_floating_point()
        ]
        if not self.variables:
            raise ValueError(f"{type(self).__name__} found nothing to differentiate")

    @abstractmethod
    def _variables(self) -> list[tuple[str, Tensor | None]]:
        """What `input_selector` indexes, by name; None for an entry that this checker skips."""

    def assert_match(self) -> None:
        """Check the gradient of each output's sum."""
        self._check(summed=True)

    def assert_match_jacobian(self) -> None:
        """Check the gradient of each element of each output."""
        self._check(summed=self.reduce_output)

    def _check(self, *, summed: bool) -> None:
        with recording():
            values = self._values(summed)
            sources = [variable for _, variable in self.variables]
            rows = self._sample(len(values)) if not summed else list(range(len(values)))
            slopes = [pull_back([values[r]], sources, [values.new_ones(())]) for r in rows]
        for which, (name, variable) in enumerate(self.variables):
            jacobian = torch.stack([row[which].flatten() for row in slopes])
            for element in self._sample(variable.numel()):
                place = tuple(int(i) for i in np.unravel_index(element, variable.shape))

                def shifted(step: float, v: Tensor = variable, at: Any = place) -> Tensor:
                    return self._shifted(v, at, step, summed)[rows]

                analytic = jacobian[:, element]
                if mismatch := self._first_mismatch(analytic, values.detach()[rows], shifted):
                    row, numeric = mismatch
                    raise GradientMismatchError(
                        f"the derivative of output {rows[row]} by {name}{list(place)} is "
                        f"{float(analytic[row]):.6g}, but finite differences give {numeric:.6g} "
                        f"(max_error is {self.max_error})"
                    )

    def _first_mismatch(
        self, analytic: Tensor, centre: Tensor, shifted: Callable[[float], Tensor]
    ) -> tuple[int, float] | None:
        """The first output whose derivative disagrees, with its finite difference."""
        tolerance = self.max_error + 1e-7 * analytic.abs().nan_to_num(posinf=0)
        agreed = torch.zeros_like(analytic, dtype=torch.bool)
        for step in (self.delta * fraction for fraction in _STEP_FRACTIONS):
            right, left = (shifted(step) - centre) / step, (centre - shifted(-step)) / step
            agreed |= (analytic - (left + right) / 2).abs() <= tolerance
            if agreed.all():
                return None
        low, high = torch.minimum(left, right), torch.maximum(left, right)
        agreed |= (low - tolerance <= analytic) & (analytic <= high + tolerance)
        if agreed.all():
            return None
        row = int((~agreed).nonzero()[0])
        return row, float(left[row] + right[row]) / 2

    @torch.no_grad()
    def _shifted(self, variable: Tensor, place: Any, step: float, summed: bool) -> Tensor:
        before = variable[place].clone()
        variable[place] = before + step
        try:
            return self._values(summed)
        finally:
            variable[place] = before

    def _values(self, summed: bool) -> Tensor:
        """The selected outputs as one vector: their sums, or all their elements."""
        args = tree_map_only(Tensor, Tensor.clone, self.args)
        with custom_derivatives(self.fn), InFloat64():
            output = self.fn(*args)
        outputs = _select(tree_leaves(output), self.output_selector, "output_selector")
        parts = [torch.as_tensor(y).double() for y in outputs if y is not None]
        return torch.cat([(y.sum() if summed else y).reshape(-1) for y in parts])

    def _sample(self, count: int) -> list[int]:
        if not 0 < self.sampling_times < count:
            return list(range(count))
        return random.Random(0).sample(range(count), self.sampling_times)


class OperationGradChecker(_GradChecker):
    """Checks the derivatives by the floating-point tensors among `args`."""

    def _variables(self) -> list[tuple[str, Tensor | None]]:
        return [(f"input {i}", arg) for i, arg in enumerate(self.args)]


class ScalarGradChecker(_GradChecker):
    """Checks the derivatives by the Python numbers among `args`."""

    def _variables(self) -> list[tuple[str, Tensor | None]]:
        numbers = [i for i, arg in enumerate(self.args) if type(arg) in (int, float)]
        for i in numbers:
            self.args[i] = torch.tensor(self.args[i], dtype=torch.float64)
        return [(f"input {i}", a if i in numbers else None) for i, a in enumerate(self.args)]


class NNGradChecker(_GradChecker):
    """Checks the derivatives by a module's trainable parameters, at their present values."""

    def _variables(self) -> list[tuple[str, Tensor | None]]:
        if not isinstance(self.fn, nn.Module):
            raise TypeError("NNGradChecker needs an nn.Module; use OperationGradChecker otherwise")
        return [(name, p) for name, p in self.fn.named_parameters() if p.requires_grad]


def check_gradient(
    fn: Callable[..., Any],
    *args: Any,
    grad_checker_class: type[_GradChecker] = OperationGradChecker,
    **settings: Any,
) -> None:
    """Build a checker with these settings and call its `assert_match`."""
    grad_checker_class(fn, args, **settings).assert_match()


def check_jacobian(
    fn: Callable[..., Any],
    *args: Any,
    grad_checker_class: type[_GradChecker] = OperationGradChecker,
    **settings: Any,
) -> None:
    """Build a checker with these settings and call its `assert_match_jacobian`."""
    grad_checker_class(fn, args, **settings).assert_match_jacobian()


def _select(items: list[Any], selector: Sequence[int] | None, name: str) -> list[Any]:
    if any(not 0 <= index < len(items) for index in selector or ()):
        raise ValueError(f"{name} is {selector}, but the indices go from 0 to {len(items) - 1}")
    return [items[index] for index in selector] if selector else items
