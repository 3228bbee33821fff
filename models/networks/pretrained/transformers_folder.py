"""An image model that transformers builds. Code in the folder is never run."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from gradsight.models.errors import LabelError, ModelError, TransformError, as_model_error
from gradsight.models.files.hub import (
    PROCESSOR_FILES,
    has_vocabulary,
    read_config,
    read_weights,
    weight_files,
)
from gradsight.models.files.manifest import Manifest
from gradsight.models.files.matching import is_counter
from gradsight.models.files.weights import misfits
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.stated import ESSENTIAL_KEYS
from gradsight.models.inputs.transforms import observe
from gradsight.models.labels.prompts import as_prompts, no_text_side
from gradsight.models.networks import adapters
from gradsight.models.networks.adapters.files import PEFT_PREFIX, Adapter, has_adapter
from gradsight.models.networks.adapters.lora import split_lora
from gradsight.models.networks.pretrained.image_text import (
    ImageTower,
    PromptedClassifier,
    TextReader,
    is_siglip,
)
from gradsight.models.networks.pretrained.transformers_adapters import new_classes, renaming
from gradsight.models.networks.pretrained.transformers_kinds import (
    IMAGES_AND_TEXTS,
    Kind,
    Unmasked,
    check_model_type,
    kind_of,
    without_head,
)
from gradsight.models.outputs.padding import without_masked_padding
from gradsight.models.parts import WITHOUT_HEAD, ModelParts
from gradsight.models.remarks import Remark
from gradsight.models.tasks.configured import MULTI_LABEL, configured_labels

_CHECK_FILES = "Check that it is one and that its files are whole."
_NOT_PICTURES = (
    "and Gradsight gives a network whole pictures. Wrap it in a module that takes an (N, C, H, W) "
    "tensor of one size and makes that input, and name the module in a net.py."
)
_UNMASKED = Remark.note("Its mask_ratio is set to 0, so the encoder sees every patch.")


def load(
    folder: Path, stated: Mapping[str, object], manifest: Manifest, adapter: Adapter | None
) -> ModelParts:
    if find_spec("transformers") is None:
        raise ModelError(
            f"{folder} is a transformers model. Run pip install 'gradsight[transformers]'."
        )
    weight_files(folder)
    with _quiet():
        config = _config(folder, stated, manifest)
        with as_model_error(f"transformers cannot load {folder} as an image model", _CHECK_FILES):
            kind = kind_of(manifest, config, adapter.tensors if adapter else ())
        _check_use(kind, manifest)
        if adapter or has_adapter(folder):
            network, merged = _adapted(folder, config, kind, manifest, adapter)
        else:
            network, merged = _network(folder, config, kind, read_weights(folder)), []
        if "spatial_shapes" in inspect.signature(network.forward).parameters:
            raise ModelError(
                f"{manifest.checkpoint} is a NaFlex model, which takes a list of patches and their "
                f"layout, {_NOT_PICTURES} SigLIP 2's checkpoints of a fixed size load as they are."
            )
        # An adapter may have been trained, and saved, with another processor than its base.
        folders = [adapter.folder, folder] if adapter else [folder]
        source = next(filter(_has_processor, folders), folder)
        spec, notes = InputSpec(), list[Remark]()
        if manifest.transform is None:
            may_vary = kind.task is not None and manifest.prompts is None
            spec, notes = _input(source, network, may_vary=may_vary)
        parts = ModelParts(
            network,
            spec,
            f"transformers:{type(network).__name__}",
            configured_labels(network),
            [Remark.note("Read a transformers model."), *merged, *notes],
            kind.task,
            unknown_input=() if _has_processor(source) else ESSENTIAL_KEYS,
        )
        if kind is IMAGES_AND_TEXTS:
            with_tokenizer = next(filter(has_vocabulary, folders), folder)
            return _with_texts(parts, TextReader(with_tokenizer, network.config), manifest)
    if kind.task is None and manifest.task == "embedding":
        return replace(parts, network=without_head(network), notes=[*parts.notes, WITHOUT_HEAD])
    if config.model_type == "vit_mae":
        return replace(parts, network=Unmasked(network), notes=[*parts.notes, _UNMASKED])
    return parts


def _config(folder: Path, stated: Mapping[str, object], manifest: Manifest) -> Any:
    from transformers import AutoConfig

    check_model_type(manifest.checkpoint, stated)
    with as_model_error(f"transformers cannot load {folder} as an image model", _CHECK_FILES):
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _check_use(kind: Kind, manifest: Manifest) -> None:
    """Refuse a task or prompts that the model cannot have, before its weights are read."""
    if manifest.prompts is not None and kind is not IMAGES_AND_TEXTS:
        raise no_text_side(manifest.checkpoint)
    is_embedding = manifest.task in (None, "embedding")
    if kind is IMAGES_AND_TEXTS and manifest.prompts is None and not is_embedding:
        raise LabelError(
            f"{manifest.checkpoint} is {kind.noun}, which has no head. Leave out the task; or make "
            'it a classifier with --prompts "a photo of a cat,a photo of a dog".'
        )


def _with_texts(parts: ModelParts, reader: TextReader, manifest: Manifest) -> ModelParts:
    if manifest.prompts is None:
        return replace(parts, network=ImageTower(parts.network, reader))
    prompts = as_prompts(manifest.prompts)
    return replace(
        parts,
        network=PromptedClassifier(parts.network, reader, prompts),
        labels=prompts,
        task="classification",
        problem_type=MULTI_LABEL if is_siglip(parts.network.config) else None,
    )


def _adapted(
    folder: Path, config: Any, kind: Kind, manifest: Manifest, adapter: Adapter | None
) -> tuple[Any, list[Remark]]:
    tensors, lora = split_lora(
        {key.removeprefix(PEFT_PREFIX): t for key, t in read_weights(folder).items()}
    )
    whole = adapters.replaced(adapter)
    # A classifier's head may have any form, so it is rebuilt later, from its weights.
    classes = None if kind.task is None else new_classes(kind, config, whole)
    if classes:
        config.num_labels = classes
    network = _network(folder, config, kind, tensors, whole)
    try:
        notes = adapters.apply(network, adapter, lora, manifest, renaming(network, tensors))
    except ModelError as error:
        raise ModelError(f"{folder} as {type(network).__name__}: {error}") from None
    if adapter is None:
        return network, notes
    # Only a config.json beside the adapter can describe a head that was trained with it.
    own = read_config(adapter.folder)
    if kind.task is None:
        classes = adapters.new_outputs(adapter, network)
        problem_type, doubts = adapters.problem_type(
            adapter, network.config.problem_type, classes, manifest
        )
        network.config.problem_type = problem_type
        notes += doubts
    if classes:
        names = own.get("id2label")
        if not isinstance(names, dict) or len(names) != classes:
            names = {index: f"LABEL_{index}" for index in range(classes)}
        network.config.id2label = names
    return network, notes


def _network(
    folder: Path,
    config: Any,
    kind: Kind,
    tensors: dict[str, Tensor],
    supplied: Collection[str] = (),
) -> Any:
    """The folder's network, which may lack the weights that an adapter has `supplied`.

    transformers is given the tensors and not the folder. There it would map the weights' file into
    memory, which a training run may overwrite, and would load any adapter if PEFT is installed.
    """
    with as_model_error(f"transformers cannot load {folder} as {kind.noun}", _CHECK_FILES):
        network, report = type(kind.skeleton(config)).from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            local_files_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # so that they are reported by name, below
            output_loading_info=True,
        )
    missing = {key for key in report["missing_keys"] if not is_counter(key)} - {*supplied}
    mismatched = {key for key, *_ in report["mismatched_keys"]} - {*supplied}
    extra = {key for key in report["unexpected_keys"] if not key.startswith(kind.unused)}
    # DINO is published without the pooler that its class builds by default.
    pooler = {key for key in network.state_dict() if key.startswith("pooler.dense.")}
    if pooler and pooler <= missing:
        network.pooler, missing = None, missing - pooler
    # A segmenter's second head serves only the loss, so an adapter need not hold its new one.
    auxiliary = {key for key in missing | mismatched if key.startswith("auxiliary_head.")}
    if auxiliary and supplied:
        network.auxiliary_head = None
        missing, mismatched = missing - auxiliary, mismatched - auxiliary
    # transformers fills what is missing at random and drops what is extra, with only a log line.
    if problems := misfits(
        sorted(missing), sorted(mismatched), sorted(key for key in extra if not _is_unused(key))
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


def _input(folder: Path, network: Any, *, may_vary: bool) -> tuple[InputSpec, list[Remark]]:
    from transformers import AutoImageProcessor

    vision = getattr(network.config, "vision_config", network.config)
    channels = getattr(vision, "num_channels", 3)
    usual = InputSpec(getattr(vision, "image_size", (224, 224)), channels, guessed=True)
    if not _has_processor(folder):
        return usual, []
    with as_model_error(f"Cannot run the image processor in {folder}", "Check its configuration."):
        processor = AutoImageProcessor.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
    transform = without_masked_padding(processor, network)
    try:
        spec = observe(transform, {"channels": channels, "color_management": True})
    except TransformError as error:
        _refuse_other_input(folder, processor)
        return usual, [Remark.note(f"The image processor is not used. {error}")]
    if spec.varies and not may_vary:
        note = "The image processor is not used, since a classifier's inputs need one size."
        return replace(usual, mean=spec.mean, std=spec.std), [Remark.note(note)]
    # Keys that were shown to equal it are faster, and can be overridden one by one.
    return spec if spec.unstated else spec.plain(), []


def _refuse_other_input(folder: Path, processor: Any) -> None:
    """Raise if a processor makes something else than a picture, such as patches or a clip."""
    try:
        made = processor(Image.new("RGB", (64, 64)), return_tensors="pt")
    except Exception:  # The model then has a guess for its preprocessing, and a note on why.
        return
    if "pixel_values" not in made or made["pixel_values"].ndim != 4:
        raise ModelError(f"The processor in {folder} makes patches or a clip, {_NOT_PICTURES}")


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
