"""Reads one file that a call names by a URL, or is given as a file object."""

from collections.abc import Callable
from typing import IO, Any, TypeGuard, TypeVar

from gradsight.app.errors import image_too_large
from gradsight.app.settings import Settings, read_settings
from gradsight.app.stores.files import StoredFile
from gradsight.app.stores.finding import unreadable
from gradsight.models.stores import is_url

_Other = TypeVar("_Other")


def fetched(
    given: _Other | IO[bytes], limits: Callable[[], Settings] = read_settings
) -> _Other | bytes:
    """Give the bytes of a URL or of a file object, and any other value as it is."""
    if is_url(given):
        return _download(given, limits().max_image_bytes)
    return content_of(given) if is_file_object(given) else given  # type: ignore[return-value]


def is_file_object(value: object) -> TypeGuard[IO[bytes]]:
    return callable(getattr(value, "read", None))


def content_of(file: IO[bytes]) -> bytes:
    return first_bytes(file, 0) + file.read()


def first_bytes(file: IO[bytes], count: int) -> bytes:
    """Read from a file's start, even if it has just been written, and so is at its end."""
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    if not isinstance(data := file.read(count), bytes):
        raise TypeError('give a file that is open for bytes, as in open(path, "rb")')
    return data


def name_of(file: Any) -> str | None:
    """Give the path or URL with which a file was opened, by `open` or by fsspec."""
    names = (getattr(file, attribute, None) for attribute in ("full_name", "name"))
    return next((name for name in names if isinstance(name, str) and name), None)


def _download(url: str, most: int) -> bytes:
    try:
        file = StoredFile.at(url)
        if file.size > most:
            raise image_too_large(most)
        return file.read(0, file.size)
    except OSError as error:
        raise unreadable(url, error) from None
