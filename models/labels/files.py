"""Lists of class names, as text, JSON or YAML, in the forms that training code and people write."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from gradsight.models.errors import LabelError, reason, shorten, some
from gradsight.models.labels import Labels
from gradsight.models.labels.imagenet import readable_labels
from gradsight.models.tables import (
    Row,
    Table,
    TableError,
    decode,
    heading,
    is_json,
    lines_of,
    parse_json,
    whole_number,
)

_CLASS_KEYS = (
    *("id2label", "idx2label", "idx_to_class", "idx2class", "class_to_idx", "class2idx"),
    *("label2id", "label2idx", "label_names", "class_names", "classes", "CLASSES"),
)
# In a checkpoint, these two may be a batch's targets or the layers' names.
_LIST_KEYS = (*_CLASS_KEYS, "labels", "names")
_SETTINGS_KEYS = ("meta", "dataset_meta", "metadata", "hyper_parameters", "hparams", "config")
_NAME_HEADING = re.compile(r"(class|label|category)?names?|labels?|class(es)?|category")
_INDEX_HEADING = re.compile(r"(class|label|category)?(index|idx|id)")
_NUMBERED_LINES = (
    re.compile(r"(?P<index>[0-9]{1,9})(?:\s*[:=|]\s*|[.)]?\s+(?:-\s+)?)(?P<name>\S.*)"),
    re.compile(r"(?P<name>.*?[^\s:=|])(?:\s?[:=|]\s*|\s+)(?P<index>[0-9]{1,9})"),
)
_LONGEST_NUMBERED_LINE = 1000
_COLOUR_HEADING = re.compile(r".*colou?rs?(rgb|hex|code|[rgb])?|rgba?(values?)?|hex(code)?|palette")
_CHANNEL_HEADINGS = ({"r", "g", "b"}, {"red", "green", "blue"})
_COLOUR = re.compile(r"(#|0x)[0-9a-fA-F]{6}|(?<![\w.])(?:[0-9]{1,3}(?:\.[0-9]+)?[,;\s]+){2}[0-9]")
# The labelmap.txt of CVAT's masks, whose lines are label:color_rgb:parts:actions.
_LABEL_MAP_LINE = re.compile(r"([^:]+):(?:[0-9]+,[0-9]+,[0-9]+)?:[^:]*:[^:]*")
# A line of YAML, TOML, Python, XML or TensorFlow's label map, or of Darknet's obj.data.
_SETTINGS_LINE = re.compile(
    rf"nc\s*[:=]\s*[0-9]+$|({'|'.join(_LIST_KEYS)})\s*[:=]\s*[^\s0-9]"
    r"|\w+\s*[:=]\s*[\[{(]|\w+ ?\{|\{\S+:|<\?xml|<(\w+)>.*</\2>",
    re.IGNORECASE,
)


def as_labels(labels: str | Path | Sequence[str]) -> Labels:
    """Labels from a file's path or from the names themselves."""
    if isinstance(labels, Labels):
        return labels
    if isinstance(labels, str | Path):
        return read_labels(Path(labels).expanduser())
    if isinstance(labels, set | frozenset):
        raise LabelError("A set of labels has no order. Give a list, in the order of the outputs.")
    return readable_labels(names_from(labels if isinstance(labels, Mapping) else list(labels)))


def read_labels(path: Path) -> Labels:
    try:
        return readable_labels(names_in(path.read_bytes(), path.name))
    except TableError as error:
        where = f", line {error.line}:" if error.line else ""
        raise LabelError(f"{path}{where} {error}.") from None
    except LabelError as error:
        raise LabelError(f"{path}: {error}") from None
    except (OSError, ValueError) as error:
        raise LabelError(
            f"Cannot read labels from {path} ({reason(error)}). "
            "Give a text file with one name a line, or a JSON list of names."
        ) from error


def names_in(data: bytes, file_name: str) -> list[str]:
    """The class names in a file's bytes. It raises a `LabelError` or a `TableError`."""
    text = decode(data)
    if file_name.lower().endswith((".yaml", ".yml")):
        return _names_in_yaml(text)
    if file_name.lower().endswith(".json") or is_json(text):
        return names_from(parse_json(text))
    return _names_in_text(text)


def names_from(data: object) -> list[str]:
    """The names in a list, an index-to-name map or a name-to-index map, in the order of indices."""
    if isinstance(data, Mapping):
        for key in _LIST_KEYS:
            if isinstance(data.get(key), Mapping | list | tuple):
                return names_from(data[key])
        return _in_order([(key, _name(value)) for key, value in _index_first(data)])
    if isinstance(data, list | tuple) and data:
        return [_name(value) for value in data]
    raise LabelError("There are no labels. Give a list of names, or a map from index to name.")


def embedded_names(content: object, depth: int = 0) -> list[str] | None:
    """Find the class names that a training script saved beside its weights, or in its settings."""
    if not isinstance(content, Mapping) or depth > 2:
        return None
    with suppress(LabelError):
        names = names_from({key: content[key] for key in _CLASS_KEYS if key in content})
        # Among settings, numbers under "classes" pick a part of the data set.
        if depth == 0 or not all(map(_is_number, names)):
            return names
    nested = (embedded_names(content.get(key), depth + 1) for key in _SETTINGS_KEYS)
    return next(filter(None, nested), None)


def _index_first(data: Mapping[object, object]) -> list[tuple[object, object]]:
    """Pairs of index and name. `{"10": 0, "2": 1}` is a `class_to_idx` of numbered folders."""
    as_text = all(isinstance(value, str) and _is_number(value) for value in data.values())
    has_named_keys = not all(_is_number(str(key)) for key in data)
    if all(type(value) is int for value in data.values()) or (as_text and has_named_keys):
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
        f"{shorten(reprlib.repr(value))} is not a class name. "
        "Give a list of names, or a map from index to name."
    )


def _names_in_yaml(text: str) -> list[str]:
    """Read a list or a map, alone or under a key such as the `names` of YOLO's data.yaml."""
    try:
        # Every value stays text, so that a class called "no" does not become False.
        content = yaml.load(text, yaml.BaseLoader)
        names = names_from(content)
    except (yaml.YAMLError, RecursionError, LabelError) as error:
        problem = " ".join(str(error).split())[:200]
        raise LabelError(f"The YAML does not list classes under `names`: {problem}") from None
    count = content.get("nc") if isinstance(content, dict) and "names" in content else None
    if isinstance(count, str) and whole_number(count) != len(names):
        raise LabelError(f"The YAML has {len(names)} names, but nc is {shorten(count)}. Mend one.")
    return names


def _names_in_text(text: str) -> list[str]:
    """Read plain text: one name a line, numbered lines, or a table."""
    lines = [line.strip("\n ") for line in lines_of(text)]
    lines = [line for line in lines if line.strip(',;\t" ') and not line.startswith(("# ", "```"))]
    _refuse_settings(lines)
    if lines and all(map(_LABEL_MAP_LINE.fullmatch, lines)):
        return [line.partition(":")[0].strip() for line in lines]
    if len(lines) == 1:  # All the names on one line.
        lines = [name for row in _split(lines[0]) for name in row.cells if name]
    elif names := _from_table(lines):
        _refuse_colours(names)
        return names
    lines = [line.strip() for line in lines]
    if lines and _NAME_HEADING.fullmatch(heading(lines[0])):
        del lines[0]
    if not lines:
        raise LabelError("There are no labels. Write one class name a line.")
    _refuse_colours(lines)
    if all(line.startswith("- ") for line in lines):
        lines = [line.removeprefix("- ").strip() for line in lines]
    names = [_unquoted(line) for line in lines]
    return _from_numbered(names) or names


def _refuse_settings(lines: list[str]) -> None:
    for number, line in enumerate(map(str.strip, lines)):
        opens_a_list = number > 0 and line.endswith(":") and line[:-1] in _LIST_KEYS
        if opens_a_list or _SETTINGS_LINE.match(line[:_LONGEST_NUMBERED_LINE]):
            raise LabelError(
                f"The line {shorten(line)!r} is a setting or code, and not a class name. If the "
                "file is YAML, end its name in .yaml. Otherwise write one name a line, or a JSON "
                "list."
            )


def _refuse_colours(names: list[str]) -> None:
    coloured = [name for name in names if _COLOUR.search(name[:_LONGEST_NUMBERED_LINE])]
    if 2 * len(coloured) > len(names):
        raise LabelError(
            f"{shorten(coloured[0])!r} holds a colour. Remove the colours, or make a table with "
            "headings such as index,name,color. Give a JSON list if they are part of the names."
        )


def _split(line: str) -> list[Row]:
    rows = Table.of_text(line, bool, "\t;,", "\t").rows
    if any(_INDEX_HEADING.fullmatch(heading(cell)) for cell in rows[0].cells[:2]):
        return [] if len(rows[0].cells) == 2 else rows  # A header with nothing below it.
    return rows


def _in_order(pairs: Sequence[tuple[object, str]]) -> list[str]:
    """The names of (index, name) pairs, whose indices must be exactly 0 to n - 1."""
    if not pairs:
        raise LabelError("There are no labels. List the class names in the order of the outputs.")
    names = {whole_number(str(key).strip()): name for key, name in pairs}
    if absent := [index for index in range(len(pairs)) if index not in names]:
        raise LabelError(
            f"No label has the index {some(absent)}. "
            f"Number the {len(pairs)} classes from 0 to {len(pairs) - 1}, as the outputs are, "
            "or give a JSON list if the numbers are part of the names."
        )
    return [names[index] for index in range(len(pairs))]


def _unquoted(line: str) -> str:
    line = line.rstrip(",;\t ")
    return line[1:-1].replace('""', '"') if re.fullmatch(r'".+"', line) else line


def _is_number(cell: str) -> bool:
    return whole_number(cell) is not None


def _is_index_or_heading(cell: str) -> bool:
    kinds = (_INDEX_HEADING, _NAME_HEADING, _COLOUR_HEADING)
    return _is_number(cell) or any(kind.fullmatch(heading(cell)) for kind in kinds)


def _without_colours(rows: list[Row]) -> list[Row]:
    """The rows from a header on, less the columns that it gives as colours, if there are any."""
    start = next((n for n, row in enumerate(rows) if len(row.cells) > 1), None)
    if start is None or any(map(_is_number, rows[start].cells)):
        return rows
    headings = [heading(cell) for cell in rows[start].cells]
    colours = {text for text in headings if _COLOUR_HEADING.fullmatch(text)}
    for channels in _CHANNEL_HEADINGS:
        if channels <= set(headings):
            colours |= {*channels, "a", "alpha"}
    kept = [n for n, text in enumerate(headings) if text not in colours]
    # A column headed "color" may hold the names themselves, as in `index,color` and `0,red`.
    others = [n for n in kept if not _is_number(rows[-1].cell(n))]
    if not colours or not others:
        return rows
    if any(len(row.cells) > len(headings) for row in rows[start:]):
        raise LabelError("A row has more values than the header. Put each colour in quotes.")
    header = [rows[start].cells[n] for n in kept] if len(kept) > 1 else ["name"]
    body = [Row(row.line, [row.cell(n) for n in kept]) for row in rows[start + 1 :]]
    return [Row(rows[start].line, header), *body]


def _in_row_order(rows: list[Row]) -> list[str] | None:
    """The names under a heading such as `name`, in a table that has no indices."""
    named = [n for n, cell in enumerate(rows[0].cells) if _NAME_HEADING.fullmatch(heading(cell))]
    if len(named) > 1:
        raise LabelError(
            f"The names could be under {' or '.join(repr(rows[0].cells[n]) for n in named[:3])}. "
            "Keep one of those columns."
        )
    return [row.cell(named[0]) for row in rows[1:]] if named else None


def _from_table(lines: list[str]) -> list[str] | None:
    """The names in a table with a column of indices or a header, below any title."""
    written: list[Row] = []
    with suppress(TableError):  # Plain names may hold any quotation marks.
        written = Table.of_text("\n".join(lines), _is_index_or_heading, "\t;,", "\t").rows
    rows = _without_colours(written)
    numbered = [len(row.cells) > 1 and any(map(_is_number, row.cells)) for row in rows]
    if not any(numbered):
        is_headed = len(rows) > 1 and _INDEX_HEADING.fullmatch(heading(rows[0].cells[0]))
        if is_headed and all(_is_number(row.cells[0]) for row in rows[1:]):
            raise LabelError("The classes have indices but no names. Add a column headed name.")
        has_columns = bool(rows) and (rows is not written or len(rows[0].cells) > 1)
        return _in_row_order(rows) if has_columns else None
    start = numbered.index(True)
    start += rows[start].cells == ["", "0"]  # pandas' header for a list that has no name.
    body = rows[start:]
    headings = [heading(cell) for cell in rows[start - 1].cells] if start else []
    indices = [n for n, text in enumerate(headings) if _INDEX_HEADING.fullmatch(text)]
    names = [n for n, text in enumerate(headings) if _NAME_HEADING.fullmatch(text)]
    if not (indices and names) and (sum(numbered) < 2 or 2 * sum(numbered) <= len(body)):
        return None

    width = len(headings) if names and len(headings) > 1 else 2
    filled = [[cell for cell in row.cells if cell] for row in body]
    if width == 2 and all(len(cells) == 2 for cells in filled):  # It may have empty columns.
        body = [Row(row.line, cells) for row, cells in zip(body, filled, strict=True)]
    if odd := [row for row in body if len(row.cells) > width or len(row.cells) < 2]:
        raise LabelError(
            f"The row {shorten(', '.join(odd[0].cells))!r} does not have {width} values. "
            "Give each class an index and a name, under the headings index and name."
        )
    numeric = [n for n in range(width) if all(_is_number(row.cell(n)) for row in body)]
    # Under the heading "label" or "class" there may be either indices or names.
    names = [n for n in names if n not in numeric] or (names if indices else [])
    names = names or [n for n in range(width) if n not in numeric]
    indices = indices or [n for n in numeric if n not in names] or [0]
    if len(indices) > 1 and len(numeric) < width:  # pandas' row numbers give way to a named column.
        indices = [n for n in indices if headings[n : n + 1] != [""]]
    return _only_reading(body, headings, indices, names or list(range(width)))


def _only_reading(
    body: list[Row], headings: list[str], indices: list[int], names: list[int]
) -> list[str]:
    """The names, if all pairs of these columns that give a list of classes give the same one."""
    readings: dict[tuple[str, ...], str] = {}
    refusals = []
    for index, name in ((i, n) for i in indices[:10] for n in names[:10] if i != n):
        try:
            found = _in_order([(row.cell(index), row.cell(name)) for row in body])
        except LabelError as error:
            refusals.append(error)
        else:
            shown = [
                repr(headings[n]) if headings[n:] else f"column {n + 1}" for n in (name, index)
            ]
            readings.setdefault(tuple(found), " numbered by ".join(shown))
    if len(readings) > 1:
        raise LabelError(
            f"The classes could be {' or '.join(list(readings.values())[:3])}. "
            "Keep two columns, under the headings index and name."
        )
    if not readings:
        raise refusals[0] if refusals else LabelError("No column holds the classes' names.")
    return list(next(iter(readings)))


def _from_numbered(lines: list[str]) -> list[str] | None:
    """The names in lines such as `0 cat` or `cat 0`.

    The numbers are part of the names where they are large, as in `Boeing 737`, or where the names
    would repeat without them, as in `1 star` and `2 stars`. ImageNet has a few repeats of its own.
    """
    if len(lines) < 2 or max(map(len, lines)) > _LONGEST_NUMBERED_LINE:
        return None
    for form in _NUMBERED_LINES:
        pairs = [(int(m["index"]), m["name"]) for line in lines if (m := form.fullmatch(line))]
        if len(pairs) < len(lines) or max(pairs)[0] > len(lines):
            continue
        distinct = {name.casefold().removesuffix("s") for _, name in pairs}
        if len(distinct) > 0.9 * len(pairs) and len(dict(pairs)) == len(pairs):
            return _in_order(pairs)
    return None
