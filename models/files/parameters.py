"""MindSpore's two checkpoint functions, for torch modules."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn

from gradsight.models.errors import ModelError, some
from gradsight.models.files import matching
from gradsight.models.files.formats import read_checkpoint


def load_checkpoint(
    ckpt_file_name: str | Path,
    net: nn.Module | None = None,
    strict_load: bool = False,
    filter_prefix: str | Sequence[str] | None = None,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    specify_prefix: str | Sequence[str] | None = None,
    choice_func: Callable[[str], bool] | None = None,
    crc_check: bool = False,
    remove_redundancy: bool = False,
    format: str = "ckpt",  # noqa: A002
    *,
    allow_missing: bool = False,
) -> dict[str, nn.Parameter | str]:
    """Read a safetensors, torch or MindSpore checkpoint, and load it into `net` if one is given.

    Returns each name's Parameter, in the file's own dtype, or its string. What a torch file nests
    under `state_dict` or `model` keeps its own names; anything else nested gets a dotted one.

    `specify_prefix` keeps names, `filter_prefix` drops them, and `choice_func(name)` must agree.
    The format is told from the content, so `format` changes nothing. A checksum is verified
    whenever there is one; `crc_check` warns when there is none. Encrypted files are refused.
    `strict_load`, `remove_redundancy` and `allow_missing` are `load_param_into_net`'s.
    """
    if dec_key is not None:
        raise ModelError(
            f"Decrypting {dec_mode} is not supported. In MindSpore, load the file with its "
            "dec_key and save it again without enc_key."
        )
    if format not in ("ckpt", "safetensors"):
        raise ModelError(f"The format is {format!r}. Leave it out: the content tells it.")
    path = Path(ckpt_file_name).expanduser()
    checkpoint = read_checkpoint(path)
    if crc_check and not checkpoint.verified:
        warnings.warn(f"{path} has no MindSpore CRC to check.", stacklevel=2)

    values: dict[str, nn.Parameter | str] = {
        name: nn.Parameter(tensor, requires_grad=tensor.is_floating_point())
        for name, tensor in _unnested(checkpoint.tensors, checkpoint.nested_under).items()
    }
    keep, drop = _prefixes(specify_prefix), _prefixes(filter_prefix)
    chosen = {
        name: value
        for name, value in (checkpoint.strings | values).items()
        if name.startswith(keep or "")
        and not name.startswith(drop)
        and (choice_func is None or choice_func(name))
    }
    if not chosen:
        raise ModelError(f"The filters leave nothing of {path}. Its names are {some(values)}.")
    if net is not None:
        load_param_into_net(
            net, chosen, strict_load, remove_redundancy, allow_missing=allow_missing
        )
    return chosen


def load_param_into_net(
    net: nn.Module,
    parameter_dict: Mapping[str, Tensor | str],
    strict_load: bool = False,
    remove_redundancy: bool = False,
    *,
    allow_missing: bool = False,
) -> tuple[list[str], list[str]]:
    """Copy parameters into `net`. Returns its names not loaded, and the given names not used.

    A missing parameter is a `ModelError` unless `allow_missing`, as is a wrong shape, and after an
    error nothing has been copied. MindSpore's `gamma`, `beta`, `moving_mean` and `moving_variance`
    stand for torch's names.

    Unless `strict_load`, floats are cast to the network's kind of float, likewise signed integers,
    and names may share a prefix such as `module.`, though never an optimizer's.
    """
    if not isinstance(net, nn.Module) or not isinstance(parameter_dict, Mapping):
        raise TypeError("load_param_into_net takes a torch.nn.Module and a dict of tensors.")
    if remove_redundancy:
        raise ModelError(
            "remove_redundancy needs MindSpore's parallel runtime. Merge the shards there first."
        )
    wanted = matching.network_tensors(net)
    tensors = {key: value for key, value in parameter_dict.items() if isinstance(value, Tensor)}
    copy = matching.exact_copy(wanted, tensors)
    may_search = copy.missing and not strict_load
    if may_search and (best := matching.fullest(matching.find_copies(wanted, tensors))):
        copy = matching.choose_among_equals(best, tensors, "Keep one of them with specify_prefix.")
    if problems := matching.mismatches(wanted, tensors, copy, cast=not strict_load):
        raise ModelError(
            f"The parameters do not fit the network: {some(problems)}. Build it as it was "
            "trained, or drop these with filter_prefix and pass allow_missing=True."
        )
    if copy.missing and not allow_missing:
        raise ModelError(
            f"There are no parameters for {some(copy.missing)}. Build the network as it was "
            "trained, or pass allow_missing=True to leave these as they are."
        )
    matching.assign(wanted, tensors, copy)
    used = set(copy.keys.values())
    return copy.missing, [key for key in parameter_dict if key not in used]


def _prefixes(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _unnested(tensors: dict[str, Tensor], containers: Sequence[str]) -> dict[str, Tensor]:
    prefix = next((f"{key}." for key in matching.STATE_KEYS if key in containers), "")
    inner = {n.removeprefix(prefix): value for n, value in tensors.items() if n.startswith(prefix)}
    return {n: value for n, value in tensors.items() if not n.startswith(prefix)} | inner
