"""Merging sums and ReLUs into the product before them, which applies them as it writes."""

from collections import Counter
from collections.abc import Sequence

import torch

from gradsight.explain.accelerate.replay.nodes import Node, in_order, rewritten
from gradsight.explain.accelerate.replay.products import Product

aten = torch.ops.aten


def merged(results: Sequence[Node]) -> list[Node]:
    """`results`, in a graph where a product that has one reader does that reader's work too."""
    nodes = in_order(results)
    readers = Counter([*results, *(read for node in nodes for read in node.reads)])
    replacements: dict[Node, Node] = {}
    for node in nodes:
        for read in node.reads:
            product = replacements.get(read, read)
            if readers[read] == 1 and (both := _joined(product, read, node)):
                replacements[node] = both
                break
    return rewritten(results, replacements=replacements)


def _joined(product: Node, read: Node, reader: Node) -> Node | None:
    """One node for `reader` and for the `product` that gives its input `read`, if there is one."""
    if not isinstance(product.function, Product) or product.is_backward != reader.is_backward:
        return None
    match reader.function, reader.args, product.args:
        case aten.relu.default, _, (x,):
            return reader.computed_by(product.function, x, None, True)
        case aten.relu.default, _, (x, addend):
            return reader.computed_by(product.function, x, addend, True)
        case aten.add.Tensor, (Node() as first, Node() as second), (x,) if not reader.kwargs:
            if (first.shape, first.dtype) == (second.shape, second.dtype):
                return reader.computed_by(product.function, x, second if first is read else first)
    return None
