"""Find a network's tensors among a checkpoint's names, and copy them in.

Nesting and wrappers both add a prefix to the names: Lightning's `state_dict.model.`, DataParallel's
`module.`, a moving average's `model_ema.`. A *copy* is the set of the network's weights found under
one prefix. Tensors are never mixed from two copies.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsight.models.errors import ModelError, some

# Where training scripts keep the weights that they mean to be loaded.
STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network")

# Levels that DataParallel, torch.compile, activation checkpointing and FSDP insert at any depth.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_MINDSPORE_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
    "embedding_table": "weight",
}
# DenseNet's layers were `norm.1` and `conv.2` until torch forbade dots in a layer's name.
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])\.")
# Optimizers save a tensor for each weight, with its shape and under its name.
_OPTIMIZER = re.compile(
    r"(^|\.)(moments?[12]?|momentum\w*|accum\w*|stat|vhat|(adam|lamb)_[mv]|mean_(square|grad)"
    r"|exp_avg\w*|velocity|grads?|gradients|prev|step_size|(\w+_)?opt(im(i[sz]ers?)?)?(_\w+)?)\.",
    re.IGNORECASE,
)
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z]|[0-9])")
_EMA = r"(?:model|net)?ema(?:model|net|weights)?"
_AVERAGE = re.compile(
    rf"(^|[._])({_EMA}|swa|polyak|averaged|avg_model|model_avg|shadow_params)([._]|$)"
    r"|(^|\.)shadow\."
)


@dataclass(frozen=True)
class Copy:
    """The weights under `prefix`. `keys` maps the network's tensor names to the checkpoint's."""

    prefix: str
    keys: dict[str, str]
    missing: list[str]

    @property
    def place(self) -> str:
        """The prefix as a manifest's `weights` spells it."""
        return self.prefix.rstrip(".")

    @property
    def averaged(self) -> int:
        """How many levels of the prefix speak of a moving average; `ema.ema_model.` has two."""
        return sum(bool(re.fullmatch(_EMA, word)) for word in words_in(self.prefix))

    @property
    def substantial(self) -> bool:
        """Whether most weights were found. A few names, such as `conv1.weight`, match by chance."""
        return sum(not is_counter(name) for name in self.keys) > len(self.missing)

    @property
    def conventional(self) -> bool:
        return all(level in (*STATE_KEYS, *_WRAPPERS, "") for level in self.prefix.split("."))


def network_tensors(network: nn.Module) -> dict[str, Tensor]:
    state = network.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def shapes_of(tensors: Mapping[str, Tensor]) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(value.shape)) for name, value in tensors.items() if not is_counter(name)}


def plain_name(name: str) -> str:
    """`name` without the levels that wrappers add, and in today's spelling."""
    unwrapped = ".".join(level for level in name.split(".") if level not in _WRAPPERS)
    return _OLD_DENSENET.sub(r"\1\2.", unwrapped)


def words_in(name: str) -> list[str]:
    """Split a name in snake case or camel case into lower-case words."""
    return re.findall(r"[^\W_]+", _WORD_START.sub("_", name).lower())


def is_under(name: str, prefix: str) -> bool:
    return not prefix or f"{name}.".startswith(prefix.rstrip(".") + ".")


def is_optimizer_state(name: str) -> bool:
    return bool(_OPTIMIZER.search(name))


def is_average(name: str) -> bool:
    return bool(_AVERAGE.search(_WORD_START.sub("_", name).lower()))


def is_counter(name: str) -> bool:
    """Batch norm's step count, which only training reads and many formats lack."""
    return name.endswith("num_batches_tracked")


def find_copies(wanted: Mapping[str, Tensor], keys: Iterable[str]) -> list[Copy]:
    """Every prefix that offers some of `wanted`, most complete first, optimizer state excepted."""
    unwrapped = {plain_name(name): name for name in wanted}
    offers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        levels = key.split(".")
        for depth in range(len(levels)):
            prefix, rest = "".join(f"{level}." for level in levels[:depth]), levels[depth:]
            if (name := ".".join(rest)) in wanted:
                offers[prefix][name] = key
            elif other := _respelled(name, unwrapped):
                offers[prefix].setdefault(other, key)
    # The weights of a wrapped network are found twice: under `module.` and under no prefix. Keep
    # the longer prefix, which is the more informative.
    distinct = {
        frozenset(offer.items()): Copy(prefix, offer, _missing(wanted, offer))
        for prefix, offer in sorted(offers.items())
        if not is_optimizer_state(prefix)
    }
    return sorted(distinct.values(), key=lambda copy: len(copy.missing))


def fullest(copies: list[Copy]) -> list[Copy]:
    """Keep the copies that miss the fewest tensors."""
    fewest = min((len(copy.missing) for copy in copies), default=0)
    return [copy for copy in copies if len(copy.missing) == fewest]


def exact_copy(wanted: Mapping[str, Tensor], keys: Collection[str]) -> Copy:
    """The copy with no prefix and no wrappers. MindSpore's names for batch norm still count."""
    names = {name: name for name in wanted}
    offer = {
        name: key for key in keys if (name := names.get(_in_torch_terms(key))) and key not in names
    }
    offer |= {name: name for name in wanted if name in keys}
    return Copy("", offer, _missing(wanted, offer))


def choose_among_equals(copies: list[Copy], tensors: Mapping[str, Tensor], advice: str) -> Copy:
    """Choose among equally complete copies, preferring those under a conventional prefix.

    If several remain and their values differ, raise a `ModelError` that ends in `advice`.
    """
    first, *others = [copy for copy in copies if copy.conventional] or copies
    for other in others:
        if first.keys.keys() != other.keys.keys() or not all(
            torch.equal(tensors[key], tensors[other.keys[name]]) for name, key in first.keys.items()
        ):
            prefixes = some(repr(copy.place) for copy in copies)
            raise ModelError(f"There are several sets of weights, under {prefixes}. {advice}")
    return first


def mismatches(
    wanted: Mapping[str, Tensor], tensors: Mapping[str, Tensor], copy: Copy, *, cast: bool = True
) -> list[str]:
    """A phrase for each tensor whose shape or type the network cannot take."""
    problems = []
    for name, key in copy.keys.items():
        value, target = tensors[key], wanted[name]
        if is_counter(name):
            continue
        if value.shape[: target.ndim] != target.shape or value.numel() != target.numel():
            problems.append(f"{key} is {tuple(value.shape)}, not {tuple(target.shape)}")
        elif value.dtype != target.dtype and not (cast and _castable(value.dtype, target.dtype)):
            problems.append(f"{key} is {value.dtype}, not {target.dtype}")
        elif value.is_meta or value.layout != torch.strided:
            problems.append(f"{key} is not a dense tensor with data")
    return problems


@torch.no_grad()
def assign(wanted: Mapping[str, Tensor], tensors: Mapping[str, Tensor], copy: Copy) -> None:
    for name, key in copy.keys.items():
        wanted[name].copy_(tensors[key].reshape(wanted[name].shape))


def _missing(wanted: Mapping[str, Tensor], offer: Mapping[str, str]) -> list[str]:
    """The wanted names that `offer` lacks.

    Tied weights are one tensor under several names, of which safetensors keeps only one, so any of
    those names is enough.
    """
    covered = {id(wanted[name]) for name in offer}
    return [n for n, value in wanted.items() if id(value) not in covered and not is_counter(n)]


def _in_torch_terms(name: str) -> str:
    layer, dot, last = name.rpartition(".")
    return layer + dot + _MINDSPORE_NAMES.get(last, last)


def _respelled(name: str, names: Mapping[str, str]) -> str | None:
    plain = plain_name(name)
    return names.get(plain) or names.get(_in_torch_terms(plain))


def _castable(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether both types are floats, or both signed integers.

    Eight-bit floats do not count, because they mean nothing without their scale.
    """
    floats = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    integers = {torch.int8, torch.int16, torch.int32, torch.int64}
    return {source, target} <= floats or {source, target} <= integers
