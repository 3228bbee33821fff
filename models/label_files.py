"""Lists of class names, as text or JSON, in the forms that training code and people write."""

import codecs
import csv
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .errors import LabelError, reason, shorten
from .imagenet import readable
from .label_text import in_order, names_in_text
from .labels import Labels

_LIST_KEYS = (
    "id2label",
    "idx_to_class",
    "class_to_idx",
    "label2id",
    "label_names",
    "class_names",
    "classes",
    "labels",
    "names",
)
_JSON_START = re.compile(r'\s*(\{|\[\s*(["\'\[\]{]|[0-9]+\s*,|$))')


def as_labels(labels: str | Path | Sequence[str]) -> Labels:
    """Labels from a file's path or from the names themselves."""
    if isinstance(labels, Labels):
        return labels
    if isinstance(labels, str | Path):
        return read_labels(Path(labels).expanduser())
    if isinstance(labels, set | frozenset):
        raise LabelError("A set of labels has no order. Give a list, in the order of the outputs.")
    return readable(names_from(labels if isinstance(labels, Mapping) else list(labels)))


def read_labels(path: Path) -> Labels:
    try:
        text = decode(path.read_bytes())
        if path.suffix.lower() == ".json" or _JSON_START.match(text):
            return readable(names_from(json.loads(text, object_pairs_hook=_without_repeats)))
        return readable(names_in_text(text))
    except LabelError as error:
        raise LabelError(f"{path}: {error}") from None
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise LabelError(
            f"Cannot read labels from {path} ({reason(error)}). "
            "Give a UTF-8 text file with one name a line, or a JSON list of names."
        ) from error


def decode(content: bytes) -> str:
    """Text in UTF-8, or in an encoding that its byte order mark names. Code pages are refused."""
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if utf16 else "utf-8-sig")
    if "\0" in text:
        raise ValueError("it is not text")
    return text


def names_from(data: object) -> list[str]:
    """The names in a list, an index-to-name map or a name-to-index map, in the order of indices."""
    if isinstance(data, Mapping):
        for key in _LIST_KEYS:
            if isinstance(data.get(key), Mapping | list | tuple):
                return names_from(data[key])
        return in_order([(key, _name(value)) for key, value in _index_first(data)])
    if isinstance(data, list | tuple) and data:
        return [_name(value) for value in data]
    raise LabelError("There are no labels. Give a list of names, or a map from index to name.")


def embedded_names(content: object) -> list[str] | None:
    """The class names that a training script saved beside its weights, if it did so plainly."""
    if not isinstance(content, Mapping):
        return None
    # "labels" and "names" may as well be a batch's targets or the layers.
    saved = {key: content[key] for key in _LIST_KEYS[:-2] if key in content}
    try:
        return names_from(saved)
    except LabelError:
        return None


def _index_first(data: Mapping[object, object]) -> list[tuple[object, object]]:
    """Pairs of index and name. `{"10": 0, "2": 1}` is a `class_to_idx` of numbered folders."""
    if all(type(value) is int for value in data.values()):
        return [(value, key) for key, value in data.items()]
    return list(data.items())


def _name(value: object) -> str:
    match value:
        case str():
            return value.strip()
        case int() if not isinstance(value, bool):
            return str(value)
        case [str(synset), str(name)] if re.fullmatch(r"n[0-9]{8}", synset):
            return f"{synset} {name}"  # Keras's imagenet_class_index.json
    raise LabelError(
        f"{shorten(repr(value))} is not a class name. "
        "Give a list of names, or a map from index to name."
    )


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    unique: dict[str, object] = {}
    for key, value in pairs:
        if key in unique:
            raise LabelError(f"The key {shorten(key)!r} appears twice. Give each class once.")
        unique[key] = value
    return unique
