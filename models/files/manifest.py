"""The TOML file that says what a checkpoint cannot: its architecture, labels and preprocessing."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradsight.models.errors import ModelError, as_model_error, require_known
from gradsight.models.files.weights import WeightSelection
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.stated import INPUT_KEYS, input_keys
from gradsight.models.parts import Activation, Returns, TaskName
from gradsight.models.tables import decode

_KEYS: dict[str, tuple[type | tuple[type, ...], str]] = {
    "name": (str, "text"),
    "arch": (str, "text, such as 'timm:resnet50'"),
    "checkpoint": (str, "a path or a Hub id"),
    "task": (str, "classification, regression, embedding, segmentation or detection"),
    "threshold": ((int, float), "a probability, such as 0.5"),
    "labels": ((str, list), "a path or a list of names"),
    "activation": (str, "softmax or sigmoid"),
    "output": ((str, int), "a position or a key in what the network returns"),
    "returns": (str, "logits, probabilities or log_probabilities"),
    "channels_last": (bool, "true or false"),
    "head_activation": (str, "the name of an activation, such as 'relu'"),
    "final_activation": (str, "the name of an activation, such as 'sigmoid'"),
    "adapter": (str, "a path"),
    "weights": (str, "a prefix, such as 'state_dict'"),
    "ignore": (list, "a list of prefixes"),
    "arch_args": (dict, "a table"),
    "input": (dict, "a table"),
}


@dataclass(frozen=True)
class Manifest:
    """The user's description of a model. Relative paths start at `folder`."""

    checkpoint: str
    folder: Path = Path()
    name: str | None = None
    arch: str | None = None
    arch_args: Mapping[str, Any] = field(default_factory=dict)
    task: TaskName | None = None
    threshold: float | None = None
    labels: str | Path | Sequence[str] | None = None
    activation: Activation | None = None
    output: str | int | None = None
    returns: Returns | None = None
    channels_last: bool | None = None
    head_activation: str | None = None
    final_activation: str | None = None
    adapter: str | None = None
    selection: WeightSelection = field(default_factory=WeightSelection)
    input: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> tuple[int, int] | None:
        return InputSpec(size=self.input["size"]).size if "size" in self.input else None

    def refuse_architecture(self, what: str) -> None:
        """Raise if an architecture is named for a source that has its own, and would ignore it."""
        if self.arch or self.arch_args:
            raise ModelError(f"{what} has its own architecture. Leave out arch and arch_args.")


def read_manifest(path: Path) -> Manifest:
    with as_model_error(
        f"Cannot read the manifest {path}",
        "Write it as TOML in UTF-8, with forward slashes in paths.",
    ):
        data = tomllib.loads(decode(path.read_bytes()))
    try:
        _check(data)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    if isinstance(data.get("labels"), str):
        data["labels"] = path.parent / Path(data["labels"]).expanduser()
    selection = WeightSelection(data.pop("weights", None), tuple(data.pop("ignore", ())))
    return Manifest(folder=path.parent, selection=selection, **data)


def _check(data: dict[str, Any]) -> None:
    for key, value in data.items():
        if key in INPUT_KEYS:
            raise ModelError(f"The key {key!r} is out of place. Move it below [input].")
        require_known(key, _KEYS)
        kind, wanted = _KEYS[key]
        if not isinstance(value, kind):
            raise ModelError(f"The key {key!r} is {value!r}. Make it {wanted}.")
    if not data.get("checkpoint"):
        raise ModelError('It names no weights. Add a line such as checkpoint = "best.pt".')
    if not all(prefix and isinstance(prefix, str) for prefix in data.get("ignore", ())):
        raise ModelError("The key 'ignore' holds more than names. Make it a list of prefixes.")
    if misplaced := _KEYS.keys() & data.get("input", {}).keys():
        raise ModelError(f"The key {min(misplaced)!r} is out of place. Move it above [input].")
    input_keys(data.get("input", {}))
