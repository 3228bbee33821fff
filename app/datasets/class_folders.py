"""True classes from the names of the folders that images are in."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gradsight.app.datasets.context import Context
from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import quoted, some
from gradsight.app.errors import UserError
from gradsight.models.labels import Labels

_PARENT = -1
"""The depth that stands for the folder next to each image, however deep that lies."""
_MAX_DEPTH = 12
_MAX_UNKNOWN_NAMES = 20
"""A level is given up when unknown names outnumber classes by this many."""
_NUMBER = re.compile(r"[0-9]{1,18}")
_NUMBERED = re.compile(r"(?:class[_ ]+)?([0-9]{1,18})", re.IGNORECASE)
_SYNSET = re.compile(r"n[0-9]{8}")


@dataclass(frozen=True)
class _Level:
    """One level of folders: each item's folder there, and what the model makes of their names."""

    depth: int
    folders: dict[int, str]
    classes: dict[str, int]
    refusals: list[str]

    def preference(self) -> tuple[bool, bool, int, bool, int, int]:
        """Give a sort key that prefers several classes, names over numbers, and many images.

        A lone folder may only wrap the data set, and numbers may be folds or dates. A fixed depth
        comes before `_PARENT`, which takes a subfolder of a class folder for a class.
        """
        return (
            len(self.classes) > 1,
            not all(map(is_number, self.classes)),
            sum(name in self.classes for name in self.folders.values()),
            self.depth != _PARENT,
            len(self.classes),
            self.depth,
        )

    def first_refusal(self, labels: Labels) -> str:
        name = self.refusals[0]
        return f"Folder {quoted(name)}: {labels.refusal(name) or labels.refusal(f'label:{name}')}"


def truths_from_folders(items: Sequence[Item], context: Context) -> dict[int, int]:
    """Give each item's class by its position, from the level of folders that names classes best.

    A level counts only if at least half of its names are classes. So `train/cat/1.jpg` and
    `cat/images/1.jpg` both work, and one folder of many that happens to be called "castle" labels
    nothing.
    """
    labels, stated = context.classes, context.columns.get("folders")
    if stated == "none":
        return {}
    paths = [item.name.split("/")[:-1] for item in items]
    depths = range(_PARENT, min(max(map(len, paths)), _MAX_DEPTH))
    # Where the model has a class that is called by a folder's number, all numbers are names.
    numbers = filter(is_number, {name for path in paths for name in path})
    by_name = stated != "indices" and any(
        class_of_folder(number, labels, by_name=True) is not None for number in numbers
    )
    levels = [_read_level(paths, depth, labels, by_name=by_name) for depth in depths]
    usable = [level for level in levels if len(level.classes) >= max(len(level.refusals), 1)]
    if not usable:
        if len(levels[0].refusals) > 1:
            reason = levels[0].first_refusal(labels)
            context.warn(f"The folders are not used as labels. {reason}")
        return {}

    level = max(usable, key=_Level.preference)
    classes = level.classes
    is_by_number = is_unnamed(labels) or (not by_name and any(map(is_number, classes)))
    if is_by_number:
        classes = _numbered(level, context)
    if not classes:
        return {}
    if level.refusals and level.refusals[0] not in classes:
        context.warn(f"Not every folder names a class. {level.first_refusal(labels)}")
    if (len(classes) == 1 or is_by_number) and not stated:
        examples = some([f"{quoted(name)} as class {index}" for name, index in classes.items()])
        context.warn(f"Folder names were read as labels: {examples}.")
    else:
        examples = some([*map(quoted, classes)])
        context.note(f"Folder names gave the labels: {examples}.")

    truths = {n: classes[name] for n, name in level.folders.items() if name in classes}
    if len(classes) > 1 and not any(map(is_number, classes)):
        # Some class folders may lie at another depth than the rest.
        for position, path in enumerate(paths):
            if position not in truths and (named := [name for name in path if name in classes]):
                truths[position] = classes[named[0]]
    return truths


def is_number(name: str) -> bool:
    return _NUMBER.fullmatch(name) is not None


def class_of_folder(name: str, labels: Labels, *, by_name: bool) -> int | None:
    """Find a folder's class. With `by_name`, a number is a class's name and not an index."""
    if not is_number(name):
        return labels.find(name)
    if not by_name:
        return labels.find(f"index:{name}")
    found = labels.find(f"label:{name}")
    return labels.find(f"label:{int(name)}") if found is None else found


def is_imagenet(labels: Labels) -> bool:
    """Tell whether the classes are WordNet's, whose order never comes from numbered folders."""
    return any(_SYNSET.fullmatch(alias) for aliases in labels.aliases[:1] for alias in aliases)


def is_unnamed(labels: Labels) -> bool:
    """Tell whether the classes are only `class 0`, `class 1` and so on, which a folder may echo."""
    return all(name == f"class {index}" for index, name in enumerate(labels))


def _numbered(level: _Level, context: Context) -> dict[str, int]:
    """Read numbered folders as indices or in sorted order. Unless told which, both must agree."""
    labels, stated = context.classes, context.columns.get("folders")
    if stated == "indices" or (not stated and is_imagenet(labels)):
        return level.classes
    orders = _sorted_orders(set(level.folders.values()), len(labels))
    if stated and len(orders) != 1:
        raise UserError(
            f"Not all {len(labels)} classes have a folder, so the folders' places in sorted order "
            "are unknown; give the model the folders' names as its labels, in its own order."
        )
    if stated or orders == [level.classes]:
        return orders[0]
    context.warn(
        f"The numbered folders, such as {quoted(next(iter(level.classes)))}, are not used as "
        "labels, since ImageFolder and Keras may number them otherwise: they sort folders as text, "
        "and count from 0. If they are classes, set columns to folders=sorted or "
        "folders=indices, and if not, to folders=none."
    )
    return {}


def _sorted_orders(names: Collection[str], count: int) -> list[dict[str, int]]:
    """Give the places that the numbered folders may have among all `count`, sorted as text.

    Where some are missing, those of the training set ran either from 0 or from 1.
    """
    digits = {name: match[1] for name in sorted(names) if (match := _NUMBERED.fullmatch(name))}
    if len(digits) == count:
        return [{name: place for place, name in enumerate(digits)}]
    width = max((len(text) for text in digits.values() if text.startswith("0")), default=1)
    orders = []
    for first in (0, 1):
        trained = sorted(range(first, first + count), key=lambda number: str(number).zfill(width))
        places = {number: place for place, number in enumerate(trained)}
        if all(int(text) in places for text in digits.values()):
            orders.append({name: places[int(text)] for name, text in digits.items()})
    return orders[:1] if orders[:1] == orders[1:] else orders


def _read_level(paths: list[list[str]], depth: int, labels: Labels, *, by_name: bool) -> _Level:
    folders = {n: path[depth] for n, path in enumerate(paths) if len(path) > max(depth, 0)}
    level = _Level(depth, folders, {}, [])
    for name in sorted(set(folders.values())):
        if (index := class_of_folder(name, labels, by_name=by_name)) is not None:
            level.classes[name] = index
        else:
            level.refusals.append(name)
            if len(level.refusals) > len(level.classes) + _MAX_UNKNOWN_NAMES:
                break
    return level
