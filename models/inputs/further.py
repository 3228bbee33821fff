"""What a further argument of `forward` takes, and the check of its values. It needs no torch."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gradsight.models.errors import QuestionError, shorten, suggestion

#: Stands for the default of a second view, which is a blank image in the model's preprocessing.
VIEW = "image"
NumberKind = Literal["float", "integer", "boolean"]
_TYPES: dict[NumberKind, type] = {"float": np.float32, "integer": np.int64, "boolean": np.bool_}
_BOOLEANS = {"true": 1, "false": 0}
_NUMBER = re.compile(r"[^\s,;|\[\]()]+")


@dataclass(frozen=True)
class FurtherInput:
    """One further argument of `forward`, for one image."""

    shape: tuple[int, ...]
    kind: NumberKind
    default: Any  #: A number or a list. It is None for a view.
    is_view: bool = False  #: Whether it has the image's shape, and so may be given as an image.
    categories: int | None = None  #: For an index into an embedding, how many there are.

    def checked(self, name: str, given: Any) -> NDArray[Any]:
        """Give numbers, or their text, in this input's shape and type."""
        values = numbers_in(given)
        if values is None or not values.size:
            shown = shorten(repr(given), 60)
            raise QuestionError(f"The input {name} is {shown}; give {self.wanted}.")
        if values.squeeze().shape != tuple(side for side in self.shape if side != 1):
            raise QuestionError(
                f"The input {name} is {_counted(values.shape)}; give {self.wanted}."
            )
        if (wrong := values[~self._fits(values)]).size:
            raise QuestionError(f"The input {name} has the value {wrong[0]:g}; give {self.wanted}.")
        return values.reshape(self.shape).astype(_TYPES[self.kind])

    @property
    def wanted(self) -> str:
        """Say in words what it takes."""
        numbers = _counted(self.shape)
        if self.is_view:
            return f"an image, or {numbers}"
        if self.categories is not None:
            return f"{numbers}, whole and from 0 to {self.categories - 1}"
        limits = {"float": "finite", "integer": "whole", "boolean": "0 or 1"}
        return f"{numbers}, {limits[self.kind]}"

    def _fits(self, values: NDArray[np.float64]) -> NDArray[np.bool_]:
        fits: NDArray[np.bool_] = np.abs(values) <= np.finfo(np.float32).max
        if self.kind != "float" or self.categories:
            fits &= (values == values.round()) & (np.abs(values) < 2**53)
        if count := 2 if self.kind == "boolean" else self.categories:
            fits &= (values >= 0) & (values < count)
        return fits


def numbers_in(given: Any) -> NDArray[np.float64] | None:
    """Read a number, a list, an array or a tensor, or text such as `61`, `[1, 2]` or `1 2`."""
    try:
        if isinstance(given, str):
            given = _parsed(given)
        elif isinstance(given, list) and given and all(isinstance(x, str) for x in given):
            given = [_number(word) for word in given]  # One cell of a table for each number.
        values = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    except (ValueError, RecursionError):
        return None
    return values.astype(np.float64) if values.dtype.kind in "biuf" else None


def plain_numbers(values: NDArray[Any]) -> Any:
    """Give a number or a list for JSON, with float32's 0.1 as 0.1 and not as 0.10000000149."""
    return (values.astype(str).astype(float) if values.dtype.kind == "f" else values).tolist()


def check_names(given: Iterable[str], known: Mapping[str, FurtherInput]) -> None:
    """Raise for a name that is no input of the model."""
    for name in given:
        if not known:
            raise QuestionError("The model takes no further inputs; leave inputs out.")
        if name not in known:
            hint = suggestion(name, known) or f" It has {', '.join(known)}."
            raise QuestionError(f"The model has no input {shorten(name)!r}.{hint}")


def _parsed(text: str) -> Any:
    if text.lstrip().startswith("[["):
        return json.loads(text)
    return [_number(word) for word in _NUMBER.findall(text)]


def _number(word: str) -> float:
    return float(_BOOLEANS.get(word.lower(), word))


def _counted(shape: tuple[int, ...]) -> str:
    sides = [str(side) for side in shape if side != 1]
    return f"{' x '.join(sides)} numbers" if sides else "one number"
