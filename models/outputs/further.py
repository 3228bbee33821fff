"""Finding out how a network takes the further inputs that its user has stated."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from gradsight.explain.backend.further import Further, WithInputs, further_of
from gradsight.explain.interceptor import Interceptor
from gradsight.explain.screen.differences import seeded
from gradsight.explain.state import evaluating
from gradsight.models.errors import ModelError, reason, require_known, shorten
from gradsight.models.inputs.further import (
    VIEW,
    FurtherInput,
    NumberKind,
    numbers_in,
    plain_numbers,
)
from gradsight.models.inputs.preprocessing import preprocess
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.outputs.parts import parts_of
from gradsight.models.outputs.trial import Reading, any_weight

_MOST_TRIALS = 256
# Few layers are this wide, so a value that is broadcast along the wrong axis fails the trial.
_TRIAL_IMAGES = 7
_INDEX_TYPES = (torch.int32, torch.int64)
_SAME_NUMBERS = {"to", "_to_copy", "long", "int", "clone", "contiguous", "expand"}
_SAME_NUMBERS |= {"view", "reshape", "squeeze", "unsqueeze", "flatten"}


def check_arguments(network: nn.Module, stated: Mapping[str, Any]) -> None:
    """Raise if `forward` needs an argument that is not stated, or has none of a stated name."""
    if not isinstance(stated, Mapping) or not all(isinstance(name, str) for name in stated):
        raise ModelError('inputs maps names to defaults, as in inputs={"age": 50.0}.')
    if (parameters := _parameters(network)) and parameters[0].name in stated:
        raise ModelError(
            f"{parameters[0].name!r} is forward's first argument, which is given the image. Leave "
            "it out of inputs, or wrap the network in one that takes the image first."
        )
    if parameters and parameters[0].name == "input_ids":
        raise ModelError(
            "The network takes a text first, as CLIP does. Call save_pretrained on it and on its "
            "processor, and give load_model that folder, with prompts to make it a classifier."
        )
    known, needed = _arguments(network)
    for name in stated if known is not None else ():
        if not known:
            raise ModelError(
                f"The network takes only the image, and no {name!r}. Leave inputs out."
            )
        require_known(name, known, "input")
    if missing := [name for name in needed if name not in stated]:
        keywords = ", ".join(f'"{name}": 0.0' for name in missing)
        raise ModelError(
            f"Beside the image, the network needs {', '.join(missing)}. State a default for each, "
            f"as in Model(..., inputs={{{keywords}}}), or as {missing[0]} = 0.0 below [inputs] in "
            f'a manifest. A default is one image\'s number or list, or "{VIEW}" for a second view.'
        )


def with_defaults(
    network: nn.Module, stated: Mapping[str, Any], spec: InputSpec, channels_last: bool | None
) -> tuple[WithInputs, dict[str, FurtherInput]]:
    """Bind the defaults in the first form that the network runs on, and describe each input."""
    forms = [list(_forms(name, default, spec)) for name, default in stated.items()]
    layouts = [False, True] if channels_last is None else [channels_last]
    failures = []
    for chosen, layout in islice(product(product(*forms), layouts), _MOST_TRIALS):
        bound = WithInputs(network, dict(zip(stated, chosen, strict=True)))
        try:
            categories = _tried(bound, spec, Reading(layout))
        except Exception as error:  # The user's code may raise any type.
            failures.append(error)
        else:
            inputs = {
                n: _described(x[0], spec, categories.get(n)) for n, x in bound.further.items()
            }
            return bound, inputs
    shapes = ", ".join(
        f"{name} of shape {(_TRIAL_IMAGES, *each[0].shape[1:])}"
        for name, each in zip(stated, forms, strict=True)
    )
    images = (_TRIAL_IMAGES, spec.channels, *spec.trial_size)
    raise ModelError(
        f"The network cannot take images of shape {images} with {shapes} ({reason(failures[0])}). "
        "Give each default the shape of one image's value, and a whole number for an index."
    ) from failures[0]


def stated_defaults(network: nn.Module, inputs: Mapping[str, FurtherInput]) -> dict[str, Any]:
    """Give a bound network's defaults as a manifest states them."""
    return {
        name: VIEW
        if inputs[name].is_view and not values.any()
        else plain_numbers(values[0].numpy())
        for name, values in further_of(network).items()
    }


def as_further(defaults: Mapping[str, Any], spec: InputSpec) -> Further:
    """Undo `stated_defaults`."""
    return {
        name: _blank(spec) if default == VIEW else torch.tensor([default])
        for name, default in defaults.items()
    }


def _arguments(network: nn.Module) -> tuple[list[str] | None, list[str]]:
    """List the arguments after the image (None if any name will do), and the needed ones."""
    if (names := getattr(network, "further_forms", None)) is not None:  # It is a stored graph.
        return list(names), list(names)
    if not (parameters := _parameters(network)):
        return None, []
    others = parameters[1:]
    named = [each for each in others if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    is_open = any(each.kind == each.VAR_KEYWORD for each in others)
    needed = [each.name for each in named if each.default is each.empty]
    return None if is_open else [each.name for each in named], needed


def _parameters(network: nn.Module) -> list[inspect.Parameter]:
    """List those of a live network's `forward`. A stored graph has its own names for them."""
    if getattr(network, "further_forms", None) is not None:
        return []
    inner = getattr(network, "_orig_mod", network)
    inner = inner.module if isinstance(inner, nn.DataParallel) else inner
    with suppress(TypeError, ValueError):  # TorchScript's `forward` may have no signature.
        return list(inspect.signature(inner.forward).parameters.values())
    return []


def _forms(name: str, default: Any, spec: InputSpec) -> Iterator[Tensor]:
    """Yield each (1, ...) tensor that a default may mean. The network has to pick one.

    `50` may be an age or an index, and one number an image may go as (N,) or as (N, 1).
    """
    if isinstance(default, Image.Image) or (isinstance(default, str) and default == VIEW):
        if spec.varies:
            raise ModelError(f"The view {name} needs a preprocessing that gives one size.")
        yield _blank(spec) if isinstance(default, str) else preprocess(default, spec)[0][None]
        return
    numbers = None if isinstance(default, str) else numbers_in(default)
    if numbers is None or not numbers.size or not np.isfinite(numbers).all():
        raise ModelError(
            f"The default of the input {name} is {shorten(repr(default))}. Make it a finite "
            f'number, a list or a tensor, or "{VIEW}" for a second view.'
        )
    own = torch.as_tensor(default).detach().cpu()
    if own.is_floating_point():
        typed = [own.float()]
    elif own.dtype == torch.bool:
        typed = [own, own.float()]
    else:
        typed = (
            [own.long(), own.float()] if hasattr(default, "dtype") else [own.float(), own.long()]
        )
    yield from (values[None].clone() for values in typed)
    if own.ndim == 0:
        yield from (values.reshape(1, 1).clone() for values in typed)
    elif len(own) == 1:  # It may be a batch of one.
        yield from (values.clone() for values in typed)


def _blank(spec: InputSpec) -> Tensor:
    return torch.zeros(1, spec.channels, *spec.size)


def _tried(bound: WithInputs, spec: InputSpec, reading: Reading) -> dict[str, int]:
    """Run the network, and give the number of categories of each input that is an index."""
    weight, indices = any_weight(bound), _Indices(bound.further)
    sizes = []
    for count in (_TRIAL_IMAGES, 1):
        images = torch.zeros(count, spec.channels, *spec.trial_size).to(weight)
        with evaluating(bound), seeded(weight), torch.no_grad(), indices:
            parts = parts_of(reading.call(bound, images))
        sizes.append({name: part.numel() for name, part in parts.items()})
    if any(sizes[0].get(name) == _TRIAL_IMAGES**2 * size for name, size in sizes[1].items()):
        raise ValueError("its output pairs each image with every other's value")
    return indices.categories


class _Indices(Interceptor):
    """Follows the further inputs through copies and casts, to the embeddings that they index."""

    def __init__(self, further: Further) -> None:
        super().__init__()
        self.categories: dict[str, int] = {}
        # Holding the tensors keeps their ids from being used again.
        self._names = {id(values): (name, values) for name, values in further.items()}

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        operation = getattr(func, "__name__", "").removesuffix(".default")
        call: Any = operation, *args
        match call:
            case ("__getitem__", table, (index,) | index) if self._is_index(index):
                self._note(index, len(table))
            case ("embedding", index, table, *_) if self._is_index(index):
                self._note(index, len(table))
            case ("embedding", table, index, *_) if self._is_index(index):  # As in a graph.
                self._note(index, len(table))
            case ("one_hot", index, *rest) if self._is_index(index):
                if (*rest, *kwargs.values(), -1)[0] > 0:
                    self._note(index, result.shape[-1])
            case (_, first, *_) if operation in _SAME_NUMBERS and id(first) in self._names:
                self._names[id(result)] = self._names[id(first)][0], result
        return result

    def _is_index(self, value: object) -> bool:
        return id(value) in self._names and getattr(value, "dtype", None) in _INDEX_TYPES

    def _note(self, index: Tensor, count: int) -> None:
        self.categories[self._names[id(index)][0]] = count


def _described(default: Tensor, spec: InputSpec, categories: int | None) -> FurtherInput:
    kind: NumberKind = "float" if default.is_floating_point() else "integer"
    if default.dtype == torch.bool:
        kind = "boolean"
    is_view = kind == "float" and not spec.varies and default.shape == (spec.channels, *spec.size)
    shown = None if is_view else plain_numbers(default.numpy())
    return FurtherInput(tuple(default.shape), kind, shown, is_view, categories)
