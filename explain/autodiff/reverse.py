"""The one place that asks torch for a gradient."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradsight.explain.autodiff.batch_norm import matching_layouts


def pull_back(
    outputs: Sequence[Tensor],
    sources: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    *,
    create_graph: bool = False,
    retain_graph: bool = True,
) -> list[Tensor]:
    """`cotangentsᵀ · J` for each source, and zeros for one that the outputs do not depend on.

    Nothing is added to any `.grad`, and the backward pass goes no deeper than the sources.
    """
    live = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    wanted = [source for source in sources if source.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(wanted)
    if live and wanted:
        ends = [output for output, _ in live]
        with matching_layouts(graph_of([end for end in ends if end.is_cpu])):
            found = torch.autograd.grad(
                ends,
                wanted,
                [cotangent for _, cotangent in live],
                create_graph=create_graph,
                retain_graph=retain_graph or create_graph,
                allow_unused=True,
            )
    by_source = dict(zip(map(id, wanted), found, strict=True))
    return [
        torch.zeros_like(source) if (gradient := by_source.get(id(source))) is None else gradient
        for source in sources
    ]


def graph_of(outputs: Sequence[Tensor]) -> Iterator[Node]:
    """Every autograd node behind `outputs`, each after all the nodes that feed it."""
    return nodes_behind([output.grad_fn for output in outputs if output.grad_fn is not None])


def depend_on(outputs: Sequence[Tensor], leaf: Tensor) -> bool:
    """Whether autograd has recorded a path from `leaf` to any of `outputs`."""
    return any(getattr(node, "variable", None) is leaf for node in graph_of(outputs))


def nodes_behind(last: Sequence[Node]) -> Iterator[Node]:
    """These nodes and all that feed them, in the order of `graph_of`."""
    seen: set[Node] = set()
    stack = [(node, False) for node in last]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((parent, False) for parent, _ in node.next_functions if parent is not None)
