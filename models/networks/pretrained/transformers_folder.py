"""An image model that transformers builds. Code in the folder is never run."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.models.errors import ModelError, TransformError, as_model_error
from gradsight.models.files.hub import PROCESSOR_FILES, read_config, read_weights, weight_files
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.matching import is_counter
from gradsight.models.files.weights import misfits
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.stated import ESSENTIAL_KEYS
from gradsight.models.inputs.transforms import observe
from gradsight.models.networks import adapters
from gradsight.models.networks.adapters.files import PEFT_PREFIX, Adapter, has_adapter
from gradsight.models.networks.adapters.lora import split_lora
from gradsight.models.networks.pretrained.transformers_kinds import (
    ImageTower,
    Kind,
    kind_of,
    without_head,
)
from gradsight.models.parts import WITHOUT_HEAD, ModelParts
from gradsight.models.remarks import Remark
from gradsight.models.tasks.configured import configured_labels


def load(
    folder: Path, stated: Mapping[str, object], manifest: Manifest, adapter: Adapter | None
) -> ModelParts:
    if find_spec("transformers") is None:
        raise ModelError(
            f"{folder} is a transformers model. Run pip install 'gradsight[transformers]'."
        )
    weight_files(folder)
    with _quiet():
        kind = kind_of(manifest, stated, new_head=bool(adapter) or has_adapter(folder))
        if adapter or has_adapter(folder):
            network, merged = _adapted(folder, kind, manifest, adapter)
        else:
            network, merged = _network(folder, kind, read_weights(folder)), []
        # An adapter may have been trained, and saved, with another processor than its base.
        folders = [adapter.folder, folder] if adapter else [folder]
        source = next(filter(_has_processor, folders), folder)
        spec, notes = InputSpec(), list[Remark]()
        if manifest.transform is None:
            spec, notes = _input(source, network.config, may_vary=kind.task is not None)
    labels = configured_labels(network)
    arch, task = f"transformers:{type(network).__name__}", kind.task
    if task is None and manifest.task == "embedding":
        network = without_head(network)
        notes.append(WITHOUT_HEAD)
    elif task == "embedding" and network.main_input_name != "pixel_values":
        network = ImageTower(network)
    notes = [Remark.note("Read a transformers model."), *merged, *notes]
    unknown = () if _has_processor(source) else ESSENTIAL_KEYS
    return ModelParts(network, spec, arch, labels, notes, task, unknown_input=unknown)


def _adapted(
    folder: Path, kind: Kind, manifest: Manifest, adapter: Adapter | None
) -> tuple[Any, list[Remark]]:
    tensors, lora = split_lora(
        {key.removeprefix(PEFT_PREFIX): t for key, t in read_weights(folder).items()}
    )
    network = _network(folder, kind, tensors, adapters.replaced(adapter))
    try:
        notes = adapters.apply(network, adapter, lora, manifest, _renaming(network, tensors))
    except ModelError as error:
        raise ModelError(f"{folder} as {type(network).__name__}: {error}") from None
    if adapter and (outputs := adapters.new_outputs(adapter, network)):
        # Only a config.json beside the adapter can describe a head that was trained with it.
        own = read_config(adapter.folder)
        names = own.get("id2label")
        network.config.id2label = names if isinstance(names, dict) and len(names) == outputs else {}
        network.config.problem_type = own.get("problem_type")
    return network, notes


def _renaming(network: nn.Module, tensors: Mapping[str, Tensor]) -> Callable[[str], str]:
    """Gives a layer's present name from the one that it has in the file.

    transformers renames layers as it loads, and an older adapter has the older names. A layer is
    recognised by its weights.
    """
    layers, weights = dict(network.named_modules()), network.state_dict()

    @cache
    def renamed(name: str) -> str:
        # A backbone's file lacks the first level of the classifier's names.
        saved = tensors.get(f"{name}.weight", tensors.get(f"{name.partition('.')[2]}.weight"))
        if name in layers or saved is None:
            return name
        equal = [key for key, value in weights.items() if torch.equal(value, saved.float())]
        return equal[0].removesuffix(".weight") if len(equal) == 1 else name

    return renamed


def _network(
    folder: Path, kind: Kind, tensors: dict[str, Tensor], supplied: Collection[str] = ()
) -> Any:
    """The folder's network, which may lack the weights that an adapter has `supplied`.

    transformers is given the tensors and not the folder. There it would map the weights' file into
    memory, which a training run may overwrite, and would load any adapter if PEFT is installed.
    """
    import transformers

    with as_model_error(
        f"transformers cannot load {folder} as {kind.noun}",
        "Check that it is one and that its files are whole.",
    ):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        built = getattr(transformers, kind.auto)
        if not issubclass(built, transformers.PreTrainedModel):
            with torch.device("meta"):
                built = type(built.from_config(config, trust_remote_code=False))
        network, report = built.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            local_files_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that they are reported by name, below
            output_loading_info=True,
        )
    # DINO is published without the pooler that its class builds by default.
    pooler = {key for key in network.state_dict() if key.startswith("pooler.dense.")}
    if pooler and pooler <= set(report["missing_keys"]):
        network.pooler, supplied = None, {*supplied, *pooler}
    # transformers fills what is missing at random and drops what is extra, with only a log line.
    if problems := misfits(
        sorted(
            key for key in report["missing_keys"] if not is_counter(key) and key not in supplied
        ),
        sorted(key for key, *_ in report["mismatched_keys"]),
        sorted(key for key in report["unexpected_keys"] if not _is_unused(key)),
    ):
        raise ModelError(
            f"The weights in {folder} do not fit {type(network).__name__} ({problems}). "
            f"Use {kind.noun} with its own config.json."
        )
    return network


def _is_unused(key: str) -> bool:
    """Whether a tensor is one that older releases saved and classifiers never read."""
    endings = ("position_ids", "relative_position_index", "num_batches_tracked")
    return ".pooler." in f".{key}" or key.endswith(endings)


def _has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in PROCESSOR_FILES)


def _input(folder: Path, config: Any, *, may_vary: bool) -> tuple[InputSpec, list[Remark]]:
    from transformers import AutoImageProcessor

    vision = getattr(config, "vision_config", config)
    channels = getattr(vision, "num_channels", 3)
    usual = InputSpec(getattr(vision, "image_size", (224, 224)), channels, guessed=True)
    if not _has_processor(folder):
        return usual, []
    with as_model_error(f"Cannot run the image processor in {folder}", "Check its configuration."):
        processor = AutoImageProcessor.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
    try:
        spec = observe(processor, {"channels": channels, "color_management": True})
    except TransformError as error:
        return usual, [Remark.note(f"The image processor is not used. {error}")]
    if spec.varies and not may_vary:
        note = "The image processor is not used, since a classifier's inputs need one size."
        return replace(usual, mean=spec.mean, std=spec.std), [Remark.note(note)]
    # Keys that were shown to equal it are faster, and can be overridden one by one.
    return spec if spec.unstated else spec.plain(), []


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers' progress bars and tables, so that an error is a single line."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
