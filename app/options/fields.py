"""How an option is declared, and the pydantic model that a declaration stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model
from pydantic.fields import FieldInfo

#: Marks an option that names classes, where a number is an index and a text of digits is a name.
CLASSES = "classes"
#: Marks a list whose flag is given once for each member, since a member may hold a comma.
REPEATED = "repeated"
#: An empty form field, or an unset shell variable, counts as left out.
BLANK_IS_NONE = BeforeValidator(lambda v: None if isinstance(v, str) and not v.strip() else v)


@dataclass(frozen=True)
class File:
    """Marks an option that a command or a call may give as a path, and HTTP only as content."""

    most_bytes: int | None = None  #: None for the limit on an image.


def option(default: Any, about: str, *, stored_if_given: bool = False) -> Any:
    """Declare an option's default and description.

    A run is known again by its stored options. So one that an analysis gains after its release is
    `stored_if_given`, and the runs of earlier releases stay the same requests.
    """
    is_default = (lambda value: value == default) if stored_if_given else None
    return Field(default=default, description=about, exclude_if=is_default)


@cache
def model_of(declaration: type) -> type[BaseModel]:
    fields: dict[str, Any] = get_type_hints(declaration, include_extras=True)
    config = ConfigDict(extra="forbid", allow_inf_nan=False)
    return create_model(declaration.__name__, __config__=config, **fields)


@cache
def joined(name: str, *declarations: type, **more: Any) -> type:
    """Declare all the options of these, and more. Of two with one name, the first counts."""
    hints: dict[str, Any] = {}
    for declaration in declarations:
        own = get_type_hints(declaration, include_extras=True)
        hints |= {key: hint for key, hint in own.items() if key not in hints}
    return type(name, (), {"__annotations__": hints | more})


def fields_of(declaration: type) -> dict[str, FieldInfo]:
    return model_of(declaration).model_fields


def file_mark(field: FieldInfo) -> File | None:
    return next((mark for mark in field.metadata if isinstance(mark, File)), None)


def kinds_of(hint: Any) -> set[Any]:
    """Give the types that a value may have, where any list is `list` and any mapping `dict`."""
    origin = get_origin(hint) or hint
    if origin is Annotated:
        return kinds_of(get_args(hint)[0])
    if origin in (Union, UnionType):
        return {kind for member in get_args(hint) for kind in kinds_of(member)}
    return {{Sequence: list, Mapping: dict}.get(origin, origin)}
