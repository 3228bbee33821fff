"""A net.py and a manifest to begin from, for a checkpoint whose network needs code.

Layers come from the shapes of the weights, from a pickle's record, and from the architecture that
was named, where a part of it fits. All that a file cannot tell is a call of `todo`, which raises.
"""

import ast
import json
import keyword
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from textwrap import indent

from torch import Tensor, nn

from gradsight.models.files.formats import Checkpoint, SavedLayer
from gradsight.models.files.formats.records import read_layer
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.matching import STATE_KEYS, is_counter, is_under, plain_name, shapes_of
from gradsight.models.files.weights import is_training_only
from gradsight.models.networks import architectures, recorded
from gradsight.models.networks.architectures import libraries
from gradsight.models.networks.filling import ordinary
from gradsight.models.networks.recorded import kinds

_LONGEST = 80  # lines of net.py
_TODO = """def todo(what):
    raise NotImplementedError(f"replace this todo() in net.py: {what}")"""
_OWN_CODE = """def build():
    return todo("the network, made as the training code makes it; that code may be imported")"""


def starter(path: Path, checkpoint: Checkpoint, manifest: Manifest) -> str | None:
    """The text of both files. None where all that may be lacking is the architecture's name."""
    tensors = ordinary(checkpoint.tensors)
    prefix, tree = recorded.largest(checkpoint, manifest.selection) or _tree(tensors, manifest)
    family = (manifest.arch or "").partition(":")[0]
    stock, call = architectures.as_source(manifest, tensors, tree)
    body = _Source(stock).definitions(tree, call)
    too_long = body.count("\n") > _LONGEST
    if manifest.arch is None and (too_long or libraries.family_of(tree.kind)):
        return None
    if too_long or "todo(" not in body:
        body = _OWN_CODE
    imports = ["import torch"] if "torch.zeros" in body else []
    if "stock = " in body:
        imports.append(f"import {family}")
    lines = [
        "# ---- net.py: replace each todo(...) ----",
        "\n\n\n".join(["\n".join([*imports, "from torch import nn"]), _TODO, body]),
        "",
        "# ---- model.toml: save it beside net.py, and give it as the model ----",
        f"checkpoint = {json.dumps(path.absolute().as_posix(), ensure_ascii=False)}",
        'arch = "net.py:build"',
        *([f"weights = {json.dumps(prefix.rstrip('.'))}"] if prefix else []),
        "",
        "[input]  # All four are required. Give the values that training used.",
        "# size = [224, 224]",
        "# mean = [0.485, 0.456, 0.406]",
        "# std = [0.229, 0.224, 0.225]",
        '# resize = "crop"',
    ]
    return "\n".join(lines)


def _tree(tensors: Mapping[str, Tensor], manifest: Manifest) -> tuple[str, SavedLayer]:
    """The prefix of a state dict's weights, and the tree of layers that their names spell."""
    chosen = manifest.weights
    prefix = f"{chosen.rstrip('.')}." if chosen else ""
    names = [key for key in tensors if is_under(key, prefix) and not is_counter(key)]
    while names := [key for key in names if not is_training_only(key.removeprefix(prefix))]:
        levels = Counter(key.removeprefix(prefix).partition(".")[0] for key in names)
        # Step into a container of weights, but not into a layer `model` that has others beside it.
        level = next((key for key in STATE_KEYS if key in levels), next(iter(levels)))
        beside = [key for key in names if not is_under(key, prefix + level)]
        if (level not in STATE_KEYS and plain_name(level)) or any(
            key.endswith(".weight") for key in beside
        ):
            break
        prefix += f"{level}."
        names = [key for key in names if key.startswith(prefix)]
    root = SavedLayer()
    for key in names:
        *levels_above, tensor = plain_name(key.removeprefix(prefix)).split(".")
        layer = root
        for level in levels_above:
            layer = layer.children.setdefault(level, SavedLayer()) or layer
        layer.tensors[tensor] = tensors[key]
    return prefix, root


def _shapes(layer: SavedLayer) -> set[tuple[str, tuple[int, ...]]]:
    return shapes_of(dict(layer.named_tensors()))


def _children(layer: SavedLayer) -> dict[str, SavedLayer]:
    return {name: child for name, child in layer.children.items() if child}


def _attribute(owner: str, name: str) -> str:
    if name.isdecimal():
        return f"{owner}[{name}]"
    plain = name.isidentifier() and not keyword.iskeyword(name)
    return f"{owner}.{name}" if plain else f"{owner}._modules[{name!r}]"


def _indented(lines: list[str]) -> list[str]:
    return [indent(text, "    ") for text in lines]


def _todo(what: str) -> str:
    return f"todo({json.dumps(what)})"


class _Source:
    """Writes the code for a tree of layers."""

    def __init__(self, stock: nn.Module | None) -> None:
        self._stock = read_layer(stock) if stock else SavedLayer()
        self._unused = {n: c for n, c in _children(self._stock).items() if _shapes(c)}
        self._classes: dict[str, str] = {}
        self._patches: list[str] = []
        self._after_convolution = True

    def definitions(self, tree: SavedLayer, call: str) -> str:
        network = self._expression(tree, "Net")
        first = [f"stock = {call}"] if "stock" in network else []
        lines = [*first, *self._patches, f"return {network}"]
        return "\n\n\n".join(
            [*self._classes.values(), "\n".join(["def build():", *_indented(lines)])]
        )

    def _expression(self, layer: SavedLayer, name: str) -> str:
        while kinds.is_wrapper(layer) and _children(layer):
            layer = next(iter(_children(layer).values()))
        if self._is_mostly_stock(layer):
            self._unused = {}
            self._patch("stock", layer, self._stock)
            return "stock"
        for own, part in self._unused.items():
            if _fits(layer, part):
                del self._unused[own]
                return _attribute("stock", own)
        if not layer.children and (leaf := self._leaf(layer)):
            return leaf
        numbered = all(map(str.isdecimal, layer.children)) and layer.children and not layer.tensors
        if numbered and layer.kind in ("", "torch.nn.modules.container.Sequential"):
            return self._sequential(layer, name)
        if libraries.family_of(layer.kind) is None and kinds.library(layer.kind):
            return _todo(f"a {layer.kind}, as the training code made it")
        return self._own_class(layer, name)

    def _is_mostly_stock(self, layer: SavedLayer) -> bool:
        return (
            bool(self._unused)
            and (not layer.kind or kinds.same_code(layer.kind, self._stock.kind))
            and layer.children.keys() <= self._stock.children.keys()
            and 2 * len(_shapes(layer) & _shapes(self._stock)) > len(_shapes(self._stock))
        )

    def _patch(self, owner: str, layer: SavedLayer, stock: SavedLayer) -> None:
        """Replace the parts of the stock network that differ from `layer`."""
        for name, part in _children(stock).items():
            child, place = layer.children.get(name), _attribute(owner, name)
            if child is None:
                if _shapes(part):
                    gap = _todo("the layer without weights that took its place, as nn.Identity()")
                    self._patches.append(f"{place} = {gap}")
            elif _fits(child, part):
                continue
            elif (
                child.children.keys() <= part.children.keys()
                and _shapes(child) & _shapes(part)
                and (not child.kind or kinds.same_code(child.kind, part.kind))
            ):
                self._patch(place, child, part)
            else:
                self._after_convolution = False
                self._patches.append(f"{place} = {self._expression(child, name)}")

    def _leaf(self, layer: SavedLayer) -> str | None:
        if layer.kind:
            return _constructor(layer)
        parts, shape = layer.tensors.keys(), list(getattr(layer.tensors.get("weight"), "shape", []))
        bias = "" if "bias" in parts else ", bias=False"
        if len(shape) == 2 and parts <= {"weight", "bias"}:
            self._after_convolution = False
            return f"nn.Linear({shape[1]}, {shape[0]}{bias})"
        if len(shape) == 4 and parts <= {"weight", "bias"}:
            self._after_convolution = True
            gap = _todo("dict(stride=, padding=); if it has groups, multiply the inputs by them")
            return f"nn.Conv2d({shape[1]}, {shape[0]}, {tuple(shape[2:])}{bias}, **{gap})"
        if len(shape) == 1 and "running_mean" in parts:
            return f"nn.BatchNorm{2 if self._after_convolution else 1}d({shape[0]})"
        if parts <= {"weight", "bias"} and shape:
            return _todo(f"a layer, such as a norm, whose weight has the shape {tuple(shape)}")
        return None

    def _sequential(self, layer: SavedLayer, name: str) -> str:
        children, items = _children(layer), []
        first_linear = next((t for _, t in layer.named_tensors() if t.ndim > 1), Tensor()).ndim == 2
        self._after_convolution = not first_linear
        for index in range(min(max(map(int, layer.children)), _LONGEST) + 1):
            child = children.get(str(index))
            gap = _todo(f"layer {index}, which has no weights")
            items.append(self._expression(child, f"{name}_{index}") if child else gap)
        if not layer.kind:
            items.append("*" + _todo("a list of any further layers without weights"))
        return "\n".join(["nn.Sequential(", *_indented([f"{item}," for item in items]), ")"])

    def _own_class(self, layer: SavedLayer, name: str) -> str:
        """A class for a module whose forward is unknown, and the call that makes it."""
        lines = ["super().__init__()"]
        for own, tensor in layer.tensors.items():
            if tensor is not None:
                room = f"torch.zeros({tuple(tensor.shape)})"
                lines.append(f"self.register_buffer({own!r}, {room})")
        for own, child in _children(layer).items():
            made = self._expression(child, own)
            plain = own.isidentifier() and not keyword.iskeyword(own)
            lines.append(f"self.{own} = {made}" if plain else f"self.add_module({own!r}, {made})")
        argument = "stock" if any("stock" in line for line in lines) else ""
        title = re.sub(r"\W", "", layer.class_name or name.title().replace("_", ""))
        title = title if title[:1].isupper() and not keyword.iskeyword(title) else f"Part{title}"
        body = ["def forward(self, x):", f"    return {_todo(f'the forward of {title}')}"]
        if len(lines) > 1:
            parameters = "self, stock" if argument else "self"
            body = [f"def __init__({parameters}):", *_indented(lines), "", *body]
        text = "(nn.Module):\n" + indent("\n".join(body), "    ")
        while self._classes.setdefault(title, f"class {title}{text}") != f"class {title}{text}":
            title += "_"
        return f"{title}({argument})"


def _fits(layer: SavedLayer, stock: SavedLayer) -> bool:
    """Whether a part of the stock network has the weights, and any recorded classes, of `layer`."""
    if _shapes(layer) != _shapes(stock):
        return False
    own = dict(stock.named_layers())
    return all(
        not part.kind or (name in own and kinds.same_code(part.kind, own[name].kind))
        for name, part in layer.named_layers()
    )


def _constructor(layer: SavedLayer) -> str | None:
    """The call that makes a standard layer.

    Its arguments come from the file and the user will run them, so they must be literals.
    """
    try:
        shown = re.sub(r"padding_mode=(\w+)", r"padding_mode='\1'", repr(recorded.rebuild(layer)))
        match call := ast.parse(shown, mode="eval").body:
            case ast.Call(ast.Name(), arguments, keywords):
                for argument in (*arguments, *(each.value for each in keywords)):
                    ast.literal_eval(argument)
                return f"nn.{ast.unparse(call)}"
    except Exception:  # Settings that make no sense can make a layer's repr raise anything.
        pass
    return None
