"""`load_model`: from whatever the user names to a `Model`."""

import re
import threading
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from gradsight.models import fetching
from gradsight.models.errors import (
    LabelError,
    ModelError,
    QuestionError,
    TransformError,
    as_model_error,
    shorten,
    suggestion,
)
from gradsight.models.files import folders, hub, shards
from gradsight.models.files.hub import HubId
from gradsight.models.files.manifest import Manifest, read_manifest
from gradsight.models.inputs.spec import InputSpec, TransformedInput
from gradsight.models.inputs.stated import (
    ESSENTIAL_KEYS,
    HOW_TO_STATE_VOLUMES,
    Guess,
    StatedInput,
    adjusted,
    guess_of,
    how_to_state,
    input_keys,
    unstated,
)
from gradsight.models.inputs.timm_config import is_timm, timm_labels
from gradsight.models.inputs.transforms import TRANSFORM_KEYS, Transform, size_of
from gradsight.models.labels.files import as_labels
from gradsight.models.labels.prompts import as_prompts, no_text_side
from gradsight.models.mirror import as_urls, local_path
from gradsight.models.model import Model, checked_name, refuse_reordered
from gradsight.models.networks import checkpoints, onnx, pretrained
from gradsight.models.networks.adapters import files as adapters
from gradsight.models.networks.architectures.user_code import transform_named
from gradsight.models.networks.pretrained.image_text import PromptedClassifier
from gradsight.models.parts import ModelParts, TaskName
from gradsight.models.remarks import Remark
from gradsight.models.saved import reading
from gradsight.models.saved.record import MANIFEST, RECORD, SAVED_FILES
from gradsight.models.stores import StoreError, is_url, redacted
from gradsight.models.tasks import task_named
from gradsight.models.tasks.configured import as_trained, configured_labels

_FILE_SUFFIXES = (".toml", *folders.WEIGHT_SUFFIXES)
_FOLDER_SUFFIXES = (".json", ".safetensors", ".bin")
_SAVE_ADVICE = 'Or save the live model: Model(network, labels, transform=fn).save("folder").'
# Loading changes process-wide state for a while (the random generator, sys.path and the libraries'
# logging), so only one thread loads at a time.
_LOADING = threading.RLock()


@dataclass(frozen=True)
class Description:
    """All that a user states about a model, which are the arguments of `load_model`.

    Whoever loads a model more than once keeps this, so that every load is told the same.
    """

    source: str | Path
    arch: str | None = None
    labels: str | Path | Sequence[str] | None = None
    name: str | None = None
    task: TaskName | None = None
    input: StatedInput | None = None
    transform: str | Transform | None = None
    prompts: str | Path | Sequence[str] | None = None
    inputs: Mapping[str, Any] | None = None

    def load(self) -> Model:
        self.fetch()
        return self.load_fetched()

    @property
    def is_in_a_store(self) -> bool:
        """Whether any of its files is named by a URL."""
        with suppress(ModelError):
            return is_url(self.source) or fetching.names_urls(self._stated())
        return False

    def fetch(self) -> None:
        """Bring the local copies of its files that are in a store up to date."""
        try:
            if is_url(self.source):
                fetching.fetch_source(self.source)
            with suppress(ModelError):  # Loading says what is wrong with a manifest.
                fetching.fetch_named(self._stated(), self.source)
        except (StoreError, OSError) as error:
            raise ModelError(f"Cannot fetch the model's files. {error}") from None

    def load_fetched(self) -> Model:
        """Load it without asking any store, from the copies that `fetch` has made."""
        try:
            return self._loaded()
        except ModelError as error:
            error.args = (as_urls(str(error)),)
            raise

    def _loaded(self) -> Model:
        manifest = self._manifest()
        # Read the labels first, so that a mistake in them is reported before a download or a large
        # file.
        if manifest.labels is not None:
            manifest = replace(manifest, labels=as_labels(manifest.labels))
        task_named(manifest.task)
        if manifest.prompts is not None:
            manifest = _with_prompts_read(manifest, manifest.prompts)
        location = _locate(manifest)
        name = self._name(manifest, location)
        with _LOADING, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            if isinstance(manifest.transform, str):
                found = transform_named(manifest.folder, manifest.transform)
                manifest = replace(manifest, transform=found)
            may_be_saved = isinstance(location, Path) and manifest.format is None
            with _advising_to_save() if may_be_saved else nullcontext():
                parts = _load(location, _with_transforms_size(manifest))
                return _assembled(parts, manifest, name, self._shown_source)

    def files(self) -> list[Path]:
        """List the paths that `load` reads, whether they exist or not, and a folder's files.

        Modules that a net.py imports are left out, as is a base that only an adapter names.
        """
        paths, names = [local_path(self.source)], [self.labels, self.prompts]
        with suppress(ModelError):  # An unreadable manifest names no further files.
            manifest = self._manifest()
            names = [manifest.labels, manifest.prompts]
            named = [manifest.checkpoint, manifest.adapter, manifest.code_file]
            named += [manifest.transform_file, *(SAVED_FILES if manifest.format else ())]
            paths += [manifest.folder / Path(name).expanduser() for name in named if name]
        paths += [local_path(each) for each in names if isinstance(each, str | Path)]
        for path in list(paths):
            if shards.is_sharded(path):
                with suppress(ModelError):
                    paths += [path.parent / name for name in shards.shard_names(path)]
            paths += onnx.data_files(path)
            if path.is_dir():
                paths += sorted(file for file in path.glob("*") if file.suffix in _FOLDER_SUFFIXES)
            elif (beside := path.parent / hub.ADAPTER_CONFIG).is_file():
                paths.append(beside)
        return list(dict.fromkeys(paths))

    @property
    def manifest_file(self) -> Path | None:
        """The manifest that `source` is, or that of a saved folder."""
        path = local_path(self.source)
        if path.suffix.lower() == ".toml":
            return path
        # Beside a library's config.json, a manifest of the user's own has to be named.
        with suppress(OSError):
            is_saved = (path / RECORD).is_file() or not (path / "config.json").is_file()
            if is_saved and (path / MANIFEST).is_file():
                return path / MANIFEST
        return None

    @property
    def _shown_source(self) -> str:
        return redacted(self.source) if is_url(self.source) else str(self.source)

    def _name(self, manifest: Manifest, location: Path | HubId) -> str:
        if manifest.name is not None:
            return checked_name(manifest.name)
        if manifest.format is not None:
            return _default_name(manifest.folder)
        return _default_name(local_path(self.source) if self.manifest_file else location)

    def _manifest(self) -> Manifest:
        return fetching.with_copies(self._stated())

    def _stated(self) -> Manifest:
        """Lay the other fields over the manifest that `source` is, or over an empty one."""
        if not str(self.source).strip():
            raise ModelError(
                "No model was named. Give a Hub id, a folder, a checkpoint or a manifest."
            )
        manifest, arch = Manifest(str(self.source)), self.arch
        transform = self.transform
        if isinstance(transform, str) and not is_url(transform):
            transform = str(Path(transform).expanduser().absolute())
        if file := self.manifest_file:
            manifest = read_manifest(file)
            if arch and not is_url(arch) and replace(manifest, arch=arch).code_file:
                # An argument is relative to the working directory, and not to the manifest.
                arch = str(Path(arch).expanduser().absolute())
        if transform is not None:  # It overrides the manifest's preprocessing.
            kept = {key: value for key, value in manifest.input.items() if key in TRANSFORM_KEYS}
            manifest = replace(manifest, transform=transform, input=kept)
        return replace(
            manifest,
            arch=arch or manifest.arch,
            labels=manifest.labels if self.labels is None else self.labels,
            prompts=manifest.prompts if self.prompts is None else self.prompts,
            name=manifest.name if self.name is None else self.name,
            task=self.task or manifest.task,
            inputs=manifest.inputs if self.inputs is None else self.inputs,
            input={**manifest.input, **input_keys(self.input or {})},
        )


def load_model(
    source: str | Path,
    *,
    arch: str | None = None,
    labels: str | Path | Sequence[str] | None = None,
    name: str | None = None,
    task: TaskName | None = None,
    input: StatedInput | None = None,  # noqa: A002
    transform: str | Transform | None = None,
    prompts: str | Path | Sequence[str] | None = None,
    inputs: Mapping[str, Any] | None = None,
) -> Model:
    """Load an image model on the CPU, in float32 and in evaluation mode.

    `source` is a folder that `Model.save` wrote, a Hugging Face Hub id or a folder in that form
    (timm or transformers), a checkpoint whose architecture `arch` names, a `torch.export` `.pt2`,
    or a `.toml` manifest. A path that exists comes before a Hub id. The other arguments override a
    manifest's. Any of these files may be named by an fsspec URL, such as s3://models/pets.toml.

    The preprocessing is `transform`, your own function or its name as in "net.py:transform"; or
    `input`, an `InputSpec` or a dict of only the keys to override. A source that says nothing of
    its input, such as a `net.py`, needs one of them, here or in a manifest.

    `prompts`, a list of texts or a file of them, make CLIP or SigLIP a classifier with those texts
    as its labels. Without them it is an embedding, which answers questions with `text`.

    `inputs` names the further arguments of `forward`, each with its default, as for a `Model`.

    Every weight comes from the source, or this raises `ModelError`. The model's `notes` say what
    was chosen or assumed. A `.pt2` file and a `net.py` are code, and are run.

    Example:
        model = load_model("timm/resnet18.a1_in1k")
        model = load_model("google/siglip-base-patch16-224", prompts=["a cat", "a dog"])
        model = load_model(
            "best.pt",
            arch="timm:resnet50",
            labels=["cat", "dog"],
            input={"size": 224, "mean": 0.5, "std": 0.5, "resize": "squash"},
        )
    """
    return Description(
        source,
        arch=arch,
        labels=labels,
        name=name,
        task=task,
        input=input,
        transform=transform,
        prompts=prompts,
        inputs=inputs,
    ).load()


def _with_prompts_read(manifest: Manifest, prompts: str | Path | Sequence[str]) -> Manifest:
    if manifest.task not in (None, "classification"):
        raise LabelError(
            f"prompts make a classifier, and the task is {manifest.task}. Leave out one of them."
        )
    return replace(manifest, prompts=as_prompts(prompts))


def _assembled(parts: ModelParts, manifest: Manifest, name: str, source: str) -> Model:
    """Make the model of what its source says, with what the manifest states laid over that."""
    if manifest.prompts is not None and not isinstance(parts.network, PromptedClassifier):
        raise no_text_side(source)
    stated_task = manifest.task or parts.task
    task, activation, doubts = as_trained(parts.problem_type, stated_task, manifest.activation)
    assert not isinstance(manifest.transform, str)
    if manifest.transform is None:
        spec: StatedInput = _input(parts, manifest, task, source)
    else:
        spec = manifest.input
        parts.notes = [note for note in parts.notes if not isinstance(note, Guess)]
    own_labels = None if task == "embedding" else parts.labels
    if manifest.labels is not None and not manifest.selection.ignores("labels"):
        # A timm folder's labels are in its network. With a checkpoint, those are other weights'.
        is_timm_folder = is_timm(parts.network) and not parts.input.guessed
        known = timm_labels(parts.network) if is_timm_folder else own_labels
        known = known or configured_labels(parts.network)
        refuse_reordered(as_labels(manifest.labels), known, 'add ignore = ["labels"] to a manifest')
    model = Model(
        parts.network.eval(),
        own_labels if manifest.labels in (None, own_labels) else manifest.labels,
        name=name,
        input=spec,
        transform=manifest.transform,
        activation=activation,
        source=source,
        arch=parts.arch and as_urls(parts.arch),
        arch_args=manifest.arch_args,
        notes=[*parts.notes, *doubts],
        output=manifest.output,
        returns=manifest.returns,
        channels_last=manifest.channels_last,
        task=task,
        threshold=manifest.threshold,
        inputs=manifest.inputs,
    )
    model.prompts = None if manifest.prompts is None else as_prompts(manifest.prompts)
    return model


def _input(parts: ModelParts, manifest: Manifest, task: TaskName | None, source: str) -> InputSpec:
    """Lay the stated keys over the source's own preprocessing, and note any guess in `parts`."""
    usual = parts.input
    if manifest.format is not None:  # All of its keys are written out, whether guessed or not.
        spec = adjusted(usual, manifest.input)
        return replace(spec, guessed=usual.guessed and spec == usual)
    if isinstance(usual, TransformedInput):
        if manifest.input.keys() <= {"color_management"}:
            return replace(usual, **manifest.input)
        usual = replace(usual.plain(), guessed=True)
    usual = task_named(task).usual_input(parts.network, usual)
    doubtful = (
        unstated(manifest.input, parts.unknown_input or ESSENTIAL_KEYS, usual.size)
        if usual.guessed
        else []
    )
    if doubtful and parts.unknown_input:
        advice = how_to_state(doubtful)
        if usual.is_volume or any(isinstance(x, torch.nn.Conv3d) for x in parts.network.modules()):
            advice += f" {HOW_TO_STATE_VOLUMES}"
        raise ModelError(f"{source} does not say how its images are prepared. {advice}")
    if doubtful:
        parts.notes.append(guess_of(doubtful))
    is_guess = any(isinstance(note, Guess) for note in parts.notes)
    return adjusted(usual, {**manifest.input, "guessed": is_guess})


def _with_transforms_size(manifest: Manifest) -> Manifest:
    """State the size that a transform gives, for the architectures that are built for one."""
    size = size_of(manifest.transform) if callable(manifest.transform) else None
    return replace(manifest, input={"size": size, **manifest.input}) if size else manifest


@contextmanager
def _advising_to_save() -> Iterator[None]:
    """Add to a refusal the way that needs no architecture and no statement of preprocessing."""
    try:
        yield
    except ModelError as error:
        is_about_use = isinstance(error, LabelError | QuestionError | TransformError)
        if not is_about_use and "Model.save" not in str(error):
            error.args = (f"{error} {_SAVE_ADVICE}",)
        raise


def _load(location: Path | HubId, manifest: Manifest) -> ModelParts:
    if manifest.format is not None and isinstance(location, Path):
        return reading.load(location, manifest)
    if isinstance(location, HubId):
        manifest.refuse_architecture("A Hub model")
        location = hub.fetch(location)
    if location.name in hub.ADAPTER_WEIGHTS:
        return _load_on_base(location.parent, adapters.read_adapter(location), manifest)
    if location.is_dir() and adapters.has_adapter(location) and not hub.main_weights(location):
        return _load_on_base(location, adapters.read_adapter(location), manifest)
    if (
        shards.is_sharded(location)
        and not manifest.arch
        and hub.has_library_config(location.parent)
    ):
        location = location.parent
    parts = _load_weights(location, manifest, adapters.find(location, manifest))
    parts.notes += adapters.passed_over(location, manifest)
    return parts


def _load_weights(path: Path, manifest: Manifest, adapter: adapters.Adapter | None) -> ModelParts:
    if not hub.main_weights(path):
        folders.refuse_foreign(path)
    if path.is_dir() and hub.has_library_config(path):
        return pretrained.load(path, manifest, adapter)
    file = folders.checkpoint_in(path) if path.is_dir() else path
    return checkpoints.load(file, manifest, adapter)


def _load_on_base(folder: Path, adapter: adapters.Adapter, manifest: Manifest) -> ModelParts:
    """Load an adapter that was saved alone, on the base that its configuration names."""
    named, revision = adapter.config.base, adapter.config.revision
    advice = "In a manifest, give the base as `checkpoint` and this folder as `adapter`."
    if not named or manifest.adapter is not None:
        raise ModelError(f"{folder} is an adapter without its base. {advice}")
    base = next((path for path in (folder / named, Path(named)) if path.exists()), None)
    if base is None and (found := HubId.parse(named)):
        manifest.refuse_architecture("A Hub model")
        base = hub.fetch(found._replace(revision=revision or found.revision))
    if base is None:
        raise ModelError(
            f"{folder} is an adapter for {shorten(named)}, which is not here. {advice}"
        )
    parts = _load_weights(base, manifest, adapter)
    parts.notes.append(Remark.note(f"The adapter's base is {named}."))
    if base.is_dir() and adapters.has_adapter(base) and not base.samefile(folder):
        doubt = "The base has an adapter of its own, which was not merged."
        parts.notes.append(Remark.warning(doubt))
    return parts


def _locate(manifest: Manifest) -> Path | HubId:
    with as_model_error(f"Cannot look for {shorten(manifest.checkpoint)}", "Check the path."):
        path = manifest.folder / Path(manifest.checkpoint).expanduser()
        if path.exists():
            return path
        # A mistyped `runs/best.pt` has the shape of an id, but is not worth asking the Hub for.
        found = HubId.parse(manifest.checkpoint)
        if found and path.suffix.lower() not in _FILE_SUFFIXES:
            return found
        hint = suggestion(path.name, (each.name for each in path.parent.glob("*")))
    raise ModelError(
        f"There is no file or folder {path}.{hint} "
        "Give a path that exists, or a Hub id with its owner, such as timm/resnet50.a1_in1k."
    )


def _default_name(location: Path | HubId) -> str:
    """The id's last part, the folder's name or the file's stem, made safe for a URL."""
    if isinstance(location, HubId):
        name = location.repository.split("/")[1]
    elif location.is_dir():
        name = location.resolve().name
    elif shards.is_sharded(location):
        name = location.absolute().parent.name
    else:
        name = Path(location.name.removesuffix(".tar")).stem
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.-]+", "-", plain)[:128].strip(".-") or "model"
