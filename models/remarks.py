"""What Gradsight tells a user beside a result."""

from collections.abc import Iterable
from typing import Literal, Self

Level = Literal["note", "warning"]


class Remark(str):
    """A sentence with a level. A warning casts doubt on a result, and a note says how it came."""

    level: Level

    @classmethod
    def note(cls, text: str) -> Self:
        remark = cls(text)
        remark.level = "note"
        return remark

    @classmethod
    def warning(cls, text: str) -> Self:
        remark = cls(text)
        remark.level = "warning"
        return remark


def texts(remarks: Iterable[Remark], level: Level) -> list[str]:
    """Pick the remarks of one level, as plain strings."""
    return [str(remark) for remark in remarks if remark.level == level]
