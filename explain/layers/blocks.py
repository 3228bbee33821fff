"""Finding a network's blocks, from its survey and without knowing its classes."""

from torch import Tensor

from gradsight.explain.backend.runner import Runner
from gradsight.explain.layers.layer import Layer, convolves
from gradsight.explain.layers.survey import Survey, in_row_order, survey

# A block forks for its attention and for its MLP, and perhaps once more for a convolution.
_MOST_FORKS_A_BLOCK = 3


def find_blocks(runner: Runner, like: Tensor) -> list[Layer]:
    """The blocks whose outputs have a grid and carry the whole gradient, in the order they run."""
    return runner.study("blocks", like, _blocks)


def _blocks(runner: Runner, like: Tensor) -> list[Layer]:
    found = survey(runner, like)
    blocks = _residual_blocks(found)
    if len(blocks) < 2 and len(found.forks) > _MOST_FORKS_A_BLOCK * len(blocks):
        # The network adds its branches in a loop, so no module returns the sum of a block.
        blocks = found.forks
    elif blocks:
        # A last convolution may follow the blocks. In a transformer, what follows is only a norm.
        last = found.main[-1]
        is_new = last != blocks[-1] and not _is_within(blocks[-1].name, last)
        if is_new and not last.grid.of_tokens:
            blocks.append(last)
    elif runner.traits.located:
        # Evidence may lie away from the place that is asked about, which only early layers show.
        # The last convolution is left out, since it may be the answer itself.
        convolutions = [x for x in found.main if convolves(runner.original.get_submodule(x.name))]
        blocks = convolutions[:-1] or found.main[:1]
    else:  # A plain stack of layers has a block for each grid size.
        blocks = list({x.grid.sides: x for x in found.main}.values())
    blocks = [block for block in blocks if block not in found.scrambled]
    first_on_grid = {block.grid: block for block in reversed(blocks)}
    scrambled = [grid for grid, x in first_on_grid.items() if not in_row_order(runner, like, x)]
    return [block for block in blocks if block.grid not in scrambled]


def _residual_blocks(found: Survey) -> list[Layer]:
    """The innermost main layers that have a branch inside: a layer that some gradient bypasses."""
    side = {x.name for x in found.usable.values()} - {x.name for x in found.main}
    branching = [x for x in found.main if any(_is_within(name, x) for name in side)]
    return [x for x in branching if not any(_is_within(other.name, x) for other in branching)]


def _is_within(name: str, layer: Layer) -> bool:
    return name.startswith(f"{layer.name}.")
