"""Fetch a model's folder from the Hugging Face Hub, or from its cache if there is no network."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import huggingface_hub as hf  # It imports each of its parts only when that is first used.
from torch import Tensor

from gradsight.models.errors import ModelError, as_model_error, reason
from gradsight.models.files import shards

log = logging.getLogger("gradsight")

# In order of preference. Only one is fetched, since repositories hold the same weights many times.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.json", "vocab.txt"),
    *("spiece.model", "tokenizer.model", "sentencepiece.bpe.model"),
)
_TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
#: What timm, transformers and PEFT keep in a model's folder, beside the weights.
SETTINGS_FILES = ("config.json", ADAPTER_CONFIG, *PROCESSOR_FILES, *_TOKENIZER_FILES)

_SECONDS_TO_ANSWER = 3
_ID = re.compile(r"(?:hf[-_]hub:)?(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)


class HubId(NamedTuple):
    """`owner/name`, with an optional `@revision`."""

    repository: str
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        return cls(match[1], match[2]) if (match := _ID.fullmatch(text)) else None


def fetch(model: HubId) -> Path:
    """The folder of a model as it is on the Hub now, or as it is cached if the Hub does not say."""
    try:
        commit = _current_commit(model)
    except Exception as unanswered:
        return _from_cache(model, unanswered)
    try:
        return _gather(partial(_file, model, commit))
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(_failure(model.repository, error)) from error


def read_config(folder: Path) -> dict[str, Any]:
    """Read a folder's config.json, which is empty if there is none."""
    path = folder / "config.json"
    if not path.is_file():
        return {}
    with as_model_error(f"Cannot read {path}", "Copy or download the folder again."):
        return dict(json.loads(path.read_bytes()))


def main_weights(folder: Path) -> Path | None:
    """Find the file that holds a folder's weights under a standard name, or their index."""
    return next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)


def has_library_config(folder: Path) -> bool:
    """Tell whether timm or transformers saved the folder."""
    return not read_config(folder).keys().isdisjoint({"architecture", "model_type"})


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARY_FILES)


def weight_files(folder: Path) -> list[Path]:
    """The file that holds a folder's weights, or its shards."""
    if (path := main_weights(folder)) is None:
        if graphs := sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]):
            raise ModelError(f"{folder} has only an ONNX export. Give its file: {graphs[0]}.")
        raise ModelError(
            f"{folder} has no weights. Put model.safetensors or pytorch_model.bin in it."
        )
    return shards.files_of(path)


def read_weights(folder: Path) -> dict[str, Tensor]:
    return shards.read_joined(weight_files(folder)).tensors


def _current_commit(model: HubId) -> str | None:
    """Ask the Hub with one request. Without a network, a download would retry for 23 seconds."""
    url = hf.hf_hub_url(model.repository, "config.json", revision=model.revision)
    try:
        return hf.get_hf_file_metadata(url, timeout=_SECONDS_TO_ANSWER).commit_hash
    except hf.errors.RemoteEntryNotFoundError as error:  # An adapter has no config.json.
        headers = error.response.headers
        commit: str | None = headers.get(hf.constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
        return commit


def _file(model: HubId, commit: str | None, name: str) -> Path:
    """One file of `commit`. The Hub is asked unless the cache holds it, or knows it is absent."""
    repository, revision = model
    cached = partial(hf.try_to_load_from_cache, repository, name)
    known = cached(revision=revision)
    if isinstance(known, str):
        if Path(known).parent.name == commit:
            return Path(known)
    elif commit and known is not None and cached(revision=commit):
        raise hf.errors.EntryNotFoundError(name)
    # Downloading by the revision's name moves that name in the cache, for later use offline.
    path = Path(hf.hf_hub_download(repository, name, revision=revision))
    if commit and commit not in path.parts:
        raise ModelError(f"{repository} changed on the Hub while it was fetched. Load it again.")
    return path


def _from_cache(model: HubId, unanswered: Exception) -> Path:
    repository, revision = model

    def cached(name: str) -> Path:
        return Path(hf.hf_hub_download(repository, name, revision=revision, local_files_only=True))

    try:
        folder = _gather(cached)
    except (OSError, ValueError):
        raise ModelError(_failure(repository, unanswered)) from unanswered
    if not isinstance(unanswered, hf.errors.OfflineModeIsEnabled):
        log.warning("Using %s as it is cached, since: %s", repository, reason(unanswered))
    processor = hf.try_to_load_from_cache(repository, PROCESSOR_FILES[0], revision=revision)
    if processor is None and (folder / ADAPTER_CONFIG).is_file():
        log.warning(
            "The cache does not say whether %s has its own preprocessing. Load it once online.",
            repository,
        )
    return folder


def _gather(get: Callable[[str], Path]) -> Path:
    try:
        adapter = get(ADAPTER_CONFIG)
    except hf.errors.EntryNotFoundError:
        return _gather_model(get)
    _first(get, ADAPTER_WEIGHTS)
    # An adapter's repository may hold its own preprocessing and labels, or the whole base.
    _gather_any(get, PROCESSOR_FILES)
    with suppress(hf.errors.EntryNotFoundError):
        _gather_model(get)
    return adapter.parent


def _gather_model(get: Callable[[str], Path]) -> Path:
    folder = get("config.json").parent
    if shards.is_sharded(weights := _first(get, WEIGHT_FILES)):
        for shard in shards.shard_names(weights):
            get(shard)
    # A timm config.json includes the preprocessing, but transformers keeps it in another file.
    if "architecture" not in (config := read_config(folder)):
        _first(get, PROCESSOR_FILES)
        _gather_any(get, PROCESSOR_FILES)
    if "text_config" in config:
        _gather_any(get, _TOKENIZER_FILES)
    return folder


def _gather_any(get: Callable[[str], Path], names: Sequence[str]) -> None:
    """Fetch each of the files, so that which one is read does not depend on what was cached."""
    for name in names:
        with suppress(hf.errors.EntryNotFoundError):
            get(name)


def _first(get: Callable[[str], Path], names: Sequence[str]) -> Path:
    """Fetch the first of the files that exists, or raise the error of the preferred one."""
    for name in names:
        with suppress(hf.errors.EntryNotFoundError):
            return get(name)
    return get(names[0])


def _failure(repository: str, error: Exception) -> str:
    if isinstance(error, hf.errors.GatedRepoError):
        return f"{repository} is gated. Accept its terms on the Hub and set HF_TOKEN."
    if isinstance(error, hf.errors.RepositoryNotFoundError | hf.errors.RevisionNotFoundError):
        return (
            f"{repository} is neither a path here nor a model (or revision) on the Hugging Face "
            "Hub. Check the spelling; for a private model, set HF_TOKEN."
        )
    is_unreached = isinstance(error, hf.errors.LocalEntryNotFoundError)
    if isinstance(error, hf.errors.EntryNotFoundError) and not is_unreached:
        return (
            f"{repository} lacks a file that timm and transformers classifiers have "
            f"({reason(error)}). Download its checkpoint and give that with --arch."
        )
    return (
        f"{repository} is not a path here, is not in the cache, and could not be downloaded from "
        f"the Hugging Face Hub ({reason(error.__cause__ or error)}). Check the id and the network, "
        "or copy the model's folder here and give its path."
    )
