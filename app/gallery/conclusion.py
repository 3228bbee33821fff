"""What an audit, a what-if, a comparison or a repair came to, in one form for the page."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal, cast

from pydantic import BaseModel, Field

from gradsight.app.analyses.audit.conclusion import RECORD as AUDIT
from gradsight.app.analyses.audit.record import AuditRecord, settings_text
from gradsight.app.analyses.compare.record import RECORD as COMPARISON
from gradsight.app.analyses.compare.record import (
    CompareRecord,
    FindingChange,
    ModelAnswer,
    PairedFinding,
)
from gradsight.app.analyses.compare.report.view import ComparisonView, FigureLine
from gradsight.app.analyses.discover.record import Cost
from gradsight.app.analyses.examples import ImageVersions, stored_examples
from gradsight.app.analyses.findings.record import ClassResult
from gradsight.app.analyses.repair.judging import grown_findings
from gradsight.app.analyses.repair.record import RECORD as REPAIR
from gradsight.app.analyses.repair.record import RepairRecord
from gradsight.app.analyses.repair.report import growth_warning
from gradsight.app.analyses.whatif.record import RECORD as WHAT_IF
from gradsight.app.analyses.whatif.record import WhatIfRecord
from gradsight.app.errors import NotFoundError
from gradsight.app.runs.folder import RunFolder
from gradsight.models.saved.record import MANIFEST

#: Whether something is good news, bad news, not shown either way, or for the reader to judge.
Tone = Literal["pass", "fail", "inconclusive", "neutral"]

_MOST_CLASSES = 12
_MOST_ANSWERS = 200
_OUTCOMES = ["broken", "fixed", "changed"]
_WHAT_IF_VERDICTS: dict[str, tuple[str, Tone]] = {
    "relied_on": ("The model relies on it", "fail"),
    "no_effect": ("The model does not rely on it", "pass"),
    "unconfirmed": ("These images cannot tell", "inconclusive"),
}
_GATE_VERDICTS = {
    "pass": "The new model passes",
    "fail": "The new model fails",
    "inconclusive": "There are too few images to pass the new model",
}


class ShownCheck(BaseModel):
    tone: Tone
    reason: str
    method: str | None = Field(default=None, description="In an audit: the one that is judged.")
    settings: str = Field(default="", description="That method's.")


class ShownFinding(BaseModel):
    """A finding's change, made for an old model and for a new one."""

    id: str
    tone: Tone
    change: FindingChange
    sentence: str
    old: Cost
    new: Cost
    is_required: bool = Field(description="Whether it was to be removed, or is forbidden.")


class ChangedAnswer(BaseModel):
    """An image that an old model and a new one answer differently."""

    name: str
    truths: list[str]
    old: str
    new: str
    outcome: str = Field(description="broken, fixed, or else changed.")


class Conclusion(BaseModel):
    verdict: str = Field(description="In a few words.")
    tone: Tone
    sentence: str
    checks: list[ShownCheck] = Field(default=[], description="What the verdict rests on.")
    images: int = Field(description="How many it was judged on.")
    changed: int = Field(default=0, description="How many the gallery has under only=changed.")
    cost: Cost | None = Field(default=None, description="Of a what-if's change to a classifier.")
    classes: list[ClassResult] = Field(default=[], description="Those that a what-if flips most.")
    repairable: str | None = Field(
        default=None, description="The finding that a repair can remove."
    )
    repaired: str | None = Field(default=None, description="The repaired model's name.")
    served_as: str | None = Field(
        default=None, description="The name of a served model that has the repaired weights."
    )
    command: str | None = Field(
        default=None, description="Compares the repaired model with the original, with no server."
    )
    findings: list[ShownFinding] = []
    about_others: str | None = Field(
        default=None, description="The status's warning about findings that were not required."
    )
    figures: list[FigureLine] = Field(default=[], description="Of the old model and the new.")
    more_classes: int = Field(default=0, description="That `classes` or `figures` leaves out.")
    examples: list[ImageVersions] = []
    answers: list[ChangedAnswer] | None = Field(
        default=None, description="Those that a repair changed, the broken ones first."
    )
    more_answers: int = Field(default=0, description="That `answers` leaves out.")


def conclusion_of(
    folder: RunFolder, read: Callable[[str], bytes], served: Mapping[str, str]
) -> Conclusion:
    """Sum up a run. `read` gives one of its files, or says why that is not there yet.

    `served` has the names of the served models, by their weights' digests.
    """
    match folder.record.analysis:
        case "audit":
            found = _of_audit(AuditRecord.parse(read(AUDIT)))
        case "whatif":
            found = _of_what_if(WhatIfRecord.model_validate_json(read(WHAT_IF)))
        case "compare":
            found = _of_comparison(CompareRecord.model_validate_json(read(COMPARISON)))
        case "repair":
            found = _of_repair(RepairRecord.model_validate_json(read(REPAIR)), served)
        case other:
            raise NotFoundError(
                f"This evaluation, of {other}, has no conclusion; only one of audit, whatif, "
                "compare or repair has."
            )
    found.examples = stored_examples(folder)
    return found


def _of_audit(record: AuditRecord) -> Conclusion:
    checks = [
        ShownCheck(
            tone=found.verdict,
            reason=" ".join(found.reasons),
            method=name,
            settings=settings_text(found.params),
        )
        for name, found in record.verdicts.items()
        if not found.control
    ]
    tones = [check.tone for check in checks]
    tone: Tone = "fail"
    verdict = "These maps cannot be trusted"
    if set(tones) == {"pass"}:
        tone, verdict = "pass", "The maps can be trusted"
    elif "pass" in tones:
        tone, verdict = "pass", "Some methods can be trusted"
    elif "inconclusive" in tones:
        tone, verdict = "inconclusive", "These images cannot tell"
    return Conclusion(
        verdict=verdict, tone=tone, sentence=record.summary, checks=checks, images=record.counted
    )


def _of_what_if(record: WhatIfRecord) -> Conclusion:
    verdict, tone = _WHAT_IF_VERDICTS[record.verdict]
    classes = sorted(record.classes, key=lambda each: (-each.flips, -each.images))
    return Conclusion(
        verdict=verdict,
        tone=tone,
        sentence=record.sentence,
        checks=[ShownCheck(tone="neutral", reason=record.reason)],
        images=record.tested,
        changed=record.flips,
        cost=Cost(**dict(record)) if classes else None,
        classes=classes[:_MOST_CLASSES],
        more_classes=len(classes[_MOST_CLASSES:]),
        repairable=record.id if record.can_be_repaired else None,
    )


def _of_comparison(record: CompareRecord) -> Conclusion:
    view = ComparisonView(record)
    tones = {check.name: cast("Tone", view.tone_of(check)) for check in record.checks}
    return Conclusion(
        verdict=_GATE_VERDICTS[view.verdict],
        tone=cast("Tone", view.verdict),
        sentence=record.summary,
        checks=[ShownCheck(tone=tones[check.name], reason=check.reason) for check in view.checks],
        images=len(record.images),
        changed=len(record.changed),
        findings=_findings(
            view, {name: tones.get(f"forbid {name}") for name in record.plan.forbid}
        ),
        figures=[*view.accuracy_lines, *view.score_lines, *view.output_lines],
        more_classes=view.more_classes,
    )


def _of_repair(record: RepairRecord, served: Mapping[str, str]) -> Conclusion:
    found = Conclusion(
        verdict="The model is repaired" if record.repaired else "The repair did not work",
        tone="pass" if record.repaired else "fail",
        sentence=record.summary,
        checks=[ShownCheck(tone=check.verdict, reason=check.reason) for check in record.checks],
        images=len(record.splits.judge),
    )
    if record.comparison:
        view = ComparisonView(record.comparison)
        tones = {check.name: check.verdict for check in record.checks}
        found.findings = _findings(view, {n: tones.get(f"remove {n}") for n in record.remove})
        # A repair has its own checks, so the comparison's gate does not colour its figures.
        found.figures = [replace(line, tone="neutral") for line in view.accuracy_lines]
        found.more_classes = view.more_classes
        answers = _changed_answers(view)
        found.answers, found.more_answers = answers[:_MOST_ANSWERS], len(answers[_MOST_ANSWERS:])
    if record.comparison and record.repaired:
        found.repaired = record.comparison.models.new.name
        # Every repair of a model has the same name, so only the weights tell this one.
        found.served_as = served.get(record.comparison.models.new.sha256)
        found.command = _comparing_command(record) if MANIFEST in record.files else None
        if grown := grown_findings(record.comparison):
            found.about_others = growth_warning(grown)
    return found


def _changed_answers(view: ComparisonView) -> list[ChangedAnswer]:
    answers = [
        ChangedAnswer(
            name=image.name,
            truths=image.truths,
            old=_answer_text(image.old),
            new=_answer_text(image.new),
            outcome=view.outcome(position),
        )
        for position, image in enumerate(view.record.images)
        if not image.old.error and image.old.differs_from(image.new)
    ]
    return sorted(answers, key=lambda each: _OUTCOMES.index(each.outcome))


def _answer_text(answer: ModelAnswer) -> str:
    classes = [answer.predicted] if answer.present is None else answer.present
    return ", ".join(filter(None, classes)) or "nothing"


def _comparing_command(record: RepairRecord) -> str:
    models = f"--model repaired/{MANIFEST} --against ORIGINAL"
    forbidden = shlex.join(f"--forbid={name}" for name in record.remove)
    return f"gradsight compare FOLDER {models} --findings findings.json {forbidden}"


def _findings(view: ComparisonView, required: Mapping[str, Tone | None]) -> list[ShownFinding]:
    """List the findings that matter. Those that had to go have the tone of their own checks."""
    return [
        ShownFinding(
            id=each.id,
            tone=required.get(each.id) or _tone_of_other(each),
            change=each.change,
            sentence=each.sentence,
            old=Cost(**dict(each.old)),
            new=Cost(**dict(each.new)),
            is_required=each.id in required,
        )
        for each in view.findings
        if view.matters(each)
    ]


def _tone_of_other(finding: PairedFinding) -> Tone:
    """Leave it to the reader, since a model should go on relying on an object's own parts."""
    return "inconclusive" if finding.change == "grown" else "neutral"
