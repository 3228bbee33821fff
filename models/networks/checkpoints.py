"""A model from a checkpoint file and the name of its architecture."""

import shlex
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from torch import nn

from gradsight.models.errors import ModelError, NeedsCodeError, shorten
from gradsight.models.files import averages, shards
from gradsight.models.files.formats import (
    Checkpoint,
    Format,
    detect,
    is_pickled_yolo,
    read_checkpoint,
)
from gradsight.models.files.hub import ADAPTER_CONFIG
from gradsight.models.files.manifest import Manifest
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.stated import ESSENTIAL_KEYS, adjusted
from gradsight.models.inputs.timm_config import stem_channels
from gradsight.models.labels.imagenet import readable_labels
from gradsight.models.networks import architectures, exported, keras, onnx, recorded
from gradsight.models.networks.adapters.files import Adapter, read_adapter
from gradsight.models.networks.adapters.lora import split_lora
from gradsight.models.networks.architectures import libraries
from gradsight.models.networks.filling import fill, ordinary
from gradsight.models.networks.starter import starter
from gradsight.models.parts import ModelParts
from gradsight.models.remarks import Remark

# The architecture of a pickled network that is all standard layers, and so needs no other.
_STANDARD = "torch.nn"
_GRAPHS = {Format.ONNX: onnx.load, Format.KERAS: keras.load}


def load(path: Path, manifest: Manifest, adapter: Adapter | None = None) -> ModelParts:
    files = shards.files_of(path)
    kind = detect(files[0])
    # Loading a program runs its code, so the user must opt in by the .pt2 suffix. A program that is
    # named best.ckpt is refused.
    if kind is Format.EXPORTED and path.suffix.lower() == ".pt2":
        manifest.refuse_architecture("A torch.export program")
        if adapter:
            raise ModelError(f"{path} is a torch.export program. Merge its adapter before export.")
        return exported.load(path, manifest.size)
    if kind in _GRAPHS:
        manifest.refuse_architecture(f"A model in the {kind} format")
        if adapter:
            raise ModelError(f"{path} is in the {kind} format. Merge its adapter before export.")
        return _GRAPHS[kind](path, manifest)
    if kind is Format.TORCH and manifest.arch is None and is_pickled_yolo(files[0]):
        raise ModelError(
            f"{path} is a pickle of Ultralytics's own classes, which is not opened. Export it "
            f"where that package is installed, and give the .onnx file: "
            f"yolo export model={shlex.quote(str(path))} format=onnx"
        )

    saved = read_checkpoint(path, kind) if files == [path] else shards.read_joined(files)
    checkpoint = averages.without_swapped_weights(saved, manifest.selection)
    config = path.with_name(ADAPTER_CONFIG)
    if manifest.adapter is None and config.is_file() and split_lora(checkpoint.tensors)[1]:
        adapter = adapter or read_adapter(config)
    arch = manifest.arch or _STANDARD
    from_mindspore = _is_from_mindspore(checkpoint.tensors)
    if from_mindspore and arch.startswith(("timm:", "torchvision:")):
        raise ModelError(
            f"{path} is from MindSpore, whose layers pad differently, so {arch} would "
            f"give wrong maps. {_advice(checkpoint)}"
        )
    built, usual = _build(path, checkpoint, manifest)
    doubts = _check_architecture(path, checkpoint, manifest)
    own_code = manifest.code_file is not None
    try:
        network, filled = fill(
            built.to("cpu").float(), checkpoint, manifest, adapter, own_head=own_code
        )
    except ModelError as error:
        needs_code = isinstance(error, NeedsCodeError) and not own_code
        starter_text = starter(path, checkpoint, manifest) if needs_code else None
        raise ModelError(f"{path} as {arch}: {error}", starter=starter_text) from None
    if checkpoint.networks and (channels := stem_channels(network)):
        usual = adjusted(usual, {"channels": channels})
    notes = [
        Remark.note(f"Read {path.name} as a {kind} file."),
        *checkpoint.notes,
        *filled,
        *doubts,
    ]
    if from_mindspore and not arch.startswith("mindspore:"):
        doubt = "The weights are MindSpore's: the network must match its padding and eps."
        notes.append(Remark.warning(doubt))
    labels = readable_labels(checkpoint.labels) if checkpoint.labels else None
    if labels and manifest.labels is None:
        notes.append(Remark.note("The labels are the ones saved in the checkpoint."))
    task, about = architectures.task_of(arch, manifest, recorded=bool(checkpoint.networks))
    spec = replace(usual, guessed=True)
    unknown = ESSENTIAL_KEYS if own_code or manifest.arch is None else ()
    return ModelParts(network, spec, arch, labels, notes + about, task, unknown_input=unknown)


def _build(path: Path, checkpoint: Checkpoint, manifest: Manifest) -> tuple[nn.Module, InputSpec]:
    _, whole = recorded.largest(checkpoint, manifest.selection) or ("", None)
    if manifest.arch is not None:
        return architectures.build(manifest.arch, manifest, ordinary(checkpoint.tensors), whole)
    if whole and recorded.is_standard(whole):
        return recorded.rebuild(whole), InputSpec()
    raise ModelError(
        f"{path} holds weights but no architecture. {_advice(checkpoint)}",
        starter=starter(path, checkpoint, manifest),
    )


def _check_architecture(path: Path, checkpoint: Checkpoint, manifest: Manifest) -> list[Remark]:
    """Raise if the file names another of the library's architectures. Any other name is a doubt."""
    family, _, name = (manifest.arch or "").rpartition(":")
    said = checkpoint.strings.get("arch", "").partition(".")[0]  # timm adds its weights' tag.
    agrees = said in ("", name.partition(".")[0]) or manifest.selection.ignores("arch")
    if agrees or family not in ("timm", "torchvision"):
        return []
    doubt = (
        f"The checkpoint says that its architecture is {shorten(said)!r}, not {name!r}. "
        "Networks with the same weights can differ in padding, stride or activation."
    )
    if libraries.has_architecture(family, said):
        raise ModelError(
            f"{path}: {doubt} Give --arch {family}:{said}; or, if it is wrong, add "
            'ignore = ["arch"] to a manifest.'
        )
    return [Remark.warning(doubt)]


def _is_from_mindspore(names: Collection[str]) -> bool:
    return any(name.endswith(".moving_variance") for name in names)


def _advice(checkpoint: Checkpoint) -> str:
    """Advice on naming the architecture. A clue in the file is suggested, but never acted on."""
    names = checkpoint.tensors
    likely = "timm:resnet50, torchvision:resnet50"
    if _is_from_mindspore(names):
        zoo = any(".down_sample_layer." in name for name in names)
        likely = f"mindspore:resnet50-{'zoo' if zoo else 'mindcv'} (for a ResNet-50)"
    elif (said := checkpoint.strings.get("arch", "")).isidentifier():
        likely = f"timm:{said}, torchvision:{said} (the file mentions {said})"
    return (
        f"Name one with --arch or a manifest's `arch`, such as {likely} or your own net.py:build."
    )
