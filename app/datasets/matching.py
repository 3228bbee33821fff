"""Finds the image that a name in a label or box file means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

from gradsight.app.datasets.names import presentable, quoted, some, split_path
from gradsight.app.datasets.tool_names import as_uploaded, without_marks, without_url
from gradsight.app.errors import UserError
from gradsight.app.imaging.formats import IMAGE_SUFFIX, has_image_suffix

Positions = tuple[int, ...]
_Entry = TypeVar("_Entry")
_MAX_PATH_PARTS = 12
"""Only this many trailing parts of a path are compared, which bounds the size of the index."""
_RENAMED = 5  #: The looseness of a name that an annotation tool has changed.
_NUMBERED = re.compile(r"([0-9]+)(?:[.,]0+)?(\.[a-z][a-z0-9]{1,4})?")


class NameIndex:
    """Looks images up by a name that may have more folders or fewer, another case or no suffix.

    One path must be the end of the other, so `dogs/1.jpg` never finds `cats/1.jpg`. A name that is
    a number may also have other leading zeros, and any may have an annotation tool's marks. `names`
    has each image's name by its position.
    """

    def __init__(self, names: Mapping[int, str]) -> None:
        self.names = names
        self._exact = _positions_by(names)

    def find(self, name: str) -> tuple[Positions, int]:
        """The positions of the images that fit best, and how loose the fit is: 0 is exact."""
        name = presentable(name)
        if found := self._exact.get(name.replace("\\", "/").removeprefix("./")):
            return found, 0
        path = normalised(name)
        found, looseness = self._loose.find(path)
        if not found and (number := _unpadded(path)):
            found, looseness = self._numbered.find(number)
            looseness += 2
        return (found, looseness) if found else (self._find_renamed(name, path), _RENAMED)

    def _find_renamed(self, name: str, path: str) -> Positions:
        """Take a tool's marks off the name or off the images', but never off both."""
        address = normalised(without_url(name))
        original = without_marks(address)
        if address != path and (found := self._loose.find(address)[0]):
            return found
        if original == address:
            return self._unmarked.find(address)[0]
        return self._loose.find(original)[0] or self._as_uploaded.find(original)[0]

    def example(self) -> str:
        return quoted(next(iter(self.names.values())))

    @cached_property
    def _loose(self) -> "_Endings":
        return _Endings({position: normalised(name) for position, name in self.names.items()})

    @cached_property
    def _unmarked(self) -> "_Endings":
        return self._changed_by(without_marks)

    @cached_property
    def _as_uploaded(self) -> "_Endings":
        return self._changed_by(as_uploaded)

    def _changed_by(self, change: Callable[[str], str]) -> "_Endings":
        paths = self._loose.paths.items()
        return _Endings({n: new for n, path in paths if (new := change(path)) != path})

    @cached_property
    def _numbered(self) -> "_Endings":
        unpadded = ((position, _unpadded(path)) for position, path in self._loose.paths.items())
        return _Endings({position: path for position, path in unpadded if path})


class _Endings:
    """Normalised paths, by their trailing parts, with or without the suffix.

    A file spells all its names in one way or a few, so each way is indexed when it is first met.
    """

    def __init__(self, paths: Mapping[int, str]) -> None:
        self.paths = paths
        self._depths = {path.count("/") for path in paths.values()}
        self._indexes: dict[tuple[int, bool, bool], dict[str, Positions]] = {}

    def find(self, path: str) -> tuple[Positions, int]:
        if found := self._ending_in(path, whole=True):
            return found, 1
        found = self._ending_in(path, whole=False)
        while not found and (path := path.partition("/")[2]):
            found = self._ending_in(path, whole=True)
        return found, 2

    def _ending_in(self, path: str, *, whole: bool) -> Positions:
        """Those that are `path`, or if not `whole` those that have more folders before it."""
        depth = path.count("/")
        if not path or (whole and depth not in self._depths):
            return ()
        found = has_image_suffix(path) and self._index(depth, whole, True).get(path)
        return found or self._index(depth, whole, False).get(path, ())

    def _index(self, depth: int, whole: bool, with_suffix: bool) -> dict[str, Positions]:
        if (index := self._indexes.get((depth, whole, with_suffix))) is None:
            endings = {}
            for position, path in self.paths.items():
                extra = path.count("/") - depth
                if extra >= 0 and whole == (extra == 0):
                    ending = path.split("/", extra)[-1]
                    is_cut = not with_suffix and has_image_suffix(ending)
                    endings[position] = IMAGE_SUFFIX.sub("", ending) if is_cut else ending
            index = self._indexes[depth, whole, with_suffix] = _positions_by(endings)
        return index


def _positions_by(names: Mapping[int, str]) -> dict[str, Positions]:
    """Tuples of numbers, unlike a million lists, cost the garbage collector nothing."""
    positions: dict[str, Positions] = {}
    shared = defaultdict(list)
    for position, name in names.items():
        if name in positions:
            shared[name].append(position)
        else:
            positions[name] = (position,)
    for name, others in shared.items():
        positions[name] += tuple(others)
    return positions


def group_by_image(
    entries: Iterable[_Entry],
    name_of: Callable[[_Entry], str],
    index: NameIndex,
    error: Callable[[_Entry, str], UserError],
) -> tuple[dict[int, list[_Entry]], list[_Entry]]:
    """Each image's rows or files by its position, and the strays, which are never guessed at."""
    groups: dict[int, list[_Entry]] = {}
    closest: dict[int, int] = {}
    strays: list[_Entry] = []
    for entry in entries:
        found, looseness = index.find(name_of(entry))
        if len(found) > 1:
            names = some([quoted(index.names[position]) for position in found[:3]], len(found))
            problem = f"{quoted(name_of(entry))} could be {names}; add its folder, or rename one"
            raise error(entry, problem)
        if not found or looseness > closest.setdefault(position := found[0], looseness):
            strays.append(entry)
        elif looseness < closest[position]:
            strays += groups[position]
            groups[position], closest[position] = [entry], looseness
        else:
            groups.setdefault(position, []).append(entry)

    # An upload called `1.jpg` fits both `cats/1.jpg` and `dogs/1.jpg`, but is only one of them.
    for position, group in groups.items():
        for first, entry in pairwise(group):
            if normalised(name_of(entry)) != normalised(name_of(first)):
                raise error(
                    entry,
                    f"{quoted(name_of(entry))} and {quoted(name_of(first))} both fit the image "
                    f"{quoted(index.names[position])}; send the images in their folders, as an "
                    "archive",
                )
    if strays and not groups:
        raise error(
            strays[0],
            f"{quoted(name_of(strays[0]))} is not in the batch, nor is any other image named "
            f"there; name images as the batch does, such as {index.example()}",
        )
    return groups, strays


def normalised(name: str) -> str:
    """The form in which paths are compared. An upload cannot tell `"` from `%22` in a name."""
    name = unicodedata.normalize("NFKC", name).casefold().replace("%22", '"')
    if "/" not in name and "\\" not in name:
        return name
    return "/".join(split_path(name)[-_MAX_PATH_PARTS:])


def _unpadded(path: str) -> str:
    """`a/7.jpg` for `a/007.jpg`, and `7` for pandas' `7.0`. Empty if the name is not a number."""
    folder, slash, name = path.rpartition("/")
    match = _NUMBERED.fullmatch(name)
    return f"{folder}{slash}{match[1].lstrip('0') or '0'}{match[2] or ''}" if match else ""
