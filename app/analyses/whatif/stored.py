"""Reading a finding's change from a findings file, which may be a stranger's."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from gradsight.app.analyses.findings.change import Change
from gradsight.app.analyses.findings.changes import Hide, Paste, Transform
from gradsight.app.analyses.findings.swap import Swap
from gradsight.app.analyses.whatif.recut import UncutCue, uncut_cues
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import file_digest, reading_ahead
from gradsight.app.errors import UserError
from gradsight.app.imaging.reader import ImageReader
from gradsight.models.errors import some

_NEWEST_FORMAT = 1
_FILES = "a discovery.json or a whatif.json"
# The changes that are data alone. A user's function is not among them.
_CHANGE = TypeAdapter[Change](
    Annotated[Paste | Hide | Swap | Transform, Field(discriminator="kind")]
)


class StoredFinding(BaseModel):
    """All that it takes to repeat a finding. By itself it is a findings file too."""

    id: str | None = None
    change: dict[str, Any] | None = None
    uncut: UncutCue | None = Field(default=None, exclude_if=lambda uncut: uncut is None)

    def restored(self) -> Change:
        if self.change is None and self.uncut:
            raise UserError(
                f"That file has no crops of {self.id}, and the images to cut them from are not "
                f"here, such as {self.uncut.trials[0].source[:100]!r}. Give it to discover as "
                "recheck on their folder, and use the file that this writes."
            )
        if self.change is None:
            raise UserError(
                f"That file is from a release that did not store how to repeat {self.id}; give it "
                "to discover as recheck, and use the file that this writes."
            )
        if self.change.get("kind") == "function":
            raise UserError(
                f"The finding {self.id} was made by a function, and a findings file holds no code; "
                "give the function as the transform."
            )
        try:
            return _CHANGE.validate_json(json.dumps(self.change))
        except ValidationError as error:
            raise UserError(f"The change of {self.id} is damaged ({_fault(error)}).") from None


class FindingsFile(StoredFinding):
    format_version: int = _NEWEST_FORMAT
    background: StoredFinding | None = None
    cues: list[StoredFinding] = []
    probes: list[StoredFinding] = []
    recheck: list[StoredFinding] | None = None
    recheck_probes: list[StoredFinding] | None = None
    recheck_background: StoredFinding | None = None

    @classmethod
    def of(cls, document: Mapping[str, Any] | bytes) -> Self:
        read = cls.model_validate_json if isinstance(document, bytes) else cls.model_validate
        try:
            found = read(document)  # type: ignore[arg-type]
        except ValidationError as error:
            raise UserError(f"findings must be {_FILES} ({_fault(error)}).") from None
        if found.format_version > _NEWEST_FORMAT:
            raise UserError(
                f"That findings file has format {found.format_version}; upgrade Gradsight."
            )
        if bare := [cue for cue in found.cues if _is_bare(cue)]:
            uncut = uncut_cues(document)
            for cue in bare:
                cue.uncut = uncut.get(cue.id or "")
        return found

    def with_crops(self, items: Sequence[Item], reader: ImageReader) -> Self:
        """Cut the cues that the file has only the boxes of, if their images are among these."""
        if not (self.uncut or any(cue.uncut for cue in self.cues)):
            return self
        by_digest = {file_digest(item): item for item in reading_ahead(items)}
        complete = self.model_copy(deep=True)
        findings: list[StoredFinding] = [complete, *complete.cues]
        for each in findings:
            if each.uncut and (paste := each.uncut.cut(by_digest, reader)):
                each.change, each.uncut = paste.stored(), None
        return complete

    def by_id(self) -> dict[str, StoredFinding]:
        """Give the first finding of each id that can be repeated. A rechecked one comes first."""
        rechecked = (self.recheck_background, *(self.recheck or ()), *(self.recheck_probes or ()))
        found: dict[str, StoredFinding] = {}
        for each in (self, *rechecked, self.background, *self.cues, *self.probes):
            if each and each.id and (each.id not in found or _is_bare(found[each.id])):
                found[each.id] = StoredFinding(id=each.id, change=each.change, uncut=each.uncut)
        return found

    def finding(self, name: str | None) -> StoredFinding:
        found = self.by_id()
        if not found:
            raise UserError(f"That file has no findings; give {_FILES} that has one.")
        if name is None and len(found) == 1:
            return next(iter(found.values()))
        if name is None or name not in found:
            problem = "several findings" if name is None else f"no finding {name[:100]!r}"
            raise UserError(f"That file has {problem}; set finding to one of {some(found, 20)}.")
        return found[name]


def findings_content(given: Any) -> bytes:
    """Turn a result, its dict or its file into the JSON of just what repeats its findings."""
    document = given.to_dict() if hasattr(given, "to_dict") else given
    return FindingsFile.of(document).model_dump_json().encode()


def _is_bare(finding: StoredFinding) -> bool:
    return finding.change is None and finding.uncut is None


def _fault(error: ValidationError) -> str:
    first = error.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"])))
