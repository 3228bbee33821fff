"""From an audit's rows and sightings to its record and its report."""

import html
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from gradsight.app.datasets import Item
from gradsight.app.report.render import Exhibits, render
from gradsight.app.service.audit import provenance
from gradsight.app.service.audit.auditor import Auditor, Sighting
from gradsight.app.service.audit.class_means import class_means
from gradsight.app.service.audit.exhibits import Studio
from gradsight.app.service.audit.record import Finding, Record, Rules
from gradsight.app.service.audit.tally import Tally
from gradsight.app.service.device_thread import Priority
from gradsight.app.service.evaluation import Row
from gradsight.explain.benchmarks.verdicts import MAX_SIMILARITY, MAX_UNUSABLE, MIN_IMAGES

RECORD, REPORT = "audit.json", "report.html"
_RULES = Rules(
    min_images=MIN_IMAGES, max_unusable=MAX_UNUSABLE, max_similarity=MAX_SIMILARITY, confidence=0.95
)


@dataclass(frozen=True)
class Audit:
    """An audit's outcome. In a notebook it shows as its report."""

    record: Record = field(repr=False)  #: What `audit.json` holds.
    html: str = field(repr=False)
    exhibits: Exhibits = field(repr=False)

    @property
    def verdicts(self) -> dict[str, Finding]:
        return self.record.verdicts

    @property
    def files(self) -> dict[str, str]:
        return {RECORD: self.record.model_dump_json(indent=1), REPORT: self.html}

    def save(self, folder: str | Path) -> None:
        """Write `audit.json` and `report.html`."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            (Path(folder) / name).write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        return f"<Audit of {self.record.model.name}: {self.record.summary}>"

    def _repr_html_(self) -> str:
        page = html.escape(self.html)
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:50em;border:0"></iframe>'


def conclude(
    auditor: Auditor,
    items: Sequence[Item],
    rows: Iterable[Row],
    sightings: Callable[[], Iterable[Sighting]],
    warnings: Sequence[str] = (),
    *,
    priority: Priority = Priority.LONG,
    abandoned: threading.Event | None = None,
) -> Audit:
    """Reads `rows` once and `sightings()` twice, and holds neither. It runs the model a little."""
    served, tally = auditor.served, Tally(items, sightings(), rows)
    findings = tally.findings(auditor)
    record = Record(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        summary=_summary(findings, int(tally.counted.sum())),
        verdicts=findings,
        rules=_RULES,
        randomised_from=tally.randomised_from,
        plan=provenance.plan_record(auditor),
        model=provenance.model_record(served),
        environment=provenance.environment(served),
        warnings=[*served.model.notes, *warnings, *tally.warnings()],
        exclusions=tally.exclusions(),
        images=tally.images,
    )
    methods = [name for name, finding in findings.items() if not finding.control]
    studio = Studio(auditor, items, tally, lambda work: served.call(work, priority, abandoned))
    exhibits = Exhibits(
        strip=studio.strip([name for name in methods if _was_randomised(findings[name])]),
        galleries={method: studio.gallery(method) for method in methods},
        class_means=class_means(tally, sightings(), methods, served.labels),
        mistakes=studio.mistakes(methods[0]),
    )
    return Audit(record, render(record, exhibits), exhibits)


def _was_randomised(finding: Finding) -> bool:
    return any(stage.count for stage in finding.similarity)


def _summary(findings: Mapping[str, Finding], images: int) -> str:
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
    lead = "is the most faithful" if len(first) == 1 else "are tied as the most faithful"
    return f"{len(passed)} of {len(methods)} methods pass; {_listed(first)} {lead}."


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
