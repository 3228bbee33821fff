"""Cleans up file names from other systems, and formats them for messages."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Protocol

JUNK = re.compile(
    r"(^|/)(\.|(__macosx|\$recycle\.bin|system volume information"
    r"|@eadir|thumbs\.db|dicomdir)(/|$))"
    r"|\.tiff?\.(ovr|msk)$",  # GDAL keeps a scene's overviews and its mask in TIFFs beside it.
    re.IGNORECASE,
)
_SPLIT = re.compile(
    r"(?:(?<![a-z])|(?<=train))(train|val|test)(?:ing|id|idation)?"
    r"(?=(?:val|set|data|dataset|images?|imgs?|labels?|masks?)?(?![a-z]))"
)
_WORD_START = re.compile("(?<=[a-z])(?=[A-Z])")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def presentable(name: str) -> str:
    """`name` as NFC text that is safe in JSON, a database and a terminal.

    macOS stores accents decomposed. Bytes that were not UTF-8, which Python holds as surrogates,
    become replacement characters.
    """
    if name.isascii() and name.isprintable():
        return name
    return unicodedata.normalize("NFC", _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", name))


def split_path(name: str) -> list[str]:
    """The parts of a Windows or POSIX path."""
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


def is_junk(part: str) -> bool:
    """Whether a file or folder is hidden, or is a system's bookkeeping."""
    return JUNK.search(part) is not None


def quoted(text: str) -> str:
    """A user's text in quotes, made printable and shortened for a one-line message."""
    return f"'{presentable(text if len(text) <= 120 else text[:60] + '...' + text[-57:])}'"


def some(examples: Collection[str], total: int | None = None, *, most: int = 3) -> str:
    """The first few examples, so that a message stays short however much went wrong."""
    shown = list(islice(examples, most))
    rest = (len(examples) if total is None else total) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


class _Named(Protocol):
    @property
    def name(self) -> str: ...


def some_named(things: Sequence[_Named]) -> str:
    """Quote the names of the first few images or files."""
    return some([quoted(each.name) for each in things[:3]], len(things))


def splits_in(name: str) -> set[str]:
    """The parts of a data set that `train_images`, `TestSet` or `instances_val2017` means."""
    return set(_SPLIT.findall(_WORD_START.sub(" ", name).lower()))


def may_be_in(splits: set[str], path: str) -> bool:
    """Whether the file at `path` is not in a folder of some other part of the data set."""
    return not splits or not (own := splits_in(path.rpartition("/")[0])) or bool(own & splits)
