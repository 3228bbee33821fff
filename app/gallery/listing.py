"""An evaluation's images, filtered and sorted."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from gradsight.app.datasets import csv_lines
from gradsight.app.datasets.names import presentable, quoted, some
from gradsight.app.errors import NotFoundError, UserError
from gradsight.app.gallery.index import Index, class_labels
from gradsight.explain.geometry import PixelBox

MOST = 2**31  #: Of any index or count in a request. SQLite's integers do not go on for ever.

_Subset = Literal[
    "mistakes", "correct", "unlabelled", "changed", "fixed", "broken", "failed", "warned"
]
_OWN_RESULTS = """results.position = images.position
    AND (:method IS NULL OR method = :method) AND (:benchmark IS NULL OR benchmark = :benchmark)"""
_ONLY = {
    "mistakes": "truth != predicted",
    "correct": "truth = predicted",
    "unlabelled": "truth IS NULL",
    "changed": "change IS NOT NULL",
    "fixed": "change = 'fixed'",
    "broken": "change = 'broken'",
    "failed": f"EXISTS (SELECT 1 FROM results WHERE {_OWN_RESULTS} AND error IS NOT NULL)",
    "warned": f"EXISTS (SELECT 1 FROM results WHERE {_OWN_RESULTS} AND warnings IS NOT NULL)",
}
_SEARCH = """(instr(folded_name, :search) OR EXISTS (
    SELECT 1 FROM json_each(:classes) AS named WHERE named.value IN (truth, predicted, target)))"""
_SORT_KEYS = {
    "position": "position",
    "name": "folded_name",
    "probability": "probability",
    "value": "value",
    "score": f"(SELECT score FROM results WHERE {_OWN_RESULTS})",
    "strength": "strength",
}


class Selection(BaseModel):
    """Which images, and in what order. An image has to pass every filter."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    only: _Subset | None = Field(
        None,
        description="`changed` are those that flip in a what-if, or that get another answer from "
        "the new model in a comparison. Of the latter, `fixed` become right and `broken` wrong.",
    )
    position: int | None = Field(None, ge=0, lt=MOST, description="Only the image at this place.")
    truth: int | None = Field(None, ge=0, lt=MOST, description="The true class's index.")
    predicted: int | None = Field(None, ge=0, lt=MOST, description="The predicted class's index.")
    search: str = Field("", max_length=1000, description="Part of a file's or a class's name.")
    cue: str | None = Field(None, description="For a discovery: the images with this cue.")
    method: str | None = Field(None, description="Narrows each image's `results` to this one's.")
    benchmark: str | None = Field(None, description="Likewise.")
    sort: Literal["position", "name", "probability", "value", "score", "strength"] = Field(
        "position",
        description="`score` needs a method and a benchmark, and `strength` a cue. Images that "
        "have no such number come last.",
    )
    descending: bool = False


class Result(BaseModel):
    """One of an image's rows."""

    method: str | None
    benchmark: str | None
    score: float | None
    error: str | None
    warnings: list[str]


class CueInImage(BaseModel):
    id: str
    box: PixelBox


class ListedImage(BaseModel):
    position: int
    name: str
    truth: int | None
    truth_label: str | None
    predicted: int | None
    predicted_label: str | None
    probability: float | None = Field(description="Of the predicted class.")
    target: int | None = Field(description="What its maps explain.")
    target_label: str | None
    value: float | None = Field(description="The number explained, if its rows have one.")
    box: PixelBox | None = Field(
        description="With `cue`: where that is, in the upright image's pixels."
    )
    strength: float | None = Field(description="With `cue`: how clearly it is there.")
    results: list[Result]
    cues: list[CueInImage] = Field(
        description="In a discovery: those in it that the model relies on for the predicted class."
    )
    change: Literal["flipped", "fixed", "broken", "changed"] | None = Field(
        description="Of the answer, in a what-if or a comparison."
    )
    old_predicted_label: str | None = Field(description="In a comparison.")
    after_label: str | None = Field(description="In a what-if: the prediction under the change.")


class GalleryListing:
    """The images of a selection. Use it while `index` is open."""

    def __init__(self, index: Index, selection: Selection) -> None:
        _check(index, selection)
        labels = class_labels(index)
        self._index, self._selection, self._labels = index, selection, labels
        search = presentable(selection.search.strip()).casefold()
        named = [number for number in labels if search and search in labels[number].casefold()]
        self._values = dict(selection) | {"search": search, "classes": json.dumps(named)}
        filters = {
            "position = :position": selection.position is not None,
            "truth = :truth": selection.truth is not None,
            "predicted = :predicted": selection.predicted is not None,
            "cue = :cue": selection.cue is not None,
            _SEARCH: bool(search),
        }
        conditions = [condition for condition, applies in filters.items() if applies]
        if selection.only:
            conditions.append(_ONLY[selection.only])
        tables = "images" if selection.cue is None else "images JOIN sightings USING (position)"
        self._source = f"FROM {tables} WHERE {' AND '.join(conditions) or 'TRUE'}"
        direction = "DESC" if selection.descending else "ASC"
        self._order = f"ORDER BY {_SORT_KEYS[selection.sort]} {direction} NULLS LAST, position"

    def count(self) -> int:
        query = f"SELECT count(*) {self._source}"
        return int(self._index.execute(query, self._values).fetchone()[0])

    def numbers(self) -> list[str]:
        """Which of an image's own numbers the evaluation has, since not every model gives each."""
        query = "SELECT 1 FROM images WHERE {} IS NOT NULL"
        columns = ("probability", "value")
        return [each for each in columns if self._index.execute(query.format(each)).fetchone()]

    def images(self, offset: int = 0, limit: int = MOST) -> Iterator[ListedImage]:
        query = f"SELECT * {self._source} {self._order} LIMIT :limit OFFSET :offset"
        values = self._values | {"limit": limit, "offset": offset}
        return map(self._image, self._index.execute(query, values))

    def offset_of(self, position: int) -> int | None:
        """Count the images that come before this one, if it passes the filters."""
        ordered = self._index.execute(f"SELECT position {self._source} {self._order}", self._values)
        return next((offset for offset, (each,) in enumerate(ordered) if each == position), None)

    def csv(self) -> Iterator[str]:
        """Write a line for each image, with its score if the selection picks one."""
        selection = self._selection
        columns = ["name", "truth", "predicted", "probability", "value"]
        if selection.method and selection.benchmark:
            columns.append("score")
        if selection.only in ("changed", "fixed", "broken"):
            columns += ["change", "old_predicted_label", "after_label"]
        if selection.cue:
            columns += [*PixelBox._fields, "strength"]
        yield "\N{BYTE ORDER MARK}"
        yield from csv_lines([*columns, "error", "position"], map(_line, self.images()))

    def _image(self, row: sqlite3.Row) -> ListedImage:
        fields: dict[str, Any] = {"box": None, "strength": None} | dict(row)
        fields["box"] = fields["box"] and json.loads(fields["box"])
        for name in ("truth", "predicted", "target"):
            fields[f"{name}_label"] = self._labels.get(fields[name])
        query = f"""SELECT results.* FROM images, results
            WHERE images.position = :position AND {_OWN_RESULTS} ORDER BY number"""
        results = [
            Result(**dict(each) | {"warnings": json.loads(each["warnings"] or "[]")})
            for each in self._index.execute(query, self._values | {"position": row["position"]})
        ]
        query = "SELECT cue, box FROM sightings WHERE position = ? AND favours = ? ORDER BY rowid"
        seen = self._index.execute(query, [row["position"], row["predicted"]])
        cues = [CueInImage(id=cue, box=json.loads(box)) for cue, box in seen]
        return ListedImage(**fields, results=results, cues=cues)


def _check(index: Index, selection: Selection) -> None:
    """Refuse a name that the evaluation lacks, since an empty list would pass for an answer."""
    if selection.sort == "score" and None in (selection.method, selection.benchmark):
        raise UserError("sort=score needs a method and a benchmark; give both.")
    if selection.sort == "strength" and selection.cue is None:
        raise UserError("sort=strength needs a cue; give one.")
    for column in ("method", "benchmark"):
        asked, having = getattr(selection, column), f"SELECT 1 FROM results WHERE {column} = ?"
        if asked is None or index.execute(having, [asked]).fetchone():
            continue
        if known := {name for (name,) in index.execute(f"SELECT DISTINCT {column} FROM results")}:
            names = some(sorted(known - {None}), most=20) or "none"
            raise UserError(f"The evaluation has no {column} {quoted(asked)}; it has {names}.")
    found = "SELECT 1 FROM sightings WHERE cue = ?"
    if selection.cue is not None and not index.execute(found, [selection.cue]).fetchone():
        raise NotFoundError(f"The evaluation has found no cue {quoted(selection.cue)}.")


def _line(image: ListedImage) -> dict[str, object]:
    def class_name(label: str | None, number: int | None) -> str | None:
        return f"index:{number}" if label is None and number is not None else label

    return dict(image) | {
        "truth": class_name(image.truth_label, image.truth),
        "predicted": class_name(image.predicted_label, image.predicted),
        "score": image.results[0].score if image.results else None,
        "error": next((result.error for result in image.results if result.error), None),
        **(image.box._asdict() if image.box else {}),
    }
