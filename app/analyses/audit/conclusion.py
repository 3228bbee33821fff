"""From an audit's rows and image summaries to its record and its report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from gradsight.app.analyses.audit import quick
from gradsight.app.analyses.audit.class_means import class_means
from gradsight.app.analyses.audit.options import GateLimits
from gradsight.app.analyses.audit.pictures import Exhibits, ReportPictures
from gradsight.app.analyses.audit.record import (
    REVISION,
    UNUSED,
    AuditRecord,
    GateRules,
    MethodReport,
    PlanRecord,
)
from gradsight.app.analyses.audit.replay import Differences
from gradsight.app.analyses.audit.report.render import render
from gradsight.app.analyses.audit.tally import Tally
from gradsight.app.analyses.gate import GateResult
from gradsight.app.analyses.pages import in_frame
from gradsight.app.analyses.provenance import environment, model_record
from gradsight.app.analyses.scorer import Scorer, ScoreRow
from gradsight.app.datasets.items import file_digest, reading_ahead
from gradsight.app.plain import plain
from gradsight.app.runs.analysis import StageInput
from gradsight.app.runs.data_frames import ResultWithRows
from gradsight.app.runs.folder import Results
from gradsight.app.runs.output import OutputFolder
from gradsight.explain.benchmarks.sequential import look_sizes
from gradsight.explain.benchmarks.verdicts import (
    MAX_SIMILARITY,
    MAX_UNUSABLE,
    MIN_IMAGES,
    judge,
)
from gradsight.explain.methods.controls import CONTROLS
from gradsight.models.errors import some

RECORD, REPORT = "audit.json", "report.html"


@dataclass(frozen=True)
class Audit(ResultWithRows):
    """An audit's outcome. In a notebook it shows as its report."""

    record: AuditRecord = field(repr=False)  #: What `audit.json` holds.
    html: str = field(repr=False)
    #: The report's pictures. A server gives them only within `html`.
    exhibits: Exhibits | None = field(repr=False)
    rows: list[ScoreRow] = field(default_factory=list, repr=False)
    gate: GateResult | None = None  #: With `require`.
    differences: Differences | None = None  #: With `replay`.

    @classmethod
    def of(cls, results: Results) -> Self:
        record = AuditRecord.parse(results.file(RECORD).read_bytes())
        return cls(record, results.file(REPORT).read_text(encoding="utf-8"), None)

    @property
    def verdicts(self) -> dict[str, MethodReport]:
        return self.record.verdicts

    @property
    def files(self) -> dict[str, str]:
        return {RECORD: self.record.model_dump_json(indent=1), REPORT: self.html}

    def to_dict(self) -> dict[str, Any]:
        """What `audit.json` holds."""
        return plain(self.record)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write `audit.json` and `report.html`. Only `overwrite` replaces another run's."""
        contents = {name: [text] for name, text in self.files.items()}
        OutputFolder(Path(folder), overwrite).save("audit", None, contents)

    def __repr__(self) -> str:
        return f"<Audit of {self.record.model.name}: {self.record.summary}>"

    def _repr_html_(self) -> str:
        return in_frame(self.html)


def conclude(scorer: Scorer, plan: PlanRecord, limits: GateLimits, run: StageInput) -> Audit:
    """Stream the rows and summaries, and run the model on the few images in the report."""
    served, looks = scorer.served, None
    if plan.quick:
        tally, standing = quick.standing(scorer, limits.min_lead, run)
        judged, looks = standing.judged, look_sizes(len(run.items))
    else:
        tally = Tally(run, range(len(run.items)))
        judged = judge(tally.gate_inputs(scorer.explainers), list(CONTROLS), limits.min_lead)
    findings = tally.findings(judged, scorer, plan.params, len(looks) if looks else 1)
    unused = [n for n, image in enumerate(tally.images) if image.excluded == UNUSED]
    for n, item in zip(unused, reading_ahead([run.items[n] for n in unused]), strict=True):
        tally.images[n].sha256 = file_digest(item)  # A replay finds it under any name.
    warnings = [*run.folder.warnings(), *tally.warnings()]
    record = AuditRecord(
        revision=REVISION,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        summary=_summary(findings, int(tally.counted.sum())),
        verdicts=findings,
        rules=GateRules(
            min_images=MIN_IMAGES,
            max_unusable=MAX_UNUSABLE,
            max_similarity=MAX_SIMILARITY,
            min_lead=limits.min_lead,
            confidence=0.95,
            looks=looks,
        ),
        randomised_from=tally.randomised_from,
        plan=plan,
        model=model_record(served, run.folder.record.model),
        environment=environment(served),
        warnings=list(dict.fromkeys(warnings)),
        notes=[*(n for n in served.model.notes if n not in warnings), *run.folder.record.notes],
        exclusions=tally.exclusions(),
        images=tally.images,
    )
    methods = [name for name, finding in findings.items() if not finding.control]
    means = class_means(tally, run.artefacts(), methods, served.model.task_handler.label)
    pictures = ReportPictures(scorer, run.items, tally)
    exhibits = run.on_device(
        lambda: Exhibits(
            strip=pictures.strip([name for name in methods if _was_randomised(findings[name])]),
            galleries={method: pictures.gallery(method) for method in methods},
            class_means=means,
            mistakes=pictures.mistakes(methods[0]),
        )
    )
    if pictures.changed:
        record.warnings.append(
            "Some files were changed or removed after they were measured, so the report does not "
            f"picture them: {some(sorted(pictures.changed))}."
        )
    return Audit(record, render(record, exhibits), exhibits)


def _was_randomised(finding: MethodReport) -> bool:
    return any(stage.count for stage in finding.similarity)


def _summary(findings: Mapping[str, MethodReport], images: int) -> str:
    if images < MIN_IMAGES:
        return f"No verdict: an audit needs {MIN_IMAGES} images, and this one has {images}."
    methods = {name: finding for name, finding in findings.items() if not finding.control}
    passed = [name for name, finding in methods.items() if finding.verdict == "pass"]
    undecided = [name for name, finding in methods.items() if finding.verdict == "inconclusive"]
    if not passed:
        hope = f" More images may settle {_listed(undecided)}." if undecided else ""
        return f"No method passes on this model and these images.{hope}"
    if len(passed) == 1:
        return f"{'Only ' if len(methods) > 1 else ''}{passed[0]} passes."
    first = [name for name in passed if methods[name].rank == 1]
    if not first:  # A quick audit ranks none.
        return f"{len(passed)} of {len(methods)} methods pass: {_listed(passed)}."
    lead = "is the most faithful" if len(first) == 1 else "are tied as the most faithful"
    return f"{len(passed)} of {len(methods)} methods pass; {_listed(first)} {lead}."


def _listed(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
