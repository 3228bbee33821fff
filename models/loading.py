"""`load_model`: from whatever the user names to a `Model`."""

import re
import threading
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from gradsight.models.errors import (
    ModelError,
    as_model_error,
    shorten,
    suggestion,
)
from gradsight.models.files import hub
from gradsight.models.files.hub import HubId
from gradsight.models.files.manifest import Manifest, read_manifest
from gradsight.models.inputs.stated import (
    ESSENTIAL_KEYS,
    Guess,
    StatedInput,
    adjusted,
    guess_of,
    how_to_state,
    input_keys,
    unstated,
)
from gradsight.models.inputs.timm_config import is_timm, timm_labels
from gradsight.models.labels.files import as_labels
from gradsight.models.model import Model, checked_name, refuse_reordered
from gradsight.models.networks import checkpoints, pretrained
from gradsight.models.networks.adapters import files as adapters
from gradsight.models.parts import ModelParts, TaskName
from gradsight.models.remarks import Remark
from gradsight.models.tasks import task_named
from gradsight.models.tasks.configured import as_trained, configured_labels

_FILE_SUFFIXES = (".toml", ".safetensors", ".pt", ".pth", ".pt2", ".bin", ".ckpt", ".tar", ".onnx")
_FOLDER_SUFFIXES = (".json", ".safetensors", ".bin")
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

    def load(self) -> Model:
        manifest = self._manifest()
        # Read the labels first, so that a mistake in them is reported before a download or a large
        # file.
        if manifest.labels is not None:
            manifest = replace(manifest, labels=as_labels(manifest.labels))
        task_named(manifest.task)
        location = _locate(manifest)
        named_after = Path(self.source) if self._is_manifest else location
        name = _default_name(named_after) if manifest.name is None else checked_name(manifest.name)
        with _LOADING, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            return _assembled(_load(location, manifest), manifest, name, str(self.source))

    def files(self) -> list[Path]:
        """List the paths that `load` reads, whether they exist or not, and a folder's files.

        Modules that a net.py imports are left out, as is a base that only an adapter names.
        """
        paths, labels = [Path(self.source).expanduser()], self.labels
        with suppress(ModelError):  # An unreadable manifest names no further files.
            manifest = self._manifest()
            labels = manifest.labels
            named = [manifest.checkpoint, manifest.adapter, manifest.code_file]
            paths += [manifest.folder / Path(name).expanduser() for name in named if name]
        if isinstance(labels, str | Path):
            paths.append(Path(labels).expanduser())
        for path in list(paths):
            if path.is_dir():
                paths += sorted(file for file in path.glob("*") if file.suffix in _FOLDER_SUFFIXES)
            elif (beside := path.parent / hub.ADAPTER_CONFIG).is_file():
                paths.append(beside)
        return list(dict.fromkeys(paths))

    @property
    def _is_manifest(self) -> bool:
        return str(self.source).lower().endswith(".toml")

    def _manifest(self) -> Manifest:
        """Lay the other fields over the manifest that `source` is, or over an empty one."""
        if not str(self.source).strip():
            raise ModelError(
                "No model was named. Give a Hub id, a folder, a checkpoint or a manifest."
            )
        manifest, arch = Manifest(str(self.source)), self.arch
        if self._is_manifest:
            manifest = read_manifest(Path(self.source).expanduser())
            if arch and replace(manifest, arch=arch).code_file:
                # An argument is relative to the working directory, and not to the manifest.
                arch = str(Path(arch).expanduser().absolute())
        return replace(
            manifest,
            arch=arch or manifest.arch,
            labels=manifest.labels if self.labels is None else self.labels,
            name=manifest.name if self.name is None else self.name,
            task=self.task or manifest.task,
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
) -> Model:
    """Load an image model on the CPU, in float32 and in evaluation mode.

    `source` is a Hugging Face Hub id or a folder in that form (timm or transformers), a checkpoint
    whose architecture `arch` names, a `torch.export` `.pt2`, or a `.toml` manifest. A path that
    exists comes before a Hub id. The other arguments override a manifest's.

    `input` is the preprocessing: an `InputSpec`, or a dict of only the keys to override. A source
    that says nothing of its input, such as a `net.py`, needs it or a manifest's `[input]`.

    Every weight comes from the source, or this raises `ModelError`. The model's `notes` say what
    was chosen or assumed. A `.pt2` file and a `net.py` are code, and are run.

    Example:
        model = load_model("timm/resnet18.a1_in1k")
        model = load_model(
            "best.pt",
            arch="timm:resnet50",
            labels=["cat", "dog"],
            input={"size": 224, "mean": 0.5, "std": 0.5, "resize": "squash"},
        )
    """
    return Description(source, arch=arch, labels=labels, name=name, task=task, input=input).load()


def _assembled(parts: ModelParts, manifest: Manifest, name: str, source: str) -> Model:
    """Make the model of what its source says, with what the manifest states laid over that."""
    stated_task = manifest.task or parts.task
    task, activation, doubts = as_trained(parts.problem_type, stated_task, manifest.activation)
    usual = task_named(task).usual_input(parts.network, parts.input)
    doubtful = (
        unstated(manifest.input, parts.unknown_input or ESSENTIAL_KEYS) if usual.guessed else []
    )
    if doubtful and parts.unknown_input:
        raise ModelError(
            f"{source} does not say how its images are prepared. {how_to_state(doubtful)}"
        )
    if doubtful:
        parts.notes.append(guess_of(doubtful))
    is_guess = any(isinstance(note, Guess) for note in parts.notes)
    spec = adjusted(replace(usual, guessed=is_guess), manifest.input)
    own_labels = None if task == "embedding" else parts.labels
    if manifest.labels is not None and not manifest.selection.ignores("labels"):
        # A timm folder's labels are in its network. With a checkpoint, those are other weights'.
        is_timm_folder = is_timm(parts.network) and not parts.input.guessed
        known = timm_labels(parts.network) if is_timm_folder else own_labels
        known = known or configured_labels(parts.network)
        refuse_reordered(as_labels(manifest.labels), known, 'add ignore = ["labels"] to a manifest')
    return Model(
        parts.network.eval(),
        manifest.labels or own_labels,
        name=name,
        input=spec,
        activation=activation,
        source=source,
        arch=parts.arch,
        arch_args=manifest.arch_args,
        notes=[*parts.notes, *doubts],
        output=manifest.output,
        returns=manifest.returns,
        channels_last=manifest.channels_last,
        task=task,
        threshold=manifest.threshold,
    )


def _load(location: Path | HubId, manifest: Manifest) -> ModelParts:
    if isinstance(location, HubId):
        manifest.refuse_architecture("A Hub model")
        location = hub.fetch(location)
    if location.name in hub.ADAPTER_WEIGHTS:
        return _load_on_base(location.parent, adapters.read_adapter(location), manifest)
    if location.is_dir() and adapters.has_adapter(location) and not hub.has_weights(location):
        return _load_on_base(location, adapters.read_adapter(location), manifest)
    load = pretrained.load if location.is_dir() else checkpoints.load
    parts = load(location, manifest, adapters.find(location, manifest))
    parts.notes += adapters.passed_over(location, manifest)
    return parts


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
    load = pretrained.load if base.is_dir() else checkpoints.load
    parts = load(base, manifest, adapter)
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
    else:
        name = Path(location.name.removesuffix(".tar")).stem
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.-]+", "-", plain)[:128].strip(".-") or "model"
