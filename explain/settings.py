"""Typed settings of methods and benchmarks. One declaration gives the checks and the schema."""

import dataclasses
import math
import numbers
import reprlib
import types
import typing
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, TypeVar

from gradsight.explain.errors import SettingError

_T = TypeVar("_T")
_JSON_TYPES = {
    int: "integer",
    float: "number",
    bool: "boolean",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


def setting(
    default: _T,
    about: str,
    *,
    low: float | None = None,
    above: float | None = None,
    high: float | None = None,
) -> _T:
    """A dataclass field that users may set over HTTP and in the terminal too."""
    bounds = {"minimum": low, "exclusiveMinimum": above, "maximum": high}
    metadata = {"about": about, "bounds": {k: v for k, v in bounds.items() if v is not None}}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str
    default: Any
    about: str
    bounds: dict[str, float]
    kinds: tuple[Any, ...]

    def checked(self, value: Any) -> Any:
        """Return `value`, with a numpy number converted to Python's, or raise `SettingError`."""
        if list[int] in self.kinds and isinstance(value, list | tuple):
            whole_number = dataclasses.replace(self, kinds=(int,))
            return [whole_number.checked(item) for item in value]
        for kind in self.kinds:
            if _is_a(value, kind) and (kind not in (int, float) or self._within_bounds(value)):
                return kind(value) if kind in (int, float) else value
        expected = " or ".join(map(self._describe, self.kinds))
        raise SettingError(f"{self.name} must be {expected}, not {reprlib.repr(value)}")

    def schema(self) -> dict[str, Any]:
        options = list(self._json_options())
        kind = options[0] if len(options) == 1 else {"anyOf": options}
        return {**kind, "default": self.default, "description": self.about}

    def _json_options(self) -> Iterator[dict[str, Any]]:
        for kind in self.kinds:
            base = typing.get_origin(kind) or kind
            if base is Literal:
                yield {"type": "string", "enum": list(typing.get_args(kind))}
            elif base in _JSON_TYPES:
                yield {"type": _JSON_TYPES[base], **(self.bounds if kind in (int, float) else {})}

    def _within_bounds(self, value: float) -> bool:
        low, high = self.bounds.get("minimum", -math.inf), self.bounds.get("maximum", math.inf)
        return low <= value <= high and value > self.bounds.get("exclusiveMinimum", -math.inf)

    def _describe(self, kind: Any) -> str:
        if typing.get_origin(kind) is Literal:
            return f"one of {', '.join(typing.get_args(kind))}"
        if kind in (int, float):
            words = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to"}
            limits = [f"{words[key]} {value:,}" for key, value in self.bounds.items()]
            return " ".join(["a whole number" if kind is int else "a number", *limits])
        if (typing.get_origin(kind) or kind) is dict:
            return 'names with values, such as {"steps": 8}'
        names = {
            type(None): "null",
            list[float]: "a list of numbers",
            list[int]: "a list of those",
            str: "a string",
            bool: "true or false",
        }
        return names.get(kind) or f"a {kind.__name__}"


def settings_of(cls: type) -> dict[str, Setting]:
    return _declared(cls)


@cache
def _declared(cls: type) -> dict[str, Setting]:
    hints = typing.get_type_hints(cls)
    return {
        f.name: Setting(f.name, f.default, **f.metadata, kinds=_kinds(hints[f.name]))
        for f in dataclasses.fields(cls)
        if f.metadata
    }


class Configurable:
    """A dataclass whose `setting` fields are checked when it is built."""

    def __post_init__(self) -> None:
        for name, declared in settings_of(type(self)).items():
            setattr(self, name, declared.checked(getattr(self, name)))

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting's value, defaults included."""
        return {name: getattr(self, name) for name in settings_of(type(self))}


def _kinds(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _is_a(value: Any, kind: Any) -> bool:
    if typing.get_origin(kind) is Literal:
        return isinstance(value, str) and value in typing.get_args(kind)
    if kind in (int, float):
        number: Any = numbers.Integral if kind is int else numbers.Real
        return isinstance(value, number) and not isinstance(value, bool) and abs(value) < 1e30
    if kind == list[float]:
        return isinstance(value, list | tuple) and all(_is_a(item, float) for item in value)
    return isinstance(value, typing.get_origin(kind) or kind)
