"""Finding the operations of a recorded pass that needed a rule and got none.

This reads autograd's graph, and so sees what a function mode cannot: TorchScript, and a network's
own `autograd.Function`. It also leaves out whatever the gradient never goes through.
"""

import re
from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import Node

from gradsight.explain.autodiff.reverse import graph_of
from gradsight.explain.rules.operations import names

_UNRULED = "gradsight: no rule"

#: How the names of linear operations start. Products are among them, because the rules have dealt
#: with every product that has two live factors.
LINEAR = tuple(
    names(
        "accumulate_grad adaptive_avg_pool add affine_grid alias as_strided avg_pool baddbmm bmm "
        "cat channel_shuffle clone col2im constant_pad conv copy cudnn_batch_norm cumsum diag div "
        "dot embedding expand fft fill fixed_product flip gather grid_sampler im2col index "
        "linalg_cross "
        "masked_fill masked_scatter masked_select max_unpool mean miopen_batch_norm mkldnn_conv mm "
        "mul mv narrow native_batch_norm neg permute pixel_shuffle pixel_unshuffle reflection_pad "
        "repeat replaced replication_pad reshape roll rot90 rsub scaled_dot_product scatter select "
        "slice slow_conv split squeeze stack sub sum take to_copy trace transpose tril triu unbind "
        "unfold unsafe_ unsqueeze upsample view where zero "
        "roialign torchvision_roi_align"  # Its name in older torchvision, and in newer.
    )
)


def mark_unruled(result: Tensor, name: str) -> Tensor:
    """Have `result` reported under `name`, where its autograd node alone would pass for linear."""
    if result.grad_fn is not None:
        _notes(result.grad_fn)[_UNRULED] = name
    return result


def unruled(logits: Tensor, harmless: Sequence[str]) -> list[str]:
    """The operations behind `logits` whose names start like none of `harmless`."""
    found = set()
    for node in graph_of([logits]):
        name = _operation(node)
        if _UNRULED in _notes(node):
            found.add(_notes(node)[_UNRULED])
        elif name != "t" and not _snake_case(name).startswith(tuple(harmless)):
            found.add(name)
    return sorted(found)


def _operation(node: Node) -> str:
    """torch's name for a built-in operation, or the class name of a custom one."""
    name = node.name().rpartition("::")[2].lstrip("_")
    if built_in := re.fullmatch(r"(\w+)Backward\d+", name):
        return _snake_case(built_in[1])
    return name.removesuffix("Backward").removeprefix("GeneratedBackwardFor_")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _notes(node: Node) -> dict[str, str]:
    notes: dict[str, str] = node.metadata  # type: ignore[assignment]  # The stub makes it a method.
    return notes
