"""Compare the attributes of a pickled layer with those of a built one."""

import re
from itertools import filterfalse

import torch
from torch import Tensor

from gradsight.models.files.formats.records import Code
from gradsight.models.networks.recorded.kinds import same_code

# Attributes that cannot change what an evaluated network computes: descriptions, switches for
# training and for speed, caches, and the factories that a constructor has already used.
_INERT = re.compile(
    r"(pretrained|default)_cfg|feature_info|num_classes|aux_logits|momentum|device"
    r"|(\w+_)?drop(out)?(_path)?(_rate|_prob|_p)?|stochastic_depth_prob"
    r"|grad(ient)?_checkpointing|memory_efficient|_?fast_norm|\w*_cache|_?norm_layer"
    r"|_flat_weight(s|_refs)"
)
# The same, among the fields of a transformers configuration.
_DESCRIPTIVE = re.compile(
    r"_.*|id2label|label2id|architectures|problem_type|transformers_version|(torch_)?dtype"
)


def is_inert(name: str) -> bool:
    return bool(_INERT.fullmatch(name))


def respelt(name: str, saved: object, built: object) -> bool:
    """Whether two releases of a library differ only in how they describe or run one layer."""
    return name in ("num_features", "head_hidden_size", "fused_attn") or same((saved, saved), built)


def is_data(value: object) -> bool:
    """Whether a described value involves no class or function, and so can be used as it is."""
    if isinstance(value, dict):
        value = list(value.values())
    return all(map(is_data, value)) if isinstance(value, list | tuple) else type(value) is not Code


def same(saved: object, built: object) -> bool:
    match saved, built:
        case Code(name, (_, dict(own))), Code(other, (_, dict(others))) if _is_config(name):
            fields = filterfalse(_DESCRIPTIVE.fullmatch, own.keys() & others.keys())
            return same_code(name, other) and all(same(own[key], others[key]) for key in fields)
        case Code() as a, Code() as b:
            return same_code(a.name, b.name) and same(a.parts, b.parts)
        case Tensor() as a, Tensor() as b:
            # The saved network may have been cast to half precision.
            return a.shape == b.shape and torch.allclose(
                a, b.to(a.dtype), 1e-6, 1e-7, equal_nan=True
            )
        case (Tensor(), _) | (_, Tensor()):
            return False
        case dict() as a, dict() as b:
            return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
        case [*first], [*second]:
            return len(first) == len(second) and all(map(same, first, second))
    return saved == built


def _is_config(name: str) -> bool:
    return name.startswith("transformers.") and name.endswith("Config")
