"""Watching one forward pass for cuts in its gradient, random draws and inputs out of scale."""

import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradsight.explain.autodiff.reverse import depend_on
from gradsight.explain.axes import spatial_axes
from gradsight.explain.interceptor import Interceptor

Cut = Literal["no_grad", "inference_mode", "detach", "rounding", "custom", "hook"]
#: The cuts that `ThroughNoGrad` records through.
SWITCHES: tuple[Cut, ...] = ("no_grad", "inference_mode")

_ROUNDING = {"round", "floor", "ceil", "trunc", "fix", "floor_divide", "floordiv"}
_CASTS = {"to", "type", "byte", "char", "short", "int", "long"}
_TO_PYTHON = {"item", "tolist", "numpy", "float", "array"}
_RANDOM = ("dropout", "rand", "bernoulli", "normal", "uniform", "gumbel", "multinomial", "rrelu")
_NOT_THE_USERS = ("torch", "gradsight")


class Watcher(Interceptor):
    """`cuts` and `draw` name lines of the network's code. A cut may be harmless, so test it."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.cuts: dict[Cut, str] = {}
        self.draw: str | None = None
        #: The spread of the first batch norm's input over the spread that it had in training.
        self.scale: float | None = None
        self._images = images
        self._switch: str | None = None  # The line that has switched recording off.

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = _name(func)
        if name == "set_grad_enabled" and args[0]:
            self._switch = None
        elif name == "set_grad_enabled" and torch.is_grad_enabled():
            self._switch = _switching_line()
        if func is F.batch_norm and self.scale is None:
            self.scale = _scale(args[0], args[2])
        may_draw = self.draw is None and any(word in name for word in _RANDOM)
        before = _random_state(self._images) if may_draw else None
        tracked = [v for v in tree_leaves((args, kwargs)) if getattr(v, "requires_grad", False)]
        result = func(*args, **kwargs)
        if before is not None and not torch.equal(before, _random_state(self._images)):
            self.draw = f"{name} at {_users_line()}"
        cut = self._cut(name, args, result) if tracked else None
        if cut and cut not in self.cuts and depend_on(tracked, self._images):
            self.cuts[cut] = self._line_of(cut)
        return result

    def _line_of(self, cut: Cut) -> str:
        if cut == "inference_mode":  # Entering that mode makes no call that can be watched.
            stack = traceback.walk_stack(inspect.currentframe())
            decorated = (_decorated(frame) for frame, _ in stack)
            return next(filter(None, decorated), None) or _users_line()
        return self._switch if cut == "no_grad" and self._switch else _users_line()

    def _cut(self, name: str, args: tuple[Any, ...], result: Any) -> Cut | None:
        if _rounds(name, args, result):
            return "rounding"
        if name == "register_hook":
            return "hook"
        results = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if not results:
            return "detach" if name in _TO_PYTHON else None
        floats = [value for value in results if value.is_floating_point()]
        only_the_shape = name.endswith("_like") or name.startswith("new_")
        if not floats or only_the_shape or any(value.requires_grad for value in floats):
            return None
        if torch.is_inference_mode_enabled():
            return "inference_mode"
        if torch.is_grad_enabled():
            return "detach"
        # Autograd also stops recording inside a custom Function.
        return "no_grad" if self._switch else "custom"


class Unrounded(Interceptor):
    """Makes each rounding a fixed offset, so that a finite difference sees past its flat steps.

    The first pass is unchanged, and records the offsets. Later passes need autograd recording too.
    """

    def __init__(self) -> None:
        super().__init__()
        self._offsets: list[Tensor] = []
        self._calls = 0

    def rewound(self) -> "Unrounded":
        """This mode, ready for another pass."""
        self._calls = 0
        return self

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        name = _name(func)
        if not _rounds(name, args, result) or result is args[0]:
            return result
        smooth = (args[0] / args[1] if "div" in name else args[0]).detach()
        self._calls += 1
        if self._calls > len(self._offsets):
            self._offsets.append(result.detach() - smooth)
            return result
        return smooth + self._offsets[self._calls - 1]


def _name(func: Callable[..., Any]) -> str:
    """Without underscores or an overload, so that `round`, `round_` and aten's are one."""
    return str(getattr(func, "__name__", "")).partition(".")[0].strip("_")


def _rounds(name: str, args: tuple[Any, ...], result: Any) -> bool:
    if not (args and getattr(args[0], "requires_grad", False) and isinstance(result, Tensor)):
        return False
    to_integer = not result.is_floating_point() and not result.is_complex()
    return name in _ROUNDING or (name in _CASTS and to_integer and result.dtype != torch.bool)


def _scale(features: Tensor, recorded: Tensor | None) -> float:
    # Variances that are all alike are still near their initial value, and say nothing.
    if recorded is None or features.ndim < 4 or len(recorded) < 2:
        return 1.0
    if recorded.std() < 0.1 * recorded.mean():
        return 1.0
    # Padding makes edges of its own, so only the middle is measured.
    inner = [slice(side // 4, side - side // 4) for side in features.shape[2:]]
    middle = features.detach()[:, :, *inner].float()
    return float((middle.var((0, *spatial_axes(middle))).sum() / recorded.sum()).sqrt())


def _random_state(like: Tensor) -> Tensor:
    on_device = [torch.cuda.get_rng_state(like.device)] if like.is_cuda else []
    return torch.cat([torch.get_rng_state(), *on_device])


def _users_line() -> str:
    """The innermost line of the network's own code. Its folder is private, and is left out."""
    # Given None in place of a frame, `walk_stack` would leave out the innermost ones.
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if _is_the_users(frame):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "an unknown line"


def _switching_line() -> str:
    """The `with` statement that is being entered, or the function that it decorates."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if decorated := _decorated(frame):
            return decorated
        if _is_the_users(frame):
            break
    return _users_line()


def _decorated(frame: FrameType) -> str | None:
    """The function that this frame calls, if it is that of a decorator such as `no_grad()`."""
    if frame.f_code.co_name != "decorate_context":
        return None
    code = getattr(inspect.unwrap(frame.f_locals["func"]), "__code__", None)
    if code is None:
        return None
    return f"{Path(code.co_filename).name}:{code.co_firstlineno} (on {code.co_qualname})"


def _is_the_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _NOT_THE_USERS and frame.f_code.co_name != "__torch_function__"
