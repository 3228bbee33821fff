"""Telling whether two models give the same answers. Evaluations store this, so keep it stable."""

import hashlib
import json
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, Field

from gradsight.models.inputs.spec import InputSpec

if TYPE_CHECKING:
    from gradsight.models import Model


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def stored_input(spec: InputSpec) -> dict[str, Any]:
    return spec.stored()


class ModelIdentity(BaseModel):
    """All about a model that can change a result, and the name that it had."""

    name: str
    sha256: str
    input: dict[str, Any]
    activation: str
    labels_sha256: str
    architecture: str  #: A digest of its operations and code.
    task: str | None = Field(None, exclude_if=lambda task: task is None)  #: None for a classifier.
    threshold: float | None = Field(None, exclude_if=lambda threshold: threshold is None)
    #: In a run of an earlier release, which keeps its own `input`: the same model's input today.
    input_today: dict[str, Any] | None = Field(default=None, exclude_if=lambda keys: keys is None)

    @classmethod
    def of(cls, model: "Model", architecture: str) -> Self:
        spec = stored_input(model.input)
        del spec["guessed"]
        return cls(
            name=model.name,
            sha256=model.sha256,
            input=spec,
            activation=model.activation or "none",
            labels_sha256=digest(list(model.labels)),
            architecture=architecture,
            task=None if model.task == "classification" else model.task,
            threshold=model.task_handler.threshold,
        )

    @property
    def digest(self) -> str:
        """Equal for two models that give the same results, whatever their names."""
        fields = self.model_dump(exclude={"name", "input_today"}, exclude_none=True)
        return digest(fields | {"input": self.input_today or self.input})[:32]
