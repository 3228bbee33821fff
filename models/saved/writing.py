"""Saving a live network in a folder, once a load of that folder has been shown to equal it."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from gradsight.explain.autodiff.reverse import pull_back
from gradsight.explain.backend.further import Further, WithInputs
from gradsight.explain.copying import copy_of
from gradsight.explain.eager import ThroughNoGrad
from gradsight.explain.state import evaluating, exact_arithmetic, recording
from gradsight.models.errors import ModelError, as_model_error
from gradsight.models.files.manifest import SAVED_FORMAT
from gradsight.models.inputs.spec import InputSpec
from gradsight.models.inputs.transforms import as_stated
from gradsight.models.labels import Labels
from gradsight.models.outputs.further import as_further
from gradsight.models.outputs.parts import parts_of
from gradsight.models.saved.network import Program
from gradsight.models.saved.reading import built
from gradsight.models.saved.record import (
    CONSTANTS,
    LAYERS,
    MANIFEST,
    RECORD,
    SAVED_FILES,
    WEIGHTS,
    SavedRecord,
    file_digest,
    outputs_of,
    tensors_digest,
)
from gradsight.models.saved.stock import write_layers
from gradsight.models.saved.tracing import traced
from gradsight.models.tasks.detectors import torchvision_in

_TOLERANCE = 1e-3  # Relative, on outputs and on gradients.
_WITH_CODE = 'Save its state_dict instead, and load that with arch = "net.py:build" in a manifest.'


def save(
    folder: Path,
    network: nn.Module,
    spec: InputSpec,
    labels: Labels | None,
    keys: Mapping[str, Any],
    warnings: Sequence[str],
) -> Path:
    """Write the folder. `keys` are the manifest's others, with None for those to leave out."""
    replaceable = _earlier_files(folder)
    stated = as_stated(spec).stored()
    del stated["guessed"]
    settings = {
        "format": SAVED_FORMAT,
        "checkpoint": WEIGHTS,
        **keys,
        "labels": labels and list(labels),
    }
    settings = {key: value for key, value in settings.items() if value is not None}
    settings["input"] = stated
    with as_model_error(f"Cannot write to {folder}", "Choose another folder."):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
            draft = Path(temporary)
            with (
                as_model_error("The network cannot be saved without its code", _WITH_CODE),
                torch.random.fork_rng(devices=[]),
                torch.inference_mode(False),
            ):
                twin = _float_copy(network)
                further = as_further(settings.get("inputs", {}), spec)
                program, tensors = _drafted(twin, draft, spec, settings["channels_last"], further)
                outputs = outputs_of(twin, settings)
            _write_tensors(draft, program, tensors)
            (draft / MANIFEST).write_text(tomli_w.dumps(settings), "utf-8")
            SavedRecord(
                format=SAVED_FORMAT,
                network=type(network).__name__,
                program=program,
                settings=settings,
                guessed=spec.guessed,
                aliases=[list(each) for each in labels.aliases] if labels else [],
                warnings=list(warnings),
                outputs=outputs,
                tensors_sha256=tensors_digest(tensors),
                files={path.name: file_digest(path) for path in draft.iterdir()},
            ).write(draft / RECORD)
            _move_in(draft, folder, replaceable)
    return folder / MANIFEST


def _earlier_files(folder: Path) -> set[str]:
    """List what an earlier save wrote here. Raise if any other file would be replaced."""
    own: set[str] = set()
    with suppress(OSError, ValueError, TypeError, AttributeError):
        files = SavedRecord.read(folder / RECORD).files
        own.add(RECORD)
        for name in SAVED_FILES:
            if (folder / name).is_file() and files.get(name) == file_digest(folder / name):
                own.add(name)
    for name in SAVED_FILES:
        if name not in own and ((folder / name).exists() or (folder / name).is_symlink()):
            raise ModelError(
                f"{folder / name} would be replaced, and it is not as an earlier save left it. "
                "Choose another folder, or move that file."
            )
    return own


def _float_copy(network: nn.Module) -> nn.Module:
    """Copy the network to the CPU, so that the one in training is left as it is."""
    twin = copy_of(network).cpu().float().eval()
    for layer in twin.modules():
        if isinstance(layer, nn.DataParallel):
            layer.device_ids = []
    return twin


def _drafted(
    network: nn.Module, draft: Path, spec: InputSpec, channels_last: bool, further: Further
) -> tuple[Program, dict[str, Tensor]]:
    """Give the network's program and tensors, having checked that they rebuild it."""
    shapes = [(*s, spec.channels) if channels_last else (spec.channels, *s) for s in _sizes(spec)]
    program: Program = {}
    constants: dict[str, Tensor] = {}
    if torchvision_in(network) is not None:
        write_layers(network, draft / LAYERS)
        batches = [(1, *shapes[0])]
    else:
        sides = (1, 2) if channels_last else (2, 3)
        free_axes = dict.fromkeys(sides, max(spec.size)) if spec.varies else {}
        with exact_arithmetic():
            program, constants = traced(copy_of(network), shapes[0], free_axes, further)
        batches = [(4, *shapes[0]), *((1, *shape) for shape in shapes)]
    program["tensors"], tensors = _tensors(network, constants)
    program = json.loads(json.dumps(program, default=lambda number: number.item()))
    rebuilt = built(draft, program, tensors)
    for shape in batches:
        varied = _varied(further, shape[0])
        _require_same(WithInputs(network, varied), WithInputs(rebuilt, varied), shape)
    return program, tensors


def _varied(further: Further, count: int) -> Further:
    """Give each image other values than the defaults, at which the network was exported."""
    generator, varied = torch.Generator().manual_seed(2), dict(further)
    for name, values in further.items():
        if values.is_floating_point():
            varied[name] = values + torch.rand(count, *values.shape[1:], generator=generator)
    return varied


def _sizes(spec: InputSpec) -> list[tuple[int, ...]]:
    """Give the size to export at, and then others whose sides leave other remainders."""
    if not spec.varies:
        return [spec.size]
    side, stride = spec.trial_size[0], spec.stride
    steps = [(0, 32 // min(stride, 32)), (1, 0), (2, 5), (7, 3)]
    return [(side + down * stride, side + across * stride) for down, across in steps]


def _tensors(
    network: nn.Module, constants: Mapping[str, Tensor]
) -> tuple[dict[str, dict[str, str]], dict[str, Tensor]]:
    """Say of each tensor what it is, and under which name it first appears. Then give copies."""
    saved = network.state_dict().keys()
    found: list[tuple[str, str, Tensor]] = [
        *((name, "parameter", x) for name, x in network.named_parameters(remove_duplicate=False)),
        *(
            (name, "buffer" if name in saved else "constant", x)
            for name, x in network.named_buffers(remove_duplicate=False)
        ),
        *((name, "constant", x) for name, x in constants.items()),
    ]
    first_names: dict[int, str] = {}
    kinds = {
        name: {"kind": kind, "same_as": first_names.setdefault(id(tensor), name)}
        for name, kind, tensor in found
    }
    layout = torch.contiguous_format
    return kinds, {name: x.detach().clone(memory_format=layout) for name, _, x in found}


def _require_same(network: nn.Module, rebuilt: nn.Module, shape: Sequence[int]) -> None:
    images = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    own, other = dict(_results(network, images)), dict(_results(rebuilt, images))
    for name, values in own.items():
        same_shape = name in other and other[name].shape == values.shape
        if not same_shape or (other[name] - values).norm() > _TOLERANCE * values.norm():
            raise ValueError(
                f"its recorded operations give another {name} for images of shape {tuple(shape)}"
            )


def _results(network: nn.Module, images: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Give each part of the output, and the input's gradient."""
    with evaluating(network), recording():
        images = images.clone().requires_grad_()
        with ThroughNoGrad():
            parts = parts_of(network(images.clone()))
        recorded = [part for part in parts.values() if part.requires_grad]
        generator = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(part.shape, generator=generator).to(part) for part in recorded]
        gradients = pull_back(recorded, [images], cotangents) if recorded else []
    named = {f"output {name}".rstrip(): part for name, part in parts.items()}
    for name, values in (named | dict(zip(["gradient"], gradients, strict=False))).items():
        yield name, values.detach().double().nan_to_num(0, 0, 0)


def _write_tensors(draft: Path, program: Program, tensors: Mapping[str, Tensor]) -> None:
    constants = {name for name, about in program["tensors"].items() if about["kind"] == "constant"}
    save_file({n: x for n, x in tensors.items() if n not in constants}, draft / WEIGHTS)
    save_file({n: x for n, x in tensors.items() if n in constants}, draft / CONSTANTS)


def _move_in(draft: Path, folder: Path, replaceable: set[str]) -> None:
    """The manifest comes last, so that a new folder is no model until it is whole."""
    names = sorted((path.name for path in draft.iterdir()), key=lambda name: name == MANIFEST)
    for name in names:
        (draft / name).chmod((draft / MANIFEST).stat().st_mode)  # safetensors writes private files.
        (draft / name).replace(folder / name)
    for name in replaceable.difference(names):
        (folder / name).unlink()
