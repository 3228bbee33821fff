"""From a built network and a file's tensors to the network that was saved."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from gradsight.models.errors import ModelError
from gradsight.models.files import averages, reparametrised, scaling
from gradsight.models.files.formats import Checkpoint
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.matching import find_copies, network_tensors
from gradsight.models.files.weights import choose_copy, load_weights
from gradsight.models.networks import adapters, left_out, recorded
from gradsight.models.networks.adapters.config import MERGE_IN_PEFT
from gradsight.models.networks.adapters.files import Adapter
from gradsight.models.networks.adapters.lora import split_lora
from gradsight.models.networks.architectures import heads
from gradsight.models.remarks import Remark


def ordinary(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as a network with no adapter, pruning or weight norm would have saved them."""
    return split_lora(reparametrised.fold(tensors)[0])[0]


def fill(
    network: nn.Module,
    checkpoint: Checkpoint,
    manifest: Manifest,
    adapter: Adapter | None,
    *,
    own_head: bool = False,
) -> tuple[nn.Module, list[Remark]]:
    """The filled network, which may be a new one around the same layers, and notes.

    A network with its `own_head`, as a net.py's is, never gets another from the weights' shapes.
    """
    wanted, selection = network_tensors(network), manifest.selection
    tensors, notes = reparametrised.fold(checkpoint.tensors, wanted)
    reparametrised.refuse_unknown([key for key in tensors if not selection.ignores(key)], wanted)
    tensors, lora = split_lora(tensors, wanted)
    if any(key.startswith(tuple(checkpoint.networks)) for key in lora):
        raise ModelError(f"The network was pickled with its adapter. {MERGE_IN_PEFT}")
    if restored := recorded.restore(network, replace(checkpoint, tensors=tensors), selection):
        network, changes = restored
        notes += changes
    elif not own_head:
        notes += heads.fit(network, tensors, manifest)
    notes += load_weights(network, tensors, selection)
    chosen = choose_copy(network, tensors, selection)
    copies = [copy for copy in find_copies(network_tensors(network), tensors) if not copy.missing]
    prefix = chosen.prefix
    averages.refuse_unclear(tensors, copies, chosen, selection)
    scaling.refuse_dropped(network, replace(checkpoint, tensors=tensors), copies, chosen, manifest)
    if selection.weights is None:
        left_out.refuse_around(prefix, checkpoint.layer_names)
    if not restored and not own_head:
        left_out.refuse_within(network, prefix, checkpoint.layer_names, manifest)
    if lora:
        # Another copy of the weights, such as a moving average, has an adapter of its own.
        own = {k.removeprefix(prefix): value for k, value in lora.items() if k.startswith(prefix)}
        lora = own or {k: value for k, value in lora.items() if not selection.ignores(k)}
    notes += adapters.apply(network, adapter, lora, manifest)
    if manifest.final_activation is not None:
        if restored or own_head:
            raise ModelError("The network's own last layer is known. Leave final_activation out.")
        heads.end_with(network, manifest.final_activation)
    return network, notes
