"""Build the network that an `arch` names, sized for the checkpoint that will fill it."""

from collections.abc import Mapping
from contextlib import suppress

from torch import Tensor, nn

from gradsight.models.errors import ModelError
from gradsight.models.files.formats import SavedLayer
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.weights import choose_copy
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.timm_config import stem_channels
from gradsight.models.networks.architectures import libraries, mindspore_resnet, user_code, widths
from gradsight.models.networks.architectures.request import BuildRequest
from gradsight.models.parts import TaskName
from gradsight.models.remarks import Remark

_FAMILIES = {
    "timm": libraries.from_timm,
    "torchvision": libraries.from_torchvision,
    "mindspore": mindspore_resnet.build,
}


def build(
    arch: str, manifest: Manifest, tensors: Mapping[str, Tensor], saved: SavedLayer | None = None
) -> tuple[nn.Module, InputSpec]:
    """An untrained network, and the preprocessing that is usual for it.

    `saved` is the checkpoint's record of its network, if that was pickled whole.
    """
    family, _, name = arch.rpartition(":")
    if manifest.code_file:
        network = user_code.build(manifest.folder, family, name, manifest.arch_args)
        return network, InputSpec(channels=stem_channels(network) or 3)
    if family not in _FAMILIES:
        raise ModelError(
            f"The architecture {arch!r} does not say where it comes from. Write timm:NAME, "
            "torchvision:NAME, mindspore:NAME or FILE.py:FUNCTION, as in timm:resnet50."
        )
    _, network, spec = _sized(family, name, manifest, tensors, saved)
    # Both libraries have a resnet50 that takes the same weights, but their layers have other names.
    kinds = (layer.kind for _, layer in saved.named_layers()) if saved else ()
    made_by = next(filter(None, map(libraries.family_of, kinds)), family)
    if {family, made_by} == {"timm", "torchvision"}:
        with suppress(ModelError):
            _, network, _ = _sized(made_by, name, manifest, tensors, saved)
    if family == made_by == "torchvision":
        copy = choose_copy(network, tensors, manifest.selection)
        found = {own: tensors[key] for own, key in copy.keys.items()}
        if name in libraries.tasks():
            widths.follow_all(network, found)
            libraries.check_channels(network, spec.channels)
        widths.follow_stem(network, [key.removeprefix(copy.prefix) for key in tensors])
    return network, spec


def task_of(
    arch: str, manifest: Manifest, *, recorded: bool
) -> tuple[TaskName | None, list[Remark]]:
    """The task that an architecture's name implies, and notes unless the network was `recorded`."""
    family, _, name = arch.rpartition(":")
    if family != "torchvision":
        return None, []
    notes = [] if recorded else libraries.detector_notes(name, manifest.arch_args)
    return libraries.tasks().get(name), notes


def as_source(
    manifest: Manifest, tensors: Mapping[str, Tensor], saved: SavedLayer | None
) -> tuple[nn.Module | None, str]:
    """The untrained network of a library's architecture, and the Python call that makes it."""
    family, _, name = (manifest.arch or "").rpartition(":")
    if family not in ("timm", "torchvision"):
        return None, ""
    request, network, _ = _sized(family, name, manifest, tensors, saved)
    return network, libraries.call_for(family, request)


def _sized(
    family: str,
    name: str,
    manifest: Manifest,
    tensors: Mapping[str, Tensor],
    saved: SavedLayer | None,
) -> tuple[BuildRequest, nn.Module, InputSpec]:
    shown = libraries.options_shown(name, tensors, saved) if family == "torchvision" else {}
    usual = BuildRequest(name, size=manifest.size, options={**shown, **manifest.arch_args})
    network, spec = _FAMILIES[family](usual)
    sized = usual.sized_for(network, choose_copy(network, tensors, manifest.selection), tensors)
    return (usual, network, spec) if sized == usual else (sized, *_FAMILIES[family](sized))
