"""Class names, and the rule by which a user's text picks a class."""

import operator
import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from heapq import nlargest
from typing import Self

from gradsight.models.errors import LabelError, shorten, some

# ASCII only and bounded: int() also takes other scripts' digits, and refuses very long numbers.
_INDEX = re.compile(r"[0-9]{1,18}")
_EXPLICIT = re.compile(r"(index|label)\s*:(.*)", re.IGNORECASE | re.DOTALL | re.ASCII)
_MOST_COMPARED = 500


class Labels(tuple[str, ...]):
    """A model's class names, in the order of its outputs.

    `aliases` gives each class further names, which `resolve` accepts and nothing displays.
    `noun` is what errors call one of them.
    """

    def __new__(cls, names: Iterable[str], *_: object, **__: object) -> Self:
        return super().__new__(cls, names)

    def __init__(
        self, names: Iterable[str], aliases: Iterable[Iterable[str]] = (), *, noun: str = "class"
    ) -> None:
        self._noun = noun
        for index, name in enumerate(self):
            if not isinstance(name, str) or not name.strip():
                raise LabelError(f"Label {index} is {name!r}. Give every class a name, as text.")
        self._exact = _index_by([name.strip()] for name in self)
        self._folded = _index_by([fold(name)] for name in self)
        self.aliases = tuple(map(tuple, aliases))
        self._aliases = _index_by(map(fold, others) for others in self.aliases)

    def __repr__(self) -> str:
        return f"Labels({some(map(repr, self))})"

    def resolve(self, text: str | int) -> int:
        """The index of the class that `text` means, or a `LabelError`.

        An int is an index. Text is an index or a name, and is refused where the two readings
        differ; `index:2` and `label:2` say which is meant. Letter case, and underscores for spaces,
        matter only between names that differ in nothing else. A displayed name beats an alias.
        """
        if not isinstance(text, str):
            return self._by_index(text)
        text = text.strip()
        if explicit := _EXPLICIT.fullmatch(text):
            kind, text = explicit[1].lower(), explicit[2].strip()
            if kind == "label":
                return self._by_name(text)
            return self._by_index(int(text) if _INDEX.fullmatch(text) else text)
        if not _INDEX.fullmatch(text):
            return self._by_name(text)
        index, named = int(text), self._named(text)
        if not named or named == [index]:
            return self._by_index(index)
        if index >= len(self):
            return self._by_name(text)
        raise LabelError(
            f"{text!r} is both the index of {self[index]!r} and the name of class {some(named)}. "
            f"Write index:{text} or label:{text}."
        )

    def find(self, text: str) -> int | None:
        """As `resolve`, but None for a refusal. It is quick, since it seeks no similar names."""
        text = text.strip()
        explicit = _EXPLICIT.fullmatch(text)
        if explicit and explicit[1].lower() == "label":
            named = self._named(explicit[2].strip())
        elif explicit or _INDEX.fullmatch(text):
            try:
                return self.resolve(text)
            except LabelError:
                return None
        else:
            named = self._named(text)
        return named[0] if len(named) == 1 else None

    def refusal(self, text: str) -> str:
        """Why `find` gives None for `text`."""
        try:
            self.resolve(text)
        except LabelError as error:
            return str(error)
        return ""

    def _by_index(self, value: object) -> int:
        if hasattr(value, "__index__") and not isinstance(value, bool):
            index = operator.index(value)
            if 0 <= index < len(self):
                return index
            value = index if index.bit_length() < 64 else "of that size"
        raise LabelError(
            f"There is no {self._noun} with index {shorten(str(value))}. "
            f"Give a whole number from 0 to {len(self) - 1}, or the {self._noun}'s name."
        )

    def _by_name(self, text: str) -> int:
        named = self._named(text)
        if len(named) == 1:
            return named[0]
        if named:
            candidates = some(f"{self[index]!r} (index:{index})" for index in named)
            raise LabelError(
                f"{shorten(text)!r} names {len(named)} classes: {candidates}. Give one of these."
            )
        close = " or ".join(map(repr, self._close_to(text)))
        raise LabelError(
            f"There is no {self._noun} {shorten(text)!r}."
            f"{f' Did you mean {close}?' if close else ''} "
            f"Give a name such as {self[0]!r}, or an index from 0 to {len(self) - 1}."
        )

    def _named(self, text: str) -> list[int]:
        key = fold(text)
        return self._exact.get(text) or self._folded.get(key) or self._aliases.get(key, [])

    def _close_to(self, text: str) -> list[str]:
        """Names that contain `text` as a word ("retriever"), then names that it may misspell."""
        key = fold(shorten(text))
        if not any(letter.isalpha() for letter in key):
            return []
        known = self._aliases | self._folded
        similar = [name for name in self._folded if f" {key} " in f" {name} "]
        # Comparing spellings is slow, so of many names only those that share the most pairs of
        # letters are compared.
        pairs = {key[start : start + 2] for start in range(len(key) - 1)}
        likely = nlargest(_MOST_COMPARED, known, lambda name: sum(p in name for p in pairs))
        similar += get_close_matches(key, likely, cutoff=0.7)
        return list(dict.fromkeys(self[known[name][0]] for name in similar))[:3]


def fold(name: str) -> str:
    """The form in which names are compared. macOS spells accents in folder names decomposed."""
    return " ".join(unicodedata.normalize("NFD", name).casefold().replace("_", " ").split())


def _index_by(names_per_class: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    classes: dict[str, list[int]] = {}
    for index, names in enumerate(names_per_class):
        for name in dict.fromkeys(names):
            classes.setdefault(name, []).append(index)
    return classes
