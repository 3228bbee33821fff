"""Checking options against their declaration."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from gradsight.app.errors import validated
from gradsight.app.options.fields import fields_of, kinds_of, model_of

_Options = TypeVar("_Options", bound=Mapping[str, Any])


def checked(declaration: type[_Options], given: Mapping[str, Any], prefix: str = "") -> _Options:
    """Give every option, with its default if it was left out. In a terminal, `prefix` is `--`."""
    lists = [
        name for name, field in fields_of(declaration).items() if list in kinds_of(field.annotation)
    ]
    given = {name: _as_list(value) if name in lists else value for name, value in given.items()}
    return cast(_Options, dict(validated(model_of(declaration), given, prefix=prefix)))


def part_of(declaration: type[_Options], options: Mapping[str, Any]) -> _Options:
    """Give the options of `declaration`, with the values that any of them has in `options`."""
    return checked(declaration, given_of(declaration, options))


def given_of(declaration: type, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in fields_of(declaration) if name in options}


def as_stored(declaration: type, options: Mapping[str, Any]) -> dict[str, Any]:
    return model_of(declaration).model_construct(**options).model_dump(warnings=False)


def _as_list(value: Any) -> Any:
    """Take an array, a tensor, a set or an iterator for a list, and a lone name for its member."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | int):
        return [value]
    is_collection = isinstance(value, Iterable) and not isinstance(value, Mapping | bytes)
    return list(value) if is_collection else value
