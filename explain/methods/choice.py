"""What `auto` picks for each kind of network. docs/performance.md has the measurements."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from gradsight.explain.backend.runner import Runner
from gradsight.explain.layers.fixed_layers import has_fixed_layers
from gradsight.explain.layers.survey import Survey, survey
from gradsight.explain.methods.libragrad import summed_blocks
from gradsight.explain.rules.calls import Call
from gradsight.explain.rules.operations import names
from gradsight.explain.rules.table import Rules, table_of
from gradsight.explain.state import allow_interrupt

# A second view, shifted by half a patch, adds most of what views add. None is mirrored, since left
# and right may matter to the network.
_VIEWS = 2
MOST_PASSES = 2 * _VIEWS


@dataclass(frozen=True)
class Choice:
    method: Literal["libragrad", "gradcam", "gradient"]
    params: dict[str, Any]


def choose(runner: Runner, like: Tensor) -> Choice:
    """The choice for inputs of this size, from passes on noise that are run once."""
    return runner.study("choice", like, _choose)


def _choose(runner: Runner, like: Tensor) -> Choice:
    found = survey(runner, like)
    if not found.main:  # No one layer has a grid and all of the gradient, as in an ensemble.
        return Choice("gradient", {})
    if _has_only_pixels(found, runner):
        return Choice("gradient", {})
    # A detector or a segmenter resizes its input and picks among its results as a matter of course.
    if not (runner.traits.located or has_fixed_layers(runner.original, like)):
        return Choice("gradient", {})
    last = found.main[-1]
    is_transformer = not found.scripted and (last.grid.of_tokens or _has_attention(runner, like))
    # Grad-CAM averages the gradient over the grid, which suits a class, but not a place or a value.
    if found.scripted or not (is_transformer or runner.quantity):
        if last not in found.scrambled:
            return Choice("gradcam", {"layer": last.name})
    elif blocks := summed_blocks(runner, like):
        views = _VIEWS if is_transformer and not runner.traits.located else 1
        return Choice("libragrad", {"layer": blocks[0].name, "views": views})
    return Choice("gradient", {})  # The tokens are not in the order of the image's patches.


def _has_only_pixels(found: Survey, runner: Runner) -> bool:
    """Whether the last main layer only prepares the image, as a normalisation ahead of an MLP."""
    convolves = any(weight.ndim >= 4 for weight in runner.original.parameters())
    is_as_fine = set(found.main[-1].grid.cell) == {1}
    return is_as_fine and (found.scripted or found.early or not convolves)


def _has_attention(runner: Runner, like: Tensor) -> bool:
    allow_interrupt()
    watcher = _AttentionWatcher()
    watcher.record(runner.original, torch.zeros_like(like[:1]))
    return watcher.met


def _note(watcher: "_AttentionWatcher", call: Call) -> None:
    watcher.met |= len(call.operands) > 1


class _AttentionWatcher(Rules):
    """Attention is a matrix product whose two factors both depend on the image."""

    table = table_of(
        (names("scaled_dot_product_attention multi_head_attention_forward"), _note),
        (names("matmul bmm baddbmm einsum"), _note),
    )
    met = False
