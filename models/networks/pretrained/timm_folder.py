"""Loads a timm folder. The weights are loaded here, because timm tolerates missing ones."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from gradsight.models.errors import ModelError, NeedsCodeError, as_model_error
from gradsight.models.files.formats import Checkpoint
from gradsight.models.files.hub import read_weights
from gradsight.models.files.manifest import Manifest
from gradsight.models.inputs.timm_config import timm_input
from gradsight.models.networks import adapters
from gradsight.models.networks.adapters.files import Adapter
from gradsight.models.networks.filling import fill
from gradsight.models.parts import WITHOUT_HEAD, ModelParts, TaskName
from gradsight.models.remarks import Remark


def load(
    folder: Path, config: Mapping[str, object], manifest: Manifest, adapter: Adapter | None
) -> ModelParts:
    import timm

    arch = f"timm:{config['architecture']}"
    # transformers saves a backbone with the number of classes of the head that it left out.
    headless: dict[str, Any] = {}
    if config.get("architectures") == ["TimmWrapperModel"]:
        headless = {"num_classes": 0}
    with as_model_error(
        f"Cannot build {arch} from {folder}", "Check its config.json, or upgrade timm."
    ):
        network = timm.create_model(f"local-dir:{folder}", pretrained=False, **headless)
    is_backbone = not getattr(network, "num_classes", None) and not adapters.replaced(adapter)
    if is_backbone and manifest.task not in (None, "embedding"):
        raise ModelError(
            f"{folder} is a backbone with no head. Leave out the task, or fine-tune it."
        )
    tensors = read_weights(folder)
    try:
        notes = _load(network.float(), tensors, manifest, adapter)
    except ModelError as error:
        raise ModelError(f"{folder} as {arch}: {error}") from None
    problem_type = config.get("problem_type")
    if adapter and adapter.folder != folder:
        if outputs := adapters.new_outputs(adapter, network):
            vars(network)["pretrained_cfg"].pop("label_names", None)  # They were the old head's.
        problem_type, doubts = adapters.problem_type(adapter, problem_type, outputs, manifest)
        notes += doubts
    if manifest.task == "embedding" and not is_backbone:
        cast(Any, network).reset_classifier(0)
        notes.append(WITHOUT_HEAD)
    notes.insert(0, Remark.note("Read a timm model."))
    task: TaskName | None = "embedding" if is_backbone else None
    spec = timm_input(network)
    return ModelParts(network, spec, arch, notes=notes, task=task, problem_type=problem_type)


def _load(
    network: nn.Module, tensors: dict[str, Tensor], manifest: Manifest, adapter: Adapter | None
) -> list[Remark]:
    try:
        return fill(network, Checkpoint(tensors), manifest, adapter)[1]
    except NeedsCodeError as mismatch:
        # Weights published before timm renamed a family's layers need its own translation.
        try:
            module = sys.modules[type(network).__module__]
            translated = module.checkpoint_filter_fn(tensors, network)
            _, notes = fill(network, Checkpoint(translated), manifest, adapter)
        except Exception:
            raise mismatch from None
    return [Remark.note("timm converted the weights from an older layout."), *notes]
