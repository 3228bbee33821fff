"""Telling whether two models give the same answers. Evaluations store this, so keep it stable."""

import hashlib
import json
from dataclasses import asdict
from typing import Any, Self

from pydantic import BaseModel

from gradsight.models import Model


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class ModelRecord(BaseModel):
    """All about a model that can change a row, and the name that it had."""

    name: str
    sha256: str
    input: dict[str, Any]
    activation: str
    labels_sha256: str

    @classmethod
    def of(cls, model: Model) -> Self:
        spec = asdict(model.input)
        del spec["guessed"]
        return cls(
            name=model.name,
            sha256=model.sha256,
            input=json.loads(json.dumps(spec)),
            activation=model.activation,
            labels_sha256=digest(list(model.labels)),
        )

    @property
    def identity(self) -> str:
        """Equal for two models that give the same rows."""
        return digest(self.model_dump(exclude={"name"}))[:32]
