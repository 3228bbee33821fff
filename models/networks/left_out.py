"""Refusing a network that lacks layers which the saved one had, until that is settled.

torch lists the names of all layers beside a state dict, in order, but not what they were.
"""

import json
import re
from collections.abc import Sequence

from torch import nn

from gradsight.models.errors import ModelError, NeedsCodeError, some
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.matching import is_under, plain_name
from gradsight.models.files.weights import is_training_only
from gradsight.models.networks.architectures.heads import last_layer

_SIGMOID = re.compile(r"(^|\.)sigm\w*$")
_ANY_ACTIVATION = re.compile(r"(^|[._])(sigm\w*|tanh|softplus|act(ivation)?)$")


def refuse_around(prefix: str, layer_names: Sequence[str]) -> None:
    """Raise if the network was saved as one layer of a Sequential, whose others are left out."""
    own = prefix.rstrip(".")
    parent = own.rstrip("0123456789")
    if parent == own or parent[-1:] not in ("", "."):
        return
    others = [n for n in layer_names if n != own and re.fullmatch(rf"{re.escape(parent)}\d+", n)]
    if others:
        raise NeedsCodeError(
            f"The network was saved in a Sequential with other layers ({some(sorted(others))}). "
            f'Build them in a net.py; or, to leave them out, add weights = "{own}" to a manifest.'
        )


def refuse_within(
    network: nn.Module, prefix: str, layer_names: Sequence[str], manifest: Manifest
) -> None:
    """Raise if a library's architecture, whose weights were under `prefix`, lacks a saved layer."""
    layers = dict(network.named_modules(remove_duplicate=False))
    listed = [plain_name(n.removeprefix(prefix)) for n in layer_names if n.startswith(prefix)]
    last = last_layer(network)
    if last is None:
        return
    is_settled = manifest.activation or manifest.final_activation
    if last not in listed:
        # A head whose layers are numbered is a Sequential, which may have gone on.
        if manifest.task == "regression" and not is_settled and last[-1].isdecimal():
            raise _ending(f"The file does not say whether a layer followed {last}.", manifest)
        return
    head, outputs = last.partition(".")[0], len(layers[last].get_parameter("weight"))
    lacking = [n for n in listed if n not in layers and not manifest.selection.ignores(n)]
    # A parametrization is listed below its layer, and has been applied to the weights.
    lacking = [n for n in lacking if not is_under(n, last) and not is_training_only(n)]
    ending = [n for n in listed[listed.index(last) :] if n in lacking and is_under(n, head)]
    # A class of the user's may hold the activation beside the architecture, or in a subclass.
    owner = prefix.rstrip(".").rpartition(".")[0]
    beside = [name for name in layer_names if prefix and name.rpartition(".")[0] == owner]
    outer = [name for name in lacking if "." not in name]
    is_quantity = manifest.task == "regression"
    named = _ANY_ACTIVATION if is_quantity else _SIGMOID
    ending += [name for name in (*outer, *beside) if named.search(name)]
    # A single output is either read as a logit, which gets a sigmoid anyway, or asked about later.
    if ending and not is_settled and (outputs > 1 or is_quantity):
        raise _ending(f"The head ended in a layer without weights ({ending[0]}).", manifest)
    # Only outer Sequentials count, because a library's releases differ in their inner layers.
    if added := [n for n in lacking if re.fullmatch(r"\w+\.\d+", n) and not is_under(n, head)]:
        raise NeedsCodeError(
            f"The saved network had layers without weights that the architecture lacks "
            f"({some(added)}). Build them in a net.py; or, if they change no prediction, add "
            f"ignore = {json.dumps(added)} to a manifest."
        )


def _ending(cause: str, manifest: Manifest) -> ModelError:
    if manifest.task in ("regression", "embedding"):
        line = 'final_activation = "sigmoid", or the activation that was trained, or "none"'
    else:
        line = 'activation = "softmax" (for a log-softmax or dropout too) or activation = "sigmoid"'
    return ModelError(f"{cause} In a manifest, state {line}.")
