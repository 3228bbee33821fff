"""Label and box files: those that a user gives, and those that lie among the images."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path

from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import presentable, quoted
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.sources import FileSource, Source
from gradsight.app.stores.sources import FetchedSource

MAX_FILE_BYTES = 64_000_000
"""The limit on a file that is uploaded, or that lies in a folder or an archive."""
MAX_TOTAL_BYTES = 256_000_000
"""The limit on all that `labels` or `boxes` names on this machine, or unpacks to."""

SIDECAR = re.compile(
    r"\.(csv|tsv|txt|li?st|jsonl?|xml|ya?ml|names|cls|xlsx?|ods)$"
    r"|(label|annot|truth|meta)[^/]*\.(mat|np[yz]|parquet|feather|arrow|pkl|h5|ndjson)$",
    re.IGNORECASE,
)
"""Workbooks and labels in binary files are not read, but their owner should hear of that."""


@dataclass(frozen=True)
class AnnotationFile:
    """`name` is its path in its folder or archive. `content` is None if it is too large."""

    name: str
    content: Path | bytes | Source | None
    max_bytes: int = MAX_FILE_BYTES
    #: A picture that Gradsight wrote, or an array beside other images. It is never read.
    is_left_out: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", presentable(self.name))
        if isinstance(self.content, FileSource):
            object.__setattr__(self, "content", self.content.path)

    @property
    def suffix(self) -> str:
        _, dot, suffix = self.name.rpartition("/")[2].rpartition(".")
        return f".{suffix.lower()}" if dot else ""

    @property
    def stem(self) -> str:
        """Its name with neither folders nor suffix."""
        return self.name.rpartition("/")[2].rsplit(".", 1)[0]

    @property
    def title(self) -> str:
        return f"file {quoted(self.name)}"

    def read(self) -> bytes:
        data = self.content
        if isinstance(path := data, Path):
            try:
                with path.open("rb") as file:  # A pipe has no size, so the read is bounded too.
                    fits = path.stat().st_size <= self.max_bytes
                    data = file.read(self.max_bytes + 1) if fits else None
            except OSError as error:
                raise UserError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
        elif isinstance(source := data, Source):
            data = self._fetched(source)
        if not isinstance(data, bytes) or len(data) > self.max_bytes:
            raise TooLargeError(
                f"The {self.title} is larger than {self.max_bytes // 10**6} MB; "
                "keep only what is about the batch's images."
            )
        return data

    def _fetched(self, source: Source) -> bytes | None:
        if isinstance(source, FetchedSource) and source.size > self.max_bytes:
            return None
        try:
            with source.open() as file:
                return file.read()
        except OSError as error:
            raise UserError(f"Cannot read the {self.title}: {error.strerror}.") from error


@dataclass(frozen=True)
class Listing:
    """What a folder, an archive or an upload holds. A sidecar may have labels or boxes."""

    images: list[Item]
    sidecars: list[AnnotationFile] = field(default_factory=list)
    is_table: bool = False  #: Whether the images are rows, whose columns `columns` has named.

    @property
    def left_out(self) -> list[AnnotationFile]:
        """The files that were found among the images, and are not part of them."""
        return [file for file in self.sidecars if file.is_left_out]

    def sidecars_as_items(self) -> list[Item]:
        """Give the sidecars that can be read, for whoever stores or sends them as images are."""
        return [Item(f.name, _source_of(f.content)) for f in self.sidecars if f.content is not None]


@dataclass(frozen=True)
class _Held(Source):
    data: bytes

    def open(self) -> io.BufferedIOBase:
        return io.BytesIO(self.data)


def _source_of(content: Path | bytes | Source) -> Source:
    if isinstance(content, Path):
        return FileSource(content)
    return _Held(content) if isinstance(content, bytes) else content


def is_sidecar(name: str) -> bool:
    return SIDECAR.search(name) is not None
