"""Answers that are read from a file which is already open, so that no deletion cuts them short."""

import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO
from zipfile import ZipFile

from fastapi.responses import StreamingResponse

_BLOCK = 2**20


class Download(StreamingResponse):
    """Sends all of `file`. That is closed with the response, whether it was sent or not."""

    def __init__(self, file: BinaryIO, media_type: str | None = None) -> None:
        weakref.finalize(self, file.close)
        headers = {"Content-Length": str(file.seek(0, os.SEEK_END))}
        file.seek(0)
        super().__init__(iter(partial(file.read, _BLOCK), b""), 200, headers, media_type)


def spooled(lines: Iterable[bytes]) -> BinaryIO:
    """An open temporary file of these lines."""
    file = TemporaryFile()  # noqa: SIM115
    try:
        file.writelines(lines)
    except BaseException:
        file.close()
        raise
    return file


def zipped(paths: Iterable[Path]) -> BinaryIO:
    """Pack these files, by their names, into an open temporary file."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(TemporaryFile())
        with ZipFile(file, "w") as archive:
            for path in paths:
                archive.write(path, path.name)
        on_failure.pop_all()
    return file
