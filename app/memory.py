"""Giving memory that is no longer in use back to the system."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager


def release_memory() -> None:
    """This stops every thread for a moment, so call it rarely.

    Python keeps objects that refer to each other, such as an accelerated network and its runner.
    torch and glibc keep freed blocks for later, and glibc's grow with each model that is loaded.
    """
    import torch  # Decoding an image trims the heap too, and needs no torch.

    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps what a thread frees for that thread's later use, where no other can have it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collection_paused() -> Iterator[None]:
    """For a block that makes many objects and little garbage, as importing timm does."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
