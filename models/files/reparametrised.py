"""Compute the weights that pruning, weight norm and spectral norm keep as several tensors."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from gradsight.models.errors import ModelError, some
from gradsight.models.files.matching import is_optimizer_state, plain_name
from gradsight.models.remarks import Remark


def _pruned(original: Tensor, mask: Tensor) -> Tensor | None:
    return original * mask if original.shape == mask.shape else None


def _weight_norm(direction: Tensor, length: Tensor) -> Tensor | None:
    """`length` has size 1 along the dimensions that the norm is taken over."""
    sizes = length.shape or (1,) * direction.ndim
    kept = [dim for dim, size in enumerate(sizes) if size > 1]
    if len(sizes) != direction.ndim or len(kept) > 1:
        return None
    if kept and sizes[kept[0]] != direction.shape[kept[0]]:
        return None
    return direction * (length / torch.norm_except_dim(direction, 2, kept[0] if kept else -1))


def _spectral_norm(original: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    """Evaluation takes no step of the power iteration, so the saved vectors give the norm."""
    if original.ndim < 2 or (*left.shape, *right.shape) != original.flatten(1).shape:
        return None
    return original / torch.dot(left, original.flatten(1) @ right)


_NEW = "parametrizations.{}"
# For each form: what it is, the names that stand for a tensor called {}, and how they combine.
_FORMS: list[tuple[str, tuple[str, ...], Callable[..., Tensor | None]]] = [
    ("pruning", ("{}_orig", "{}_mask"), _pruned),
    ("weight norm", ("{}_v", "{}_g"), _weight_norm),
    ("weight norm", (f"{_NEW}.original1", f"{_NEW}.original0"), _weight_norm),
    ("spectral norm", ("{}_orig", "{}_u", "{}_v"), _spectral_norm),
    ("spectral norm", (f"{_NEW}.original", f"{_NEW}.0._u", f"{_NEW}.0._v"), _spectral_norm),
]
_TENSOR_NAMES = ("weight", "bias", "in_proj_weight")


def is_folded_hook(name: str) -> bool:
    """Whether a hook only computes a weight, in one of the ways that `fold` knows."""
    module = name.rpartition(".")[0].removeprefix("torch.nn.utils.")
    return module in ("prune", "weight_norm", "spectral_norm")


def fold(
    tensors: Mapping[str, Tensor], wanted: Collection[str] = ()
) -> tuple[dict[str, Tensor], list[Remark]]:
    """`tensors` with each such group replaced by its weight, and notes on what was done.

    A group stays as it is if the network has those very names, which are in `wanted`.
    """
    result, folded = dict(tensors), dict[str, list[str]]()
    own = set(map(plain_name, wanted))
    for what, patterns, combine in _FORMS:
        for name in _TENSOR_NAMES:
            ends = [pattern.format(name) for pattern in patterns]
            firsts = [key for key in result if f".{key}".endswith(f".{ends[0]}")]
            for layer in (key.removesuffix(ends[0]) for key in firsts):
                keys = [layer + end for end in ends]
                if not result.keys() >= set(keys) or _ends_in_one_of(keys[0], own):
                    continue
                if (weight := combine(*(result[key].float() for key in keys))) is not None:
                    result = _replaced(result, keys, layer + name, weight)
                    folded.setdefault(what, []).append(layer + name)
    return result, [
        Remark.note(f"Applied the {what} of {some(names, 3)}.") for what, names in folded.items()
    ]


def refuse_unknown(tensors: Collection[str], wanted: Collection[str]) -> None:
    """Raise for a parametrization that neither `fold` nor the network itself computes."""
    own = set(map(plain_name, wanted))
    if unknown := [
        key
        for key in tensors
        if ".parametrizations." in f".{key}"
        and not (is_optimizer_state(key) or _ends_in_one_of(key, own))
    ]:
        raise ModelError(
            f"A weight is computed by a parametrization whose code the file does not hold "
            f"({some(unknown, 2)}). Call remove_parametrizations before saving, or register it "
            "in a net.py."
        )


def _ends_in_one_of(key: str, names: Collection[str]) -> bool:
    levels = plain_name(key).split(".")
    return any(".".join(levels[start:]) in names for start in range(len(levels)))


def _replaced(
    tensors: dict[str, Tensor], keys: list[str], name: str, weight: Tensor
) -> dict[str, Tensor]:
    """The weight takes its group's place, since the order of the names is that of the layers."""
    return {
        name if key in keys else key: weight if key in keys else value
        for key, value in tensors.items()
        if key != name
    }
