"""Options as the text of a flag or a form's field, and back."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic.fields import FieldInfo

from gradsight.app.errors import UserError
from gradsight.app.options.fields import CLASSES, kinds_of
from gradsight.app.settings import comma_separated


def from_text(name: str, field: FieldInfo, text: str) -> Any:
    """Read a list or a mapping. Any other value stays text, which its check converts."""
    kinds, text = kinds_of(field.annotation), text.strip()
    is_object = list not in kinds or text.startswith("{")
    if dict in kinds and str not in kinds and is_object:
        try:
            return json.loads(text, object_pairs_hook=_without_repeats)
        except (ValueError, RecursionError) as error:
            raise UserError(f'{name} must be JSON, such as {{"name": 1}} ({error}).') from None
    if list in kinds:
        return [] if text.lower() == "none" else _members(field, text)
    return None if text.lower() in ("none", "null") and str not in kinds else text


def to_text(name: str, field: FieldInfo, value: Any) -> str:
    if CLASSES in field.metadata:
        value = named_classes(value)
    if isinstance(value, str | int | float):
        return str(value)
    try:
        return json.dumps(value)
    except TypeError as error:
        raise UserError(f"{name} goes to the server as JSON, but: {error}.") from None


def named_classes(value: Any) -> Any:
    """Write each index as `index:N`, since as text it could also be a class's name."""
    if isinstance(value, int):
        return f"index:{value}"
    if isinstance(value, Mapping):
        return {named_classes(key): each for key, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [named_classes(each) for each in value]
    return value


def json_list(text: str) -> list[Any] | None:
    """Read text that may be a JSON list, or may be something else, such as a path."""
    with suppress(ValueError, RecursionError):
        if isinstance(members := json.loads(text), list):
            return members
    return None


def _members(field: FieldInfo, text: str) -> list[Any]:
    """Classes come as text in JSON too, so `[1]` is a class's name."""
    members = json_list(text)
    if members is None or (CLASSES in field.metadata and not all(type(m) is str for m in members)):
        return comma_separated(text)
    return members


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it has one key twice")
    return found
