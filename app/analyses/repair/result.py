"""A finished repair as Python gets it."""

import shutil
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

from safetensors.torch import load_file
from torch import Tensor

from gradsight.app.analyses.compare.record import CompareRecord
from gradsight.app.analyses.pages import in_frame
from gradsight.app.analyses.repair.record import RECORD, REPORT, RepairRecord
from gradsight.app.errors import UserError
from gradsight.app.runs.data_frames import ResultWithRows
from gradsight.app.runs.folder import Results
from gradsight.app.runs.rows import ImageRow
from gradsight.models import Model, load_model
from gradsight.models.saved.record import MANIFEST, WEIGHTS


@dataclass(frozen=True, eq=False)
class Repair(ResultWithRows):
    """What `repair` made. `record` is `repair.json`, and a notebook shows the report.

    Example::

        done = repair("train", model, findings="discovery.json", remove=["c0-1"])
        if done.repaired:
            network.load_state_dict(done.state_dict())
    """

    record: RepairRecord
    #: It has the model's files. With no `out`, it lasts as long as this result is held.
    folder: Path
    rows: list[ImageRow] = field(repr=False)  #: The original model's answers.
    html: str = field(repr=False)

    @classmethod
    def of(cls, results: Results, out: Path | None) -> Self:
        record = RepairRecord.model_validate_json(results.file(RECORD).read_bytes())
        html = results.file(REPORT).read_text(encoding="utf-8")
        rows = list(map(ImageRow.model_validate_json, results.rows()))
        if out:
            return cls(record, out.absolute(), rows, html)
        made = cls(record, Path(mkdtemp(prefix="gradsight-")), rows, html)
        weakref.finalize(made, shutil.rmtree, made.folder, ignore_errors=True)
        for path in map(results.file, record.files):
            shutil.copyfile(path, made.folder / path.name)
        return made

    @property
    def repaired(self) -> bool:
        return self.record.repaired

    @property
    def summary(self) -> str:
        return self.record.summary

    @property
    def comparison(self) -> CompareRecord | None:
        return self.record.comparison

    def state_dict(self) -> dict[str, Tensor]:
        """Read the repaired weights, which your own network loads."""
        return load_file(self._file(WEIGHTS))

    def load(self) -> Model:
        """Load the repaired model, with the original's preprocessing and labels."""
        return load_model(self._file(MANIFEST))

    def to_dict(self) -> dict[str, Any]:
        return self.record.model_dump(mode="json")

    def __repr__(self) -> str:
        return f"<Repair: {self.summary}>"

    def _repr_html_(self) -> str:
        return in_frame(self.html)

    def _file(self, name: str) -> Path:
        if name not in self.record.files:
            why = self.record.warnings[-1] if self.repaired else self.summary
            raise UserError(f"This repair has no {name}. {why}")
        return self.folder / name
