"""A chance, before each pass, to abandon long work or to let other work go first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_BEFORE_PASS: ContextVar[Callable[[], None] | None] = ContextVar("before a pass", default=None)


@contextmanager
def interruptible(before_pass: Callable[[], None] | None) -> Iterator[None]:
    """Call `before_pass` ahead of each forward pass in this block. It may raise to stop the work.

    No hook or changed mode is in place at that moment, so it may also run the network itself.
    """
    token = _BEFORE_PASS.set(before_pass)
    try:
        yield
    finally:
        _BEFORE_PASS.reset(token)


def allow_interrupt() -> None:
    if (before_pass := _BEFORE_PASS.get()) is not None:
        before_pass()
