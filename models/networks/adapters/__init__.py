"""Adapters are merged into their base exactly, or refused. None is ever ignored."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from gradsight.models.errors import ModelError
from gradsight.models.files.hub import ADAPTER_CONFIG, read_config
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.matching import is_under, network_tensors
from gradsight.models.files.weights import load_weights
from gradsight.models.networks.adapters import lora
from gradsight.models.networks.adapters.files import Adapter
from gradsight.models.networks.architectures import heads
from gradsight.models.remarks import Remark
from gradsight.models.tasks.configured import MULTI_LABEL

_UNKNOWN_LOSS = Remark.warning(
    "An adapter does not record its loss, so the new head is taken to give one class an image. "
    'Confirm that with --task classification. If it is multi-label, add activation = "sigmoid" to '
    "a manifest, or save the trained model's config.json beside the adapter."
)


def replaced(adapter: Adapter | None) -> dict[str, Tensor]:
    """Give the tensors that the adapter holds whole, in place of the base's, such as its head's."""
    return lora.split_lora(adapter.tensors)[0] if adapter else {}


def new_outputs(adapter: Adapter, network: nn.Module) -> int | None:
    """The number of outputs, if the adapter replaced the last layer and so the base's classes."""
    name, weight = [each for each in network.named_parameters() if each[1].ndim > 1][-1]
    return len(weight) if name in replaced(adapter) else None


def problem_type(
    adapter: Adapter, of_base: object, outputs: int | None, manifest: Manifest
) -> tuple[object, list[Remark]]:
    """Give an adapted classifier's `problem_type`, and a remark if new `outputs` leave it open.

    Training keeps the base's, unless it is told another. Only a config.json records that.
    """
    if own := read_config(adapter.folder).get("problem_type"):
        return own, []
    is_stated = manifest.activation or manifest.task not in (None, "classification")
    if not outputs or outputs == 1 or is_stated:
        return of_base, []
    if of_base in ("regression", MULTI_LABEL):
        return of_base, [
            Remark.note(f"The new head is taken to be for {of_base}, as the base's is.")
        ]
    return of_base, [] if manifest.task else [_UNKNOWN_LOSS]


def apply(
    network: nn.Module,
    adapter: Adapter | None,
    embedded: Mapping[str, Tensor],
    manifest: Manifest,
    renamed: Callable[[str], str] = str,
) -> list[Remark]:
    """Merge an adapter into a loaded network, and return notes.

    `embedded` is the LoRA from the base's own file. `renamed` gives the present name of a layer
    that the adapter knows by an older one.
    """
    if adapter is None:
        if embedded:
            raise ModelError(
                f"It has LoRA weights ({next(iter(embedded)).rsplit('.', 2)[0]} and more), but not "
                f'their scale. Add adapter = "FOLDER/{ADAPTER_CONFIG}" to a manifest.'
            )
        return []
    whole, own = lora.split_lora(adapter.tensors)
    if embedded and own and not _equal(embedded, own):
        raise ModelError(
            f"It has LoRA weights of its own, and others are in {adapter.folder}. To "
            f"use its own, name only the {ADAPTER_CONFIG} as a manifest's `adapter`."
        )
    if not (embedded or own):
        raise ModelError(
            f"There are no LoRA weights for {adapter.config.path}. Put adapter_model.safetensors "
            'beside it; or, if they are merged already, add adapter = "" to a manifest.'
        )
    notes = []
    if whole and not embedded:
        renamed_whole = {_renamed_tensor(key, renamed): value for key, value in whole.items()}
        notes = _overwrite(network, renamed_whole, adapter.config.saved_modules, manifest)
    count = lora.merge(network, embedded or own, adapter.config, renamed)
    kind = "DoRA" if adapter.config.dora else "LoRA"
    layers = "1 layer" if count == 1 else f"{count} layers"
    return [Remark.note(f"Merged the {kind} adapter into {layers}."), *notes]


def _equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def _renamed_tensor(key: str, renamed: Callable[[str], str]) -> str:
    layer, dot, tensor = key.rpartition(".")
    return renamed(layer) + dot + tensor


def _overwrite(
    network: nn.Module, whole: Mapping[str, Tensor], saved: tuple[str, ...], manifest: Manifest
) -> list[Remark]:
    """Load the layers and biases that were trained in full. The head may have a new shape."""
    modules = [
        name
        for name, _ in network.named_modules()
        if name.endswith(saved) and any(is_under(key, name) for key in whole)
    ]
    tensors = {
        key: value.detach()
        for key, value in network_tensors(network).items()
        if not any(is_under(key, name) for name in modules)
    } | dict(whole)
    manifest = replace(manifest, weights=None)
    try:
        notes = heads.fit(network, tensors, manifest)
        return notes + load_weights(network, tensors, manifest.selection)
    except ModelError as error:
        raise ModelError(f"With the layers that its adapter replaces: {error}") from None
