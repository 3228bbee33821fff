"""Global and per-network state that a pass needs, set for one `with` block and then put back."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradsight.explain.eager import uncheckpointed, uncompiled
from gradsight.explain.eval_mode import in_eval_mode, is_private

# Precision flags apply to the whole process and hooks to the whole network, so only one thread runs
# a pass at a time.
_PASS_LOCK = threading.RLock()
_BEFORE_PASS: ContextVar[Callable[[], None] | None] = ContextVar("before a pass", default=None)
_IS_EXACT = ContextVar("inside exact_arithmetic", default=False)


@contextmanager
def interruptible(before_pass: Callable[[], None] | None) -> Iterator[None]:
    """Call `before_pass` ahead of each forward pass in this block. It may raise to stop the work.

    It is never called while hooks, eval mode or precision flags are in place, so it may also let
    other work run the same network.
    """
    token = _BEFORE_PASS.set(before_pass)
    try:
        yield
    finally:
        _BEFORE_PASS.reset(token)


def allow_interrupt() -> None:
    """Call the callback of the enclosing `interruptible` block, if there is one."""
    if (before_pass := _BEFORE_PASS.get()) is not None:
        before_pass()


@contextmanager
def float32_as(precision: Literal["ieee", "tf32"]) -> Iterator[None]:
    """Set whether CUDA may use TF32 for float32 convolutions and products. The CPU never may.

    The flags are put back afterwards, with one exception: cuDNN then keeps TF32 even if
    `torch.backends.fp32_precision` is set later. A program that wants otherwise sets that flag
    first, or sets `torch.backends.cudnn.conv.fp32_precision` itself.
    """
    backends: Any = torch.backends
    cuda = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    cpu = [backends.mkldnn.matmul, backends.mkldnn.conv]
    with ExitStack() as undo:
        for flags, inherited in zip(cuda + cpu, _inherited(cuda + cpu), strict=True):
            undo.callback(_put_back, flags, flags.fp32_precision, inherited)
        # torch has older flags too. Reading one raises while it disagrees with the newer ones.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            backends.cuda.matmul.allow_tf32 = precision == "tf32"
        with suppress(RuntimeError):
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = precision == "tf32"
        for flags in cuda:
            flags.fp32_precision = precision
        for flags in cpu:
            flags.fp32_precision = "ieee"
        yield


def _inherited(operations: list[Any]) -> list[bool]:
    """Which of these take their precision from a wider flag. Reading one does not tell."""
    backends: Any = torch.backends
    if backends.cudnn.fp32_precision == backends.fp32_precision == "none":
        return [False] * len(operations)
    with ExitStack() as undo:
        for wider in (backends, backends.cudnn):
            undo.callback(setattr, wider, "fp32_precision", wider.fp32_precision)
            wider.fp32_precision = "none"
        alone = [flags.fp32_precision for flags in operations]
        backends.fp32_precision = "ieee"
        return [flags.fp32_precision != own for flags, own in zip(operations, alone, strict=True)]


def _put_back(flags: Any, precision: str, inherited: bool) -> None:
    """cuDNN's flags start as "TF32 unless a wider flag is set", to which torch has no way back."""
    flags.fp32_precision = "none" if inherited else precision
    if flags.fp32_precision != precision:
        flags.fp32_precision = precision


@contextmanager
def recording() -> Iterator[None]:
    """Let autograd record, whatever `no_grad` or `inference_mode` the caller is in."""
    with torch.inference_mode(False), torch.enable_grad(), uncheckpointed():
        yield


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """True float32, run eagerly. With torch's default TF32, rounding flips ReLUs."""
    with _PASS_LOCK, ExitStack() as stack:
        if not _IS_EXACT.get():  # A pass enters this block several times, and the flags are slow.
            stack.enter_context(float32_as("ieee"))
            stack.enter_context(uncompiled())
            stack.enter_context(uncheckpointed())
            stack.callback(_IS_EXACT.reset, _IS_EXACT.set(True))
        stack.enter_context(interruptible(None))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def exact_step() -> Iterator[None]:
    """One step of a long computation in `exact_arithmetic`. Other work may run before it."""
    allow_interrupt()
    with exact_arithmetic():
        yield


@contextmanager
def evaluating(network: object) -> Iterator[bool]:
    """Use exact arithmetic and eval mode, and leave the network as it was.

    It yields whether any layer was in training mode.
    """
    with exact_arithmetic():
        if isinstance(network, nn.Module) and not is_private(network):
            with in_eval_mode(network) as was_training:
                yield was_training
        else:
            yield False


def plain_attention() -> AbstractContextManager[object]:
    """Attention as matrix products. torch's fused kernels have no second or forward derivative."""
    return sdpa_kernel(SDPBackend.MATH)


@contextmanager
def hooked(hooks: Mapping[nn.Module, Callable[..., Any]], **options: bool) -> Iterator[None]:
    """Forward hooks for one block, during which no other thread runs a pass.

    The caller's own threads may still run the network, and the hooks ignore those calls. `options`
    are those of `register_forward_hook`.
    """
    thread = threading.get_ident()

    def on_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: hook(*args) if threading.get_ident() == thread else None

    with _PASS_LOCK, interruptible(None), ExitStack() as handles:
        for module, hook in hooks.items():
            handles.enter_context(module.register_forward_hook(on_this_thread(hook), **options))
        yield
