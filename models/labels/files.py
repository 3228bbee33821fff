"""Lists of class names, as text, JSON or YAML, in the forms that training code and people write.

- Text has a name on each line, which may be numbered from 0, as in `0 cat` or `cat 0`.
- A table has the columns `index` and `name`. With no indices, the names count in order.
- JSON is `["cat"]`, `{"0": "cat"}` or `{"cat": 0}`, alone or under a key such as `id2label`.
- YAML is a list or a map, alone or under `names`, as in YOLO's data.yaml.
- CVAT's labelmap.txt has lines such as `cat:128,0,0::`.
"""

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
    lines_of,
    parse,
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
_COLOUR_HEADING = re.compile(r".*colou?r.*|rgb.*|[rgba]|red|green|blue|alpha")
_COLOUR = re.compile(r"(#|0x)[0-9a-fA-F]{6}|(?<![\w.])(?:[0-9]{1,3}(?:\.[0-9]+)?[,;\s]+){2}[0-9]")
# The labelmap.txt of CVAT's masks, whose lines are label:color_rgb:parts:actions.
_LABEL_MAP_LINE = re.compile(r"([^:]+):(?:[0-9]+,[0-9]+,[0-9]+)?:[^:]*:[^:]*")
# A line of YAML, TOML, Python, XML or TensorFlow's label map, or of Darknet's obj.data.
_SETTINGS_LINE = re.compile(
    rf"nc\s*[:=]\s*[0-9]+$|({'|'.join(_LIST_KEYS)})\s*[:=]\s*[^\s0-9]"
    r"|\w+\s*[:=]\s*[\[{(]|\w+ ?\{|\{\S+:|[\[{]\s*[\"']|<\?xml|<(\w+)>.*</\2>",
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
    if file_name.lower().endswith((".yaml", ".yml")):
        return _names_in_yaml(decode(data))
    content = parse(data, file_name)
    return _names_in_text(content) if isinstance(content, str) else names_from(content)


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
        has_names = isinstance(content, dict) and isinstance(content.get("names"), dict | list)
        names = names_from(content["names"] if has_names else content)
    except (yaml.YAMLError, RecursionError, LabelError) as error:
        problem = " ".join(str(error).split())[:200]
        raise LabelError(f"The YAML does not list classes under `names`: {problem}") from None
    count = content.get("nc") if has_names else None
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
        cells = Table.of_text(lines[0], bool, "\t;,", "\t").rows[0].cells
        is_header = any(_INDEX_HEADING.fullmatch(heading(cell)) for cell in cells)
        lines = [] if is_header and len(cells) == 2 else list(filter(None, cells))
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


def _is_heading(cell: str) -> bool:
    return any(kind.fullmatch(heading(cell)) for kind in (_INDEX_HEADING, _NAME_HEADING))


def _is_index_or_heading(cell: str) -> bool:
    return _is_number(cell) or _is_heading(cell)


def _from_table(lines: list[str]) -> list[str] | None:
    """Read a table with a heading for names or indices, or else pairs of index and name."""
    try:
        rows = Table.of_text("\n".join(lines), _is_index_or_heading, "\t;,", "\t").rows
    except TableError:  # Plain names may hold any quotation marks.
        return None
    numbered = [len(row.cells) > 1 and any(map(_is_number, row.cells)) for row in rows]
    start = numbered.index(True) if any(numbered) else 1  # A title and a header lie above.
    header = [heading(cell) for cell in rows[start - 1].cells] if rows and start else []
    has_indices = any(map(_INDEX_HEADING.fullmatch, header)) and _is_number(rows[-1].cells[0])
    if has_indices or (len(header) > 1 and any(map(_is_heading, header))):
        return _under_header(header, rows[start:])
    if sum(numbered) < 2 or 2 * sum(numbered) <= len(rows) - start:
        return None
    # pandas heads a list that has no name with ",0".
    pairs = [list(filter(None, row.cells)) for row in rows[start:] if row.cells != ["", "0"]]
    _refuse_other_widths([cells for cells in pairs if len(cells) != 2], 2)
    left, right = zip(*pairs, strict=True)
    if left != right and sorted(left) == sorted(right):
        raise LabelError("Either column could hold the indices. Head them index and name.")
    indices, names = (left, right) if all(map(_is_number, left)) else (right, left)
    return _in_order(list(zip(indices, names, strict=True)))


def _under_header(header: list[str], rows: list[Row]) -> list[str]:
    """Read the column of names, in the order of any indices beside it."""
    _refuse_other_widths([row.cells for row in rows if len(row.cells) > len(header)], len(header))
    columns = [[row.cell(n) for row in rows] for n in range(len(header))]
    numeric = [n for n, cells in enumerate(columns) if all(map(_is_number, cells))]
    # Under the heading "label" or "class" there may be either indices or names.
    named = [n for n, text in enumerate(header) if _NAME_HEADING.fullmatch(text)]
    indices = [n for n, text in enumerate(header) if _INDEX_HEADING.fullmatch(text)]
    words = [n for n in range(len(header)) if n not in numeric + indices]
    names = [n for n in named if n in words] or words or named or sorted({*numeric} - {*indices})
    others = [n for n in numeric if n not in names and not _COLOUR_HEADING.fullmatch(header[n])]
    # pandas' row numbers, which have no heading, give way to a column that has one.
    indices = indices or [n for n in others if header[n]] or others
    if len(names) > 1 or len(indices) > 1:
        choices = " or ".join(repr(header[n]) for n in (names if len(names) > 1 else indices)[:3])
        raise LabelError(
            f"The classes could be under {choices}. Keep two columns, headed index and name."
        )
    if not names or not any(columns[names[0]]):
        raise LabelError("The classes have no names. Give them in a column headed name.")
    if not indices:
        return columns[names[0]]
    return _in_order(list(zip(columns[indices[0]], columns[names[0]], strict=True)))


def _refuse_other_widths(odd: list[list[str]], width: int) -> None:
    if odd:
        raise LabelError(
            f"The row {shorten(', '.join(odd[0]))!r} does not have {width} values. "
            "Give each class an index and a name, under the headings index and name."
        )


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
