"""`ModelParts`, which every way of loading a model returns."""

from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from gradsight.models.inputs.preprocessing import InputSpec
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark

Activation = Literal["softmax", "sigmoid"]
TaskName = Literal["classification", "regression", "embedding", "segmentation", "detection"]
Returns = Literal["logits", "probabilities", "log_probabilities"]

WITHOUT_HEAD = Remark.note("The model is a classifier, so its head is left out of the embedding.")


@dataclass
class ModelParts:
    """A loaded network and what its source says about it, before the user's overrides apply."""

    network: nn.Module
    input: InputSpec
    arch: str | None = None
    labels: Labels | None = None
    notes: list[Remark] = field(default_factory=list)
    task: TaskName | None = None
    problem_type: object = None  #: As transformers names it, if the network does not hold it.
    #: The keys of `input` for which the source gives no ground even for a guess.
    unknown_input: tuple[str, ...] = ()
