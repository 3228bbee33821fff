"""Noticing that a user's file changes, or goes away, while a run reads it."""

from collections.abc import Hashable, Iterable, Sequence

from gradsight.app.datasets import Item


class FileWatch:
    """Make it before the files' digest is taken, so that no change can fall between the two."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._items = items
        self._stamps = [_stamp(item) for item in items]

    def changed(self, positions: Iterable[int] | None = None) -> list[int]:
        """Find those of these files, or of all, that have been touched since the start."""
        positions = range(len(self._items)) if positions is None else positions
        return [n for n in positions if _stamp(self._items[n]) != self._stamps[n]]


def _stamp(item: Item) -> Hashable:
    try:
        sources = () if item.error else (item.source, *item.views.values())
        return tuple(source.stamp() for source in sources)
    except OSError:
        return None
