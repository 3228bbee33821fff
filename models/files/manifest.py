"""The TOML file that says what a checkpoint cannot: its architecture, labels and preprocessing."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

from gradsight.models.errors import ModelError, as_model_error, require_known
from gradsight.models.files.weights import WeightSelection
from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.inputs.stated import INPUT_KEYS, input_keys
from gradsight.models.inputs.transforms import Transform
from gradsight.models.parts import Activation, Returns, TaskName
from gradsight.models.stores import is_url
from gradsight.models.tables import decode

SAVED_FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    """The user's description of a model. Each key has its TOML type, and words for that."""

    checkpoint: Annotated[str, str, "a path, a URL or a Hub id"]
    name: Annotated[str | None, str, "text"] = None
    arch: Annotated[str | None, str, "text, such as 'timm:resnet50'"] = None
    arch_args: Annotated[Mapping[str, Any], dict, "a table"] = field(default_factory=dict)
    task: Annotated[TaskName | None, str, "the name of a task, such as 'regression'"] = None
    threshold: Annotated[float | None, int | float, "a probability, such as 0.5"] = None
    labels: Annotated[str | Path | Sequence[str] | None, str | list, "a path or a list"] = None
    prompts: Annotated[str | Path | Sequence[str] | None, str | list, "a path or a list"] = None
    activation: Annotated[Activation | None, str, "softmax or sigmoid"] = None
    output: Annotated[str | int | None, str | int, "a position or a key in the output"] = None
    returns: Annotated[Returns | None, str, "logits, probabilities or log_probabilities"] = None
    channels_last: Annotated[bool | None, bool, "true or false"] = None
    head_activation: Annotated[str | None, str, "an activation's name, such as 'relu'"] = None
    final_activation: Annotated[str | None, str, "an activation's name, such as 'tanh'"] = None
    adapter: Annotated[str | None, str, "a path"] = None
    weights: Annotated[str | None, str, "a prefix, such as 'state_dict'"] = None
    ignore: Annotated[Sequence[str], list, "a list of prefixes"] = ()
    input: Annotated[Mapping[str, Any], dict, "a table"] = field(default_factory=dict)
    #: The further arguments of `forward`, with their defaults.
    inputs: Annotated[Mapping[str, Any], dict, "a table"] = field(default_factory=dict)
    transform: Annotated[str | Transform | None, str, "text, such as 'net.py:transform'"] = None
    #: The version of a folder that `Model.save` wrote.
    format: Annotated[int | None, int, "a whole number"] = None
    folder: Path = Path()  #: Where relative paths start. It is not a key.

    @property
    def selection(self) -> WeightSelection:
        return WeightSelection(self.weights, tuple(self.ignore))

    @property
    def code_file(self) -> str | None:
        """The user's Python file, if the architecture is in one."""
        file = (self.arch or "").rpartition(":")[0]
        return file if file.endswith(".py") else None

    @property
    def transform_file(self) -> str | None:
        """The user's Python file, if the transform is named by one."""
        return self.transform.rpartition(":")[0] if isinstance(self.transform, str) else None

    @property
    def size(self) -> tuple[int, ...] | None:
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
    for key in ("labels", "prompts"):
        if isinstance(data.get(key), str) and not is_url(data[key]):
            data[key] = path.parent / Path(data[key]).expanduser()
    return Manifest(folder=path.parent, **data)


def _check(data: dict[str, Any]) -> None:
    kinds = get_type_hints(Manifest, include_extras=True)
    del kinds["folder"]
    if data.get("format", SAVED_FORMAT) != SAVED_FORMAT:
        raise ModelError(
            f"It is a saved model of format {data['format']!r}, and this Gradsight reads format "
            f"{SAVED_FORMAT}. Upgrade Gradsight, or save the model again with this one."
        )
    for key, value in data.items():
        if key in INPUT_KEYS:
            raise ModelError(f"The key {key!r} is out of place. Move it below [input].")
        require_known(key, kinds)
        _, kind, wanted = get_args(kinds[key])
        if not isinstance(value, kind):
            raise ModelError(f"The key {key!r} is {value!r}. Make it {wanted}.")
    if not data.get("checkpoint"):
        raise ModelError('It names no weights. Add a line such as checkpoint = "best.pt".')
    if not all(prefix and isinstance(prefix, str) for prefix in data.get("ignore", ())):
        raise ModelError("The key 'ignore' holds more than names. Make it a list of prefixes.")
    if misplaced := kinds.keys() & data.get("input", {}).keys():
        raise ModelError(f"The key {min(misplaced)!r} is out of place. Move it above [input].")
    input_keys(data.get("input", {}))
