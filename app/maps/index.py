"""A map's row, the names of its files, and its line in `index.csv`."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from pydantic import Field

from gradsight.app.datasets.names import split_path
from gradsight.app.imaging.draw import npy_bytes
from gradsight.app.imaging.erase import Erasure
from gradsight.app.imaging.png import png_bytes
from gradsight.app.options.analyses import Question, Sign
from gradsight.app.runs.rows import ImageRow
from gradsight.app.service.answers import Saliency
from gradsight.explain.geometry import PixelBox, Region

ARCHIVE, INDEX = "maps.zip", "index.csv"
SUFFIXES = (".png", ".npy")
COLUMNS = (
    *("source", "files", "prediction", "target", "region", "warnings", "error"),
    *("overlay", "values", "method", "sign", "probability", "target_probability"),
    *("prediction_index", "target_index", "truth", "width", "height"),
    *("path", "image_sha256", "sha256", "value", "box"),
    *("params", "versus", "weights", "seed", "erase", "fill"),
)


class MapRow(ImageRow):
    """One image and method. Without a map, `error` says why."""

    first_columns = (
        *("name", "error", "method", "predicted", "predicted_label", "probability"),
        *("target", "target_label", "target_probability", "value", "box"),
    )

    method: str
    target: int | None = None
    target_label: str | None = None
    target_probability: float | None = None
    value: float | None = Field(None, description="The number that was explained.")
    box: PixelBox | None = Field(None, description="That was asked about, in the image's pixels.")
    width: int | None = Field(None, description="Of the upright image.")
    height: int | None = None
    region: Region | None = Field(None, description="What the model saw, in that image's pixels.")
    sign: Sign | None = None
    legend: str | None = None
    details: dict[str, Any] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)
    image_sha256: str | None = None
    sha256: str | None = Field(None, description="Of the model's weights.")


class Drawn(NamedTuple):
    """A row and its files' contents: the overlay and any raw values, or none if it failed."""

    row: MapRow
    contents: Sequence[bytes] = ()

    @classmethod
    def of(cls, found: Saliency, *, npy: bool, **fields: Any) -> Self:
        """Draw a map. `fields` are those of its row that are about its image and its method."""
        row = MapRow(
            target=found.target.index,
            target_label=found.target.label,
            target_probability=found.target.probability,
            value=found.target.value,
            box=found.target.box,
            width=found.size[0],
            height=found.size[1],
            region=found.region,
            sign=found.sign,
            legend=found.legend,
            details=found.details,
            warnings=found.warnings,
            sha256=found.sha256,
            **fields,
        )
        overlay = png_bytes(found.overlay)
        return cls(row, [overlay, npy_bytes(found.map)] if npy else [overlay])


class FileNames:
    """Gives each map the first of `NAME.METHOD`, `NAME.METHOD-2` and so on that is free.

    Names that differ only in letter case count as one, as they do on some file systems.
    """

    def __init__(self) -> None:
        self._tried = Counter[str]()

    def take(self, row: MapRow, is_free: Callable[[str], bool] = lambda name: True) -> str:
        first = first_name(row)
        while True:
            self._tried[first.casefold()] += 1
            number = self._tried[first.casefold()]
            if is_free(name := first if number == 1 else f"{first}-{number}"):
                return name


def first_name(row: MapRow) -> str:
    """It has no folder, whatever an upload was called, and leaves room for a suffix."""
    stem = PurePosixPath(*split_path(row.name)[-1:]).stem[:200]
    return f"{stem.encode()[:220].decode(errors='ignore')}.{row.method}"


def in_archive(rows: Iterable[MapRow], *, npy: bool) -> Iterator[tuple[MapRow, list[str]]]:
    """Each row with the names of its files in `maps.zip`: the overlay, and then the raw values."""
    names, suffixes = FileNames(), SUFFIXES if npy else SUFFIXES[:1]
    for row in rows:
        name = None if row.error else names.take(row)
        yield row, [name + suffix for suffix in suffixes] if name else []


def question_cells(question: Question) -> dict[str, object]:
    """Give the cells that tell a map from others of the same image, class and method."""
    names = ("params", "versus", "weights", "seed")
    cells = {name: value for name, value in question.items() if name in names}
    if erasure := Erasure.of(question["erase"], question["fill"]):
        mask = erasure.mask and f"mask {hashlib.sha256(erasure.mask).hexdigest()}"
        cells |= {"erase": mask or erasure.boxes, "fill": erasure.fill}
    return cells


def index_line(
    row: MapRow, files: Sequence[str], asked: Mapping[str, object], path: str | None = None
) -> dict[str, object]:
    """The guard against formulas may add an apostrophe to any other cell, but never to `files`."""
    return dict(row) | {
        **asked,
        "source": row.name,
        "path": path,
        "files": json.dumps(files).replace(";", "\\u003b"),
        **dict(zip(("overlay", "values"), files, strict=False)),
        "prediction": row.predicted_label,
        "prediction_index": row.predicted,
        "target": row.target_label,
        "target_index": row.target,
        "truth": row.truth_label,
        "region": row.region and asdict(row.region),
        "box": row.box and list(row.box),
        "warnings": "; ".join(row.warnings),
    }
