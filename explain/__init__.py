"""Derivatives, saliency methods and benchmarks: tensors in, tensors out.

The names in `exports.py` are the public interface. The modules behind them may change.
In their examples, `network` is a classifier of 10 classes, `images` are its (N, C, H, W) inputs,
and `masks` are (N, 1, H, W).
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gradsight.explain.lazy import lazy_exports

if TYPE_CHECKING:
    from gradsight.explain.exports import *  # noqa: F403
else:
    # The function `accelerate` has its folder's name. Python binds a folder to its name only at the
    # first import, so that is done here, and undone.
    import_module(f"{__name__}.accelerate")
    del globals()["accelerate"]
    __getattr__, __dir__ = lazy_exports(__name__)
