"""Label and box files: those that a user gives, and those that lie among the images."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from gradsight.app.datasets.items import Item
from gradsight.app.datasets.names import presentable, quoted
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.sources import FileSource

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
    content: Path | bytes | None
    max_bytes: int = MAX_FILE_BYTES
    is_own_output: bool = False  #: A picture that Gradsight wrote, which is never read.

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", presentable(self.name))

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
        if not isinstance(data, bytes) or len(data) > self.max_bytes:
            raise TooLargeError(
                f"The {self.title} is larger than {self.max_bytes // 10**6} MB; "
                "keep only what is about the batch's images."
            )
        return data


@dataclass(frozen=True)
class Listing:
    """What a folder, an archive or an upload holds. A sidecar may have labels or boxes."""

    images: list[Item]
    sidecars: list[AnnotationFile] = field(default_factory=list)

    @property
    def overlays(self) -> list[AnnotationFile]:
        """Gradsight's own pictures, which were found among the images and are not part of them."""
        return [file for file in self.sidecars if file.is_own_output]

    def sidecars_on_disk(self) -> list[Item]:
        return [
            Item(f.name, FileSource(f.content))
            for f in self.sidecars
            if isinstance(f.content, Path)
        ]


def is_sidecar(name: str) -> bool:
    return SIDECAR.search(name) is not None
