"""Noticing that the files of a served model have changed, and that their writer has finished."""

import os
from contextlib import suppress
from pathlib import Path

from gradsight.app.errors import USER_ERRORS, UserError, in_one_line
from gradsight.models.loading import Description

_Stamps = dict[Path, tuple[int, ...]]


class ModelFiles:
    """The files of one model. Create this before the model is loaded, so that no change is missed.

    They are polled, because notifications miss a swapped symlink and a network file system.
    """

    def __init__(self, description: Description) -> None:
        self.description = description
        description.fetch()
        self._seen = self._tried = self._stamps()
        self._once_present = set(self._seen)

    def have_settled(self) -> bool:
        """Whether they differ from those last tried, and have not changed since the last call."""
        if self.description.is_in_a_store:
            self.description.fetch()
        before, self._seen = self._seen, self._stamps()
        self._once_present |= self._seen.keys()
        return before == self._seen != self._tried

    def changed(self) -> bool:
        """Whether they have changed again since they settled."""
        return self._stamps() != self._seen

    def mark_tried(self) -> None:
        self._tried = self._seen

    def require_present(self) -> None:
        """A folder that has vanished would otherwise be taken for a Hub id, and be downloaded."""
        gone = self._once_present - self._seen.keys()
        if missing := [path for path in self.description.files() if path in gone]:
            raise UserError(f"{missing[0]} is gone. Put it back, or put a new one in its place.")

    def public_message(self, error: BaseException) -> str:
        """The error without its folders, since a server's paths are not its users' business."""
        text = str(error) if isinstance(error, USER_ERRORS) else in_one_line(error)
        paths = (
            form for path in self.description.files() for form in (path, os.path.realpath(path))
        )
        folders = {Path(path).parent for path in paths}
        for folder in sorted(folders, key=lambda each: -len(each.parts)):
            text = text.replace(f"{folder}{os.sep}", "") if folder.name else text
        return text

    def _stamps(self) -> _Stamps:
        """The change time shows a copy that keeps the size and the modification time."""
        stamps: _Stamps = {}
        for path in self.description.files():
            with suppress(OSError):
                found = path.stat()
                times = found.st_size, found.st_mtime_ns, found.st_ctime_ns
                # A folder's own times change with every log or draft that is written into it.
                stamps[path] = () if path.is_dir() else (found.st_ino, *times)
        return stamps
