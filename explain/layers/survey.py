"""One run of a network on noise, to learn which layers a class activation map can use."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradsight.explain.autodiff.class_gradients import logits_of
from gradsight.explain.autodiff.reverse import depend_on, graph_of, pull_back
from gradsight.explain.axes import is_volume
from gradsight.explain.backend.runner import Runner
from gradsight.explain.eager import ThroughNoGrad
from gradsight.explain.errors import NotApplicableError, SettingError
from gradsight.explain.layers.grids import GridReader
from gradsight.explain.layers.layer import Grid, Layer, main_tensor, with_main_tensor
from gradsight.explain.layers.order import TokenPlaces, follows_patches
from gradsight.explain.layers.outputs import capturing
from gradsight.explain.state import evaluating, hooked, recording

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True)
class Survey:
    """The layers of a network that a class activation map can use.

    `usable` layers have a grid and a gradient on it. `main` layers are usable, and every path from
    the image to the logits, or to an encoder's end, goes through them. `dead` layers have a grid
    but no gradient on it.
    """

    usable: dict[str, Layer]
    main: list[Layer]
    dead: set[str]
    scripted: bool  # Whether some layers are hidden in TorchScript.
    # Whether the last main layer comes before the coarsest grid, because the network branches.
    early: bool
    # Tokens that carry all of the gradient, read at the input of a module that some of it bypasses.
    forks: list[Layer]
    scrambled: set[Layer]  # Layers and forks whose tokens are known not to be in row order.

    def find(self, name: str | None) -> Layer:
        if name is None and self.main:
            return self.main[-1]
        if name in self.usable:
            return self.usable[name]
        if name is None:
            problem = "no one layer with a spatial grid carries all of this network's gradient"
        elif name in self.dead:
            problem = f"layer {name!r} has no gradient on its grid, so its map would be empty"
        else:
            problem = f"layer {name!r} does not run, or its output has no spatial grid"
        if self.scripted:
            problem += " (layers inside TorchScript cannot be read)"
        names = list(dict.fromkeys(layer.name for layer in self.main)) or list(self.usable)
        advice = f"set layer to one of {', '.join(names[-8:])}" if names else "use gradient instead"
        raise NotApplicableError(f"{problem}; {advice}")


def full_name(runner: Runner, name: str) -> str:
    """The layer's name, with the levels that training wrappers such as torch.compile have added."""
    names = [known for known, _ in runner.original.named_modules(remove_duplicate=False) if known]
    bare = {_WRAPPERS.sub("", known): known for known in names}
    if name not in names and name not in bare:
        close = difflib.get_close_matches(name[:200], names, n=4)
        outer = [known for known in names if "." not in known][-12:]
        candidates = ", ".join(dict.fromkeys(close + outer))
        raise SettingError(f"unknown layer {name!r}; leave it out, or use one such as {candidates}")
    return name if name in names else bare[name]


def survey(runner: Runner, like: Tensor) -> Survey:
    """The survey for inputs like these. It uses noise, so the choice never depends on an image."""
    return runner.study("survey", like, _survey)


def find_layer(runner: Runner, like: Tensor, name: str | None) -> Layer:
    """The named layer, or else the survey's choice."""
    found = survey(runner, like)
    layer = found.find(name)
    if layer in found.scrambled or (name is not None and not in_row_order(runner, like, layer)):
        raise NotApplicableError(
            f"the tokens of layer {layer.name!r} do not follow the image's patches row by row, so "
            "its map would be scrambled; choose another layer, or use auto"
        )
    return layer


def in_row_order(runner: Runner, like: Tensor, layer: Layer) -> bool:
    """A closer look than the survey's. For a layer of tokens, it costs four passes, once."""
    return not layer.grid.of_tokens or runner.study(
        ("row order", layer), like, lambda whole, x: _in_row_order(whole.original, x, layer)
    )


@dataclass(frozen=True)
class _Call:
    module: nn.Module
    layer: Layer
    source: Node | None  # The autograd node that produced the module's input.
    given: Tensor | None  # That input, if it holds the same tokens as the output.
    output: Tensor
    passed_on: Node | None  # The autograd node of the tensor that the next layer received.


def _survey(runner: Runner, like: Tensor) -> Survey:
    network, generator = runner.original, torch.Generator().manual_seed(0)
    with evaluating(network), recording():
        image = torch.randn(1, *like.shape[1:], generator=generator).to(like).requires_grad_()
        logits, calls = _trace(network, image)
        if runner.further:  # A layer that also runs on a second view is read on the image alone.
            calls = [call for call in calls if depend_on([call.output], image)]
        calls = _with_tokens_located(calls, image)
        cotangent = torch.randn(logits.shape, generator=generator).to(logits)
        gradients = pull_back([logits], [call.output for call in calls], [cotangent])
        # A detector's box branch lies in the graph of its scores, but has no part in them.
        scoring = [call for call, grad in zip(calls, gradients, strict=True) if grad.any()]
        encoded = _encoder_end(scoring or calls, logits) if runner.traits.located else None
        chokepoints = _chokepoints(logits if encoded is None else encoded, image)
        scrambled = _scrambled(calls, chokepoints, image) | _mixed_frames(network, calls, image)
    # A gradient that is zero off the grid too, although a path exists, only means that the noise
    # turned every ReLU after that layer off.
    reached = set(graph_of([logits]))
    live = [
        call
        for call, gradient in zip(calls, gradients, strict=True)
        if call.layer.grid.read(gradient).any()
        or (call.output.grad_fn in reached and not gradient.any())
    ]
    main = [call for call in live if call.output.grad_fn in chokepoints]
    forks: dict[Node | None, Layer] = {}
    for call in live:
        if _forks(call, chokepoints):
            forks.setdefault(call.source, replace(call.layer, at_input=True))
    if main and main[-1].layer.grid.of_tokens:
        # Only the class token leaves a transformer's last block, so the choice falls on its input.
        # The usual layer is the norm that reads it, where tokens have comparable scales.
        norms = (call for call in live if "Norm" in type(call.module).__name__)
        main += [call for call in norms if call.source is main[-1].passed_on][:1]
    early = encoded is None and bool(main) and _cells(main[-1]) > _cells(live[-1])
    last_calls = {call.module: call.layer for call in live}
    named = network.named_modules(remove_duplicate=False)
    usable = {name: last_calls[module] for name, module in named if module in last_calls}
    dead = {call.layer.name for call in calls} - set(usable)
    scripted = any(isinstance(module, torch.jit.ScriptModule) for module in network.modules())
    layers = [call.layer for call in main]
    return Survey(usable, layers, dead, scripted, early, list(forks.values()), scrambled)


def _encoder_end(calls: list[_Call], logits: Tensor) -> Tensor | None:
    """The last of the coarsest outputs from which a decoder or a pyramid builds a finer one.

    Skip connections bypass every layer of such an encoder, and the decoder's last layers only
    repeat the network's answer. So its main layers are taken to be those on the way to this output.
    """
    reached = set(graph_of([logits]))
    calls = [call for call in calls if call.output.grad_fn in reached]
    for place in sorted(range(len(calls)), key=lambda n: (_cells(calls[n]), -n)):
        call = calls[place]
        finer = [later.output for later in calls[place:] if _cells(later) > _cells(call)]
        if finer and call.output.grad_fn in set(graph_of(finer)):
            return call.output
    return None


def _forks(call: _Call, chokepoints: Collection[Node | None]) -> bool:
    """Whether the call starts a branch, as `f` does in `x + f(x)`."""
    bypassed = call.output.grad_fn not in chokepoints
    return call.given is not None and call.source in chokepoints and bypassed


def _scrambled(
    calls: list[_Call], chokepoints: Collection[Node | None], image: Tensor
) -> set[Layer]:
    """The layers of tokens whose grid is wrong from the start, or whose tokens have been moved."""
    found: set[Layer] = set()
    places, moved = TokenPlaces(), False
    is_right: dict[Grid, bool] = {}
    seen: Grid | None = None
    for call in (call for call in calls if call.layer.grid.of_tokens):
        grid, whole = call.layer.grid, []
        if call.given is not None and call.source in chokepoints:
            whole.append(grid.read(call.given))
        if call.output.grad_fn in chokepoints:
            whole.append(grid.read(call.output))
        for cells in whole:
            # The first grid is tested before any block mixes its tokens, where the test is exact.
            first = next(iter(is_right), grid)
            if grid not in is_right and grid.sides == first.sides:
                is_right[grid] = follows_patches(cells, image)
            places.see(cells)
            seen, moved = grid, places.are_scrambled()
        if not is_right.get(grid, True) or (moved and grid == seen):
            found |= {call.layer, replace(call.layer, at_input=True)}
    return found


def _mixed_frames(network: nn.Module, calls: list[_Call], image: Tensor) -> set[Layer]:
    """The layers of frames, unless their rows are each clip's frames in order, clip after clip."""
    of_frames = [call for call in calls if call.layer.grid.layout == "frames"]
    if not of_frames:
        return set()
    first, output, source = of_frames[0].layer, of_frames[0].output, image
    # A network that takes only one clip at a time has no order of clips to get wrong.
    with suppress(RuntimeError, ValueError), capturing(network, [first]) as outputs:
        pair = torch.cat([image, -image]).detach().requires_grad_()
        network(pair.clone())
        output, source = outputs[first], pair
    is_right = follows_patches(first.grid.read(output)[:1], source)
    return set() if is_right else {call.layer for call in of_frames}


def _cells(call: _Call) -> int:
    return call.layer.grid.cells


def _trace(network: nn.Module, image: Tensor) -> tuple[Tensor, list[_Call]]:
    """The logits, and each module call that gave a grid, in the order in which they finished."""
    # A `no_grad` block may hold what autograd refuses to record, such as a write to a weight.
    with suppress(RuntimeError):
        with ThroughNoGrad() as tracking:
            logits, calls = _trace_calls(network, image)
        layers = (replace(call.layer, through_no_grad=tracking.met) for call in calls)
        return logits, [replace(c, layer=layer) for c, layer in zip(calls, layers, strict=True)]
    return _trace_calls(network, image)


def _trace_calls(network: nn.Module, image: Tensor) -> tuple[Tensor, list[_Call]]:
    reader = GridReader(tuple(image.shape[2:]))
    counts: Counter[str] = Counter()
    calls = []

    def note(name: str, module: nn.Module, args: Any, output: Any) -> Any:
        counts[name] += 1
        tensor = main_tensor(output)
        if tensor is None or (grid := reader.grid_of(module, tensor)) is None:
            return None
        given = main_tensor(args)
        source = getattr(given, "grad_fn", None)
        if given is None or not grid.of_tokens or given.shape != tensor.shape:
            given = None
        # A module may return its input, which other modules read too. Cloning it makes the gradient
        # count only the paths that go through this module.
        tensor = tensor.clone()
        passed_on = tensor.clone()
        layer = Layer(name, counts[name] - 1, grid)
        calls.append(_Call(module, layer, source, given, tensor, passed_on.grad_fn))
        return with_main_tensor(output, passed_on)

    modules = [(n, m) for n, m in network.named_modules() if n]
    hookable = [(n, m) for n, m in modules if not isinstance(m, torch.jit.ScriptModule)]
    with hooked({module: partial(note, name) for name, module in hookable}):
        return logits_of(network(image.clone())), calls


def _with_tokens_located(calls: list[_Call], image: Tensor) -> list[_Call]:
    """Mend the grids of a network whose extra tokens come last, or whose frames run fastest."""
    located: dict[Grid, Grid] = {}
    for call in calls:
        if (grid := call.layer.grid).of_tokens and grid not in located:
            options = (grid, replace(grid, first_token=0))
            best = grid
            if grid.first_token:
                best = max(options, key=partial(_locality, call.output, image))
            # Only the first grid comes before any block mixes its tokens, where the test is exact.
            is_first_of_clip = is_volume(image) and not located
            if is_first_of_clip and not follows_patches(best.read(call.output), image):
                turned = replace(best, frames_last=True)
                best = turned if follows_patches(turned.read(call.output), image) else best
            located[grid] = best
    return [
        replace(c, layer=replace(c.layer, grid=located.get(c.layer.grid, c.layer.grid)))
        for c in calls
    ]


def _locality(tokens: Tensor, image: Tensor, grid: Grid) -> float:
    """The share of the top left cell's dependence on the image that lies in that corner."""
    corner = grid.read(tokens).flatten(2)[:, :1, 0]
    (gradient,) = pull_back([corner], [image], [torch.ones_like(corner)])
    own = gradient[:, :, *(slice(math.ceil(side)) for side in grid.cell)]
    return float(own.abs().sum() / (gradient.abs().sum() + 1e-30))


def _in_row_order(network: nn.Module, like: Tensor, layer: Layer) -> bool:
    generator = torch.Generator().manual_seed(0)
    with evaluating(network), recording():
        image = torch.randn(1, *like.shape[1:], generator=generator).to(like).requires_grad_()
        calls = {(c.layer.name, c.layer.call): c for c in _trace(network, image)[1]}
        return follows_patches(layer.grid.read(calls[layer.name, layer.call].output), image)


def _chokepoints(logits: Tensor, image: Tensor) -> Collection[Node | None]:
    """The autograd nodes through which every path from the image to the logits goes."""
    position: dict[Node, int] = {}
    chokepoints: list[Node] = []
    for node in graph_of([logits]):
        parents = [position[parent] for parent, _ in node.next_functions if parent in position]
        if parents or getattr(node, "variable", None) is image:
            # An edge that passes over a node is a way around it.
            while chokepoints and position[chokepoints[-1]] > min(parents):
                chokepoints.pop()
            position[node] = len(position)
            chokepoints.append(node)
    return set(chokepoints)
