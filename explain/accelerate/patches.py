"""Logits of copies that differ from one image in a small window, as occlusion's do.

A convolution's output then differs from the image's own only around that window. So each layer
computes that patch alone, until the patch has grown to most of the layer. It is exact, where
bfloat16 would drown the small differences that occlusion measures.
"""

import logging
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradsight.explain.accelerate.replay.merging import merged
from gradsight.explain.accelerate.replay.nodes import Node, in_order, mapped, rewritten
from gradsight.explain.accelerate.replay.passes import Pass, record
from gradsight.explain.accelerate.replay.products import Convolution, Pair, Product, Products
from gradsight.explain.accelerate.replay.simplifying import simplified
from gradsight.explain.autodiff.class_gradients import logits_of
from gradsight.explain.backend.devices import is_out_of_memory
from gradsight.explain.backend.runner import class_logits
from gradsight.explain.state import exact_step

logger = logging.getLogger("gradsight")
aten = torch.ops.aten

_LARGEST_PATCH = 0.7  # Of a layer's area. Cutting a larger one out costs what it saves.
_MOST_WORK = 0.8  # Of the multiplications of whole passes.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class _Area:
    """A rectangle of one size for all copies, with its own top left corner in each."""

    corners: list[Pair]
    size: Pair

    @classmethod
    def around(cls, starts: Tensor, stops: Tensor, within: Sequence[int]) -> "_Area":
        """The least area in a layer of the size `within` that holds each (N, 2) start and stop."""
        limits = torch.tensor(within)
        starts, stops = starts.clamp(min=0), stops.minimum(limits)
        size = (stops - starts).amax(0).clamp(min=1)
        return cls(starts.minimum(limits - size).tolist(), (int(size[0]), int(size[1])))

    @property
    def starts(self) -> Tensor:
        return torch.tensor(self.corners)

    @property
    def stops(self) -> Tensor:
        return self.starts + torch.tensor(self.size)


@dataclass(frozen=True)
class _Patched:
    """A layer's output for N copies: `values` within `area`, and the image's own elsewhere."""

    clean: Tensor  #: (1, C, H, W).
    area: _Area
    values: Tensor  #: (N, C, h, w).

    def cut(self, area: _Area, padding: float = 0) -> Tensor:
        """The copies' values in another area, which may reach past the layer's edge."""
        if area == self.area:
            return self.values
        count, channels = self.values.shape[:2]
        cuts = self.values.new_full((count, *area.size, channels), padding).movedim(3, 1)
        for cut, values, (top, left), (y, x) in zip(
            cuts, self.values, area.corners, self.area.corners, strict=True
        ):
            _paste(cut, self.clean[0], -top, -left)
            _paste(cut, values, y - top, x - left)
        return cuts

    def whole(self) -> Tensor:
        height, width = self.clean.shape[2:]
        return self.cut(_Area([(0, 0)] * len(self.values), (height, width)))


def _paste(canvas: Tensor, piece: Tensor, top: int, left: int) -> None:
    """Copy the part of a (C, h, w) piece that falls on the canvas."""
    bottom = min(top + piece.shape[1], canvas.shape[1])
    right = min(left + piece.shape[2], canvas.shape[2])
    y, x = max(top, 0), max(left, 0)
    if y < bottom and x < right:
        canvas[:, y:bottom, x:right] = piece[:, y - top : bottom - top, x - left : right - left]


@dataclass(frozen=True)
class _Window:
    """An operation that slides a window over its first argument. Any others are added to that."""

    unpadded: Callable[..., Tensor]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    fill: float = 0


class PatchGraph:
    """A network's forward pass for one shape of batch, in a form that can run on patches."""

    def __init__(self, network: nn.Module, like: Tensor, products: Products) -> None:
        recorded = record(lambda x: Pass(logits_of(network(x[0])), [], lambda _: []), [like])
        simplify = partial(simplified, products=products, images=len(like))
        (self._result,) = merged(rewritten([recorded.results[0][0]], simplify))
        (self._input,), self._nodes = recorded.inputs, in_order([self._result])
        self._last_readers = {read: node for node in self._nodes for read in node.reads}
        self._windows = {node: _window_of(node, products) for node in self._nodes}

    def __call__(
        self, image: Tensor, copies: Tensor, clean: dict[Node, Tensor]
    ) -> tuple[Tensor, float]:
        """The copies' logits, and the share of a whole pass's multiplications that they took.

        `clean` keeps the image's own outputs, for further calls on it.
        """
        area = _changed_area(image, copies)
        cuts = [
            each[:, y : y + area.size[0], x : x + area.size[1]]
            for each, (y, x) in zip(copies, area.corners, strict=True)
        ]
        values: dict[Node, Any] = {self._input: _Patched(image[None], area, torch.stack(cuts))}
        done = whole = 0.0

        def full(arg: Any) -> Any:
            if isinstance(arg, Node) and isinstance(values[arg], _Patched):
                values[arg] = values[arg].whole()
            return values[arg] if isinstance(arg, Node) else arg

        for node in self._nodes:
            if node.function is None:
                continue
            patched = self._on_patches(node, values, clean)
            values[node] = patched or node.function(*mapped(full, node.args), **node.kwargs)
            if isinstance(node.function, Product):
                each = node.function.weight[0].numel()
                whole += each * torch.Size(node.shape).numel()
                done += each * (patched.values if patched else values[node]).numel()
            for read in node.reads:
                if self._last_readers[read] is node:
                    values.pop(read, None)
        return full(self._result), done / whole if whole else 1.0

    def _on_patches(
        self, node: Node, values: dict[Node, Any], clean: dict[Node, Tensor]
    ) -> _Patched | None:
        """Run one node on its inputs' patches, or return None if it needs the whole inputs."""
        assert node.function is not None
        inputs, window = [values[read] for read in node.reads], self._windows[node]
        if not all(isinstance(each, _Patched) for each in inputs):
            return None
        if node.function is operator.getitem and node.args[1] == 0:  # A pooling's values.
            patched: _Patched = inputs[0]
            return patched
        if not (window or _is_pointwise(node)):
            return None
        if node not in clean:
            args = mapped(lambda x: values[x].clean if isinstance(x, Node) else x, node.args)
            output = node.function(*args, **node.kwargs)
            clean[node] = output if isinstance(output, Tensor) else output[0]
        starts, stops = [x.area.starts for x in inputs], [x.area.stops for x in inputs]
        if window:
            kernel, stride, padding = map(
                torch.tensor, (window.kernel, window.stride, window.padding)
            )
            starts[0] = (starts[0] + padding - kernel) // stride + 1
            stops[0] = (stops[0] + padding - 1) // stride + 1
        size = clean[node].shape[2:]
        area = _Area.around(torch.stack(starts).amin(0), torch.stack(stops).amax(0), size)
        is_large = area.size[0] * area.size[1] > _LARGEST_PATCH * size.numel()
        if is_large and isinstance(node.function, Convolution):
            return None
        rest = node.args[1:] if window else node.args
        others = mapped(lambda x: values[x].cut(area) if isinstance(x, Node) else x, rest)
        if not window:
            return _Patched(clean[node], area, node.function(*others, **node.kwargs))
        height, width = ((torch.tensor(area.size) - 1) * stride + kernel).tolist()
        read = _Area((area.starts * stride - padding).tolist(), (height, width))
        found = window.unpadded(inputs[0].cut(read, window.fill), *others)
        return _Patched(clean[node], area, found)


def _changed_area(image: Tensor, copies: Tensor) -> _Area:
    differs = (copies - image).abs_().amax(1) != 0
    lines = differs.any(2).byte(), differs.any(1).byte()
    starts = torch.stack([line.argmax(1) for line in lines], dim=1)
    stops = torch.stack([line.shape[1] - line.flip(1).argmax(1) for line in lines], dim=1)
    is_changed = lines[0].any(1, keepdim=True).bool()
    return _Area.around(starts, torch.where(is_changed, stops, 0), image.shape[1:])


def _window_of(node: Node, products: Products) -> _Window | None:
    match node.function, node.args:
        case Convolution() as own, _:
            geometry = own.stride, 0, own.dilation, own.groups
            kernel = [own.dilation[i] * (own.weight.shape[2 + i] - 1) + 1 for i in (0, 1)]
            unpadded = products.convolution(own.weight, own.bias, *geometry)
            return _Window(unpadded, kernel, own.stride, own.padding)
        case aten.max_pool2d_with_indices.default, (_, [_, _] as kernel, [_, _] as stride, *rest):
            if len(rest) <= 1:  # It has no dilation, and does not round its size up.

                def pool(x: Tensor, *_: object) -> Tensor:
                    return F.max_pool2d(x, kernel, stride)

                return _Window(pool, kernel, stride, rest[0] if rest else (0, 0), -torch.inf)
    return None


def _is_pointwise(node: Node) -> bool:
    """Whether it treats every pixel alike, and each on its own."""
    is_tagged = torch.Tag.pointwise in getattr(node.function, "tags", ())
    constants = [arg for arg in node.args if isinstance(arg, Tensor)]
    return (
        is_tagged
        and all(read.shape == node.shape for read in node.reads)
        and all(each.shape[-2:].numel() == 1 for each in constants)
    )


class PatchGraphs:
    """A classifier's graphs for each shape of batch. Each is checked against a whole pass."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._products = network, Products()
        self._graphs: dict[torch.Size, PatchGraph | None] = {}

    def near(self, image: Tensor, whole: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """A function that gives the same logits as `whole`, for copies of this (C, H, W) image."""
        clean: dict[Node, Tensor] = {}
        saves_work = True

        def logits(copies: Tensor) -> Tensor:
            nonlocal saves_work
            if saves_work and copies.shape not in self._graphs:
                self._graphs[copies.shape] = self._checked(image, copies, whole(copies))
            if not saves_work or (graph := self._graphs[copies.shape]) is None:
                return whole(copies)
            with exact_step(), torch.no_grad():
                found, work = graph(image, copies, clean)
            saves_work = work <= _MOST_WORK
            return class_logits(found, len(copies))

        return logits

    def _checked(self, image: Tensor, copies: Tensor, true: Tensor) -> PatchGraph | None:
        with exact_step(), torch.no_grad():
            try:
                graph = PatchGraph(self._network, copies, self._products)
                found = class_logits(graph(image, copies, {})[0], len(copies))
            except Exception as error:  # This runs the user's network, so any type is possible.
                if is_out_of_memory(error):
                    raise
                logger.info("Running whole passes in place of patches: %s", error)
                return None
        return graph if torch.dist(found, true) <= _ROUNDING * true.norm() else None
