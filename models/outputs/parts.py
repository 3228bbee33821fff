"""Which part of a tuple, dict or record of outputs holds the answer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsight.explain.screen.outputs import feeds_a_layer, may_be_scores, output_kind
from gradsight.models.errors import ModelError, some
from gradsight.models.remarks import Remark

CLASSIFIER_OUTPUT = (
    "A classifier returns a row of logits for each image. If this is a detector, a segmenter or an "
    "embedding, set its task (--task)."
)


def parts_of(output: object) -> dict[str, Tensor]:
    """Every tensor in an output, by its position or key. Nested ones are named like "heads.0"."""
    return dict(_named(output, ()))


def choose_part(
    output: object, images: int, asked: str | int | None, labels: int | None
) -> tuple[str, list[Remark]]:
    """The name of the part to explain, and notes on that choice."""
    parts = _some_parts(output)
    if asked is not None:
        return _asked_for(asked, list(parts)), []
    if {"0.boxes", "pred_boxes"} & parts.keys():
        raise ModelError('The network returns boxes. Set task = "detection" (--task detection).')
    if "logits" in parts or len(parts) == 1:
        return "logits" if "logits" in parts else next(iter(parts)), []
    rows = {name: t.reshape(images, -1) for name, t in parts.items() if is_rows(t, images)}
    if not rows:
        shapes = some(f"{name}: {tuple(tensor.shape)}" for name, tensor in parts.items())
        raise ModelError(f"For {images} images the network returns {shapes}. {CLASSIFIER_OUTPUT}")
    rows = _without_repeats(rows)
    # Each test narrows the choice, unless it would leave nothing.
    rows = {n: r for n, r in rows.items() if labels in (r.shape[1], max(r.shape[1], 2))} or rows
    rows = {n: r for n, r in rows.items() if not feeds_a_layer(parts[n], rows.values())} or rows
    rows = {n: r for n, r in rows.items() if may_be_scores(r)} or rows
    first, *others = rows
    if not others:
        return first, [Remark.note(f"The class scores are the network's output {_shown(first)}.")]
    raise _several_heads(rows, example=others[0])


def only_part(
    output: object,
    asked: str | int | None,
    usual: Sequence[str],
    fits: Callable[[Tensor], bool],
    *,
    largest: bool = False,
) -> str:
    """The part that is `asked` for, or has a `usual` name, or is the only one that `fits`.

    With `largest`, parts on a coarser grid are taken for auxiliary outputs, and do not count.
    """
    parts = _some_parts(output)
    if asked is not None:
        return _asked_for(asked, list(parts))
    if named := [name for name in usual if name in parts]:
        return named[0]
    fitting = [name for name in parts if fits(parts[name])]
    if largest and fitting:
        finest = max(parts[name].shape[-2:].numel() for name in fitting)
        fitting = [name for name in fitting if parts[name].shape[-2:].numel() == finest]
    if len(fitting) > 1:
        raise _several_heads({name: parts[name] for name in fitting}, example=fitting[0])
    return next(iter(fitting or parts))


def is_rows(tensor: Tensor, images: int) -> bool:
    """Whether `tensor` is (N,) or (N, K), apart from trailing axes of length 1."""
    return (
        tensor.is_floating_point()
        and tensor.shape[:1] == (images,)
        and 0 < tensor.numel() == tensor.shape[:2].numel()
    )


def wrong_output(values: Tensor, expected: str) -> ModelError:
    """Make the refusal of a trial's output. `expected` says what the task needs."""
    shape = tuple(values.shape)
    return ModelError(f"The network gave {values.dtype} of shape {shape} for 2 images. {expected}")


def _some_parts(output: object) -> dict[str, Tensor]:
    if not (parts := parts_of(output)):
        raise ModelError(f"The network returns a {type(output).__name__} that holds no tensor.")
    return parts


def _several_heads(heads: Mapping[str, Tensor], example: str) -> ModelError:
    choices = some(f"{_shown(name)} ({head[0].numel()} values)" for name, head in heads.items())
    return ModelError(
        f"The network has several heads: {choices}. Choose one with a manifest line such as "
        f"output = {_shown(example)}."
    )


def _named(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(path), value
        return
    children: Iterable[tuple[object, object]] = ()
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, tuple | list):
        children = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif hasattr(value, "logits"):
        children = [("logits", value.logits)]
    elif not path:
        children = getattr(value, "__dict__", {}).items()
    for key, child in children:
        yield from _named(child, (*path, str(key)))


def _asked_for(asked: str | int, names: list[str]) -> str:
    if str(asked) in names:
        return str(asked)
    outer = list(dict.fromkeys(name.partition(".")[0] for name in names))
    if isinstance(asked, int) and -len(outer) <= asked < len(outer) and outer[asked] in names:
        return outer[asked]
    advice = "Leave it out" if names == [""] else f"Make it one of {some(map(_shown, names))}"
    raise ModelError(f"The output is {asked!r}, but the network returns no such part. {advice}.")


def _without_repeats(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop a part that is a copy of an earlier one, or the activation of another."""
    kept: dict[str, Tensor] = {}
    for name, row in rows.items():
        others = [other for other in rows.values() if other.shape == row.shape and other is not row]
        activated = output_kind(row) != "logits" and any(
            output_kind(other) == "logits" and _activates(other, row) for other in others
        )
        if not activated and not any(torch.equal(row, earlier) for earlier in kept.values()):
            kept[name] = row
    return kept


def _activates(logits: Tensor, row: Tensor) -> bool:
    forms = (logits.softmax(1), logits.sigmoid())
    candidates = (*forms, *(form.log() for form in forms))
    return any(torch.allclose(each.to(row), row, rtol=1e-3, atol=1e-6) for each in candidates)


def _shown(name: str) -> str:
    """As a manifest would have it."""
    return name if name.isdecimal() else f'"{name}"'
