"""Stopping cleanly when a scheduler, `timeout` or a closed terminal ends the process."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STOPS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def clean_stop() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that the block unwinds as after Ctrl-C.

    A signal that the program handles or ignores, as under `nohup`, is left to it. Only the main
    thread can do this.
    """
    is_main = threading.current_thread() is threading.main_thread()
    taken = [each for each in _STOPS if is_main and signal.getsignal(each) is signal.SIG_DFL]

    def stop(number: int, frame: object) -> None:
        for each in taken:  # A second signal must not cut the clearing up short.
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    for each in taken:
        signal.signal(each, stop)
    try:
        yield
    finally:
        for each in taken:
            signal.signal(each, signal.SIG_DFL)
