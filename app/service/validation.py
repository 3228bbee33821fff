"""Turning what a user gave into a checked request, with one error that names the field."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from gradsight.app.errors import UserError

_Model = TypeVar("_Model", bound=BaseModel)


def validated(kind: type[_Model], given: Mapping[str, Any], *, prefix: str = "") -> _Model:
    """`prefix` goes before a field's name, as `--` does in the terminal."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        name = prefix + ".".join(map(str, first["loc"][:2]))
        if first["type"] == "extra_forbidden":
            raise UserError(f"Unknown option {name}; use {', '.join(kind.model_fields)}.") from None
        raise UserError(f"{name} is {repr(first['input'])[:100]}: {first['msg']}.") from None
