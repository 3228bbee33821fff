"""Running a network without its training aids: compilation, checkpointing and `no_grad` blocks.

They save time or memory and change no output, but they hide operations from hooks and autograd.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradsight.explain.interceptor import Interceptor


def uncompiled() -> AbstractContextManager[object]:
    """Run compiled code eagerly, because it skips hooks and allows only one backward pass."""
    # Nothing can be compiled before this module is imported, which would take a second.
    compiling = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if compiling else nullcontext()


class _Uncheckpointed:
    """While any thread is inside `block`, torch's `checkpoint` is a plain call for that thread.

    The re-entrant kind refuses `autograd.grad`, and the other runs its layers again during the
    backward pass, without our hooks. Users import `checkpoint` by name, so the two helpers that it
    calls are replaced instead.
    """

    def __init__(self) -> None:
        self._inside = ContextVar("inside an uncheckpointed block", default=False)
        self._lock, self._blocks, self._patches = threading.Lock(), 0, ExitStack()

    @contextmanager
    def block(self) -> Iterator[None]:
        with self._lock:
            if not self._blocks:
                self._patch()
            self._blocks += 1
        token = self._inside.set(True)
        try:
            yield
        finally:
            self._inside.reset(token)
            with self._lock:
                self._blocks -= 1
                if not self._blocks:
                    self._patches.close()

    def _patch(self) -> None:
        module: Any = torch.utils.checkpoint
        reentrant = module.CheckpointFunction
        reentrant.apply = self._either(reentrant.apply, lambda run, _, *args: run(*args))
        self._patches.callback(delattr, reentrant, "apply")  # It is inherited.
        # `checkpoint` advances this generator once before the layers run, and once after.
        names = ("_checkpoint_without_reentrant_generator" + end for end in ("_impl", ""))
        name = next(name for name in names if hasattr(module, name))
        own = getattr(module, name)
        self._patches.callback(setattr, module, name, own)
        setattr(module, name, self._either(own, lambda *_, **__: (step for step in [None])))

    def _either(self, own: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (plain if self._inside.get() else own)(*args, **kwargs)


uncheckpointed = _Uncheckpointed().block


class ThroughNoGrad(Interceptor):
    """Keeps autograd recording through a network's `no_grad` and `inference_mode` blocks."""

    def __init__(self) -> None:
        super().__init__()
        self.met = False  #: Whether there was such a block.

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        switch = getattr(func, "__name__", "") == "_set_grad_enabled"
        if switch and not args[0] and torch.is_grad_enabled():
            self.met = True
            return None
        if switch or not torch.is_inference_mode_enabled():
            return func(*args, **kwargs)
        # Entering inference mode cannot be intercepted, so each operation leaves it instead.
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        asked_to_record = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.no_grad():
            # An inference tensor here means that the caller chose that mode, not the network.
            if not any(tensor.is_inference() for tensor in tensors):
                recorded = asked_to_record or any(tensor.grad_fn for tensor in tensors)
                self.met |= recorded
                with torch.set_grad_enabled(recorded):
                    return func(*args, **kwargs)
        return func(*args, **kwargs)
