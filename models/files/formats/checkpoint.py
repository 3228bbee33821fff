"""`Checkpoint`, which the reader of every format returns."""

from dataclasses import dataclass, field

from torch import Tensor

from gradsight.models.files.formats.records import SavedLayer
from gradsight.models.remarks import Remark

DAMAGED = "Copy, download or save it again."


@dataclass
class Checkpoint:
    """A file's content. Nesting is spelled with dots: `state_dict.model.conv1.weight`."""

    tensors: dict[str, Tensor]
    strings: dict[str, str] = field(default_factory=dict)
    nested_under: list[str] = field(default_factory=list)
    """The top-level keys that hold a dict, as opposed to being the first level of a flat name."""
    settings: dict[str, int] = field(default_factory=dict)
    """The names of other values, such as numbers and hyperparameters, with the length of each."""
    labels: list[str] | None = None
    verified: bool = False
    """Whether the file has a checksum. One that did not match has raised already."""
    networks: dict[str, SavedLayer] = field(default_factory=dict)
    """The modules that were pickled whole, by the prefix of their tensors' names."""
    layer_names: list[str] = field(default_factory=list)
    """The layers that torch lists beside a state dict, in order, those without weights included."""
    notes: list[Remark] = field(default_factory=list)
