"""The `whatif` analysis: each image as it is, under a control and under a change."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from gradsight.app.analyses.examples import examples_file
from gradsight.app.analyses.findings.applying import Changer, Versions
from gradsight.app.analyses.findings.changes import Paste
from gradsight.app.analyses.findings.evidence import weigh
from gradsight.app.analyses.findings.observation import AFTER, Observation, flipped_by
from gradsight.app.analyses.findings.properties import properties_for
from gradsight.app.analyses.provenance import environment, model_record
from gradsight.app.analyses.subjects import subject_of
from gradsight.app.analyses.whatif.choice import chosen
from gradsight.app.analyses.whatif.record import (
    RECORD,
    REPORT,
    WhatIfImage,
    WhatIfPlan,
    WhatIfRecord,
    WhatIfRow,
)
from gradsight.app.analyses.whatif.report import render, shown_images
from gradsight.app.analyses.whatif.stored import FindingsFile
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import file_digest
from gradsight.app.errors import UserError
from gradsight.app.imaging.reader import Prepared
from gradsight.app.options.analyses import TRUTH
from gradsight.app.options.whatif import WhatIfOptions
from gradsight.app.runs.analysis import (
    Analysis,
    Case,
    ImageResult,
    Schedule,
    StageInput,
    StageOutput,
)
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.runs.rows import image_fields
from gradsight.app.service.questions import resolved, spelled_reference
from gradsight.app.service.served import ServedModel
from gradsight.explain import Batch
from gradsight.explain.cues.properties import PROPERTIES
from gradsight.explain.targets import weights_for
from gradsight.models.tasks.base import Subject

_NOT_FINITE = "The model gives no finite answer for the changed image or its control."
_OF_THE_CUES_CLASS = (
    "A cue is not pasted on its own class, where its control could cover the real one."
)
_NONE_TESTED = "No image could be tested, so this says nothing about the model."
_OUTPUTS = "outputs"  # An image's attachment: its (3, K) outputs as little-endian float32.


class WhatIfArtefact(BaseModel):
    """What the evidence needs of an image, beside its outputs."""

    sha256: str | None = None
    toward: int | None = None
    source: str | None = None


@dataclass(frozen=True)
class ChangedCase(Case):
    versions: Versions


@ANALYSES.register("whatif")
class WhatIfAnalysis(Analysis):
    """What one change to the images does to the model's answers, against a matched control."""

    Options, Row, Artefact = WhatIfOptions, WhatIfRow, WhatIfArtefact
    has_attachments = True
    stages, files = ("report",), (RECORD, REPORT)
    passes = 3

    def __init__(self, served: ServedModel, options: WhatIfOptions) -> None:
        self.check_model(served)
        self._classes = served.true_classes
        asked = options.copy()
        if self._classes and options["target"] == TRUTH and TRUTH not in served.labels:
            asked["target"] = None  # Each image's own class is followed anyway.
        self._question, warnings = resolved(served, asked)
        choice = chosen(options, served.model.input)
        super().__init__(
            served, {**options, **choice.stored, **spelled_reference(self._question, options)}
        )
        self.warnings += warnings
        self._id, self._changer = choice.id, Changer(served, choice.change, options["seed"])
        self.schedule = Schedule(references=self._changer)
        self._independent = served.model.activation == "sigmoid"
        self._favoured = None
        if self._classes and isinstance(choice.change, Paste) and choice.change.favours:
            self._favoured = self._classes.find(f"label:{choice.change.favours}")

    @classmethod
    def terms(cls, served: ServedModel | None) -> dict[str, dict[str, str]]:
        properties = properties_for(served.model.input) if served else PROPERTIES
        has_classes = served is None or served.true_classes is not None
        return {
            "swap": {
                part: f"Each image gets the {part} of an image of another class."
                for part in ("background", "border")
                if has_classes
            },
            "transform": {
                each.name: f"Makes the images {each.more if each.raises else each.less}."
                for each in properties
            },
        }

    @classmethod
    def check_model(cls, served: ServedModel) -> None:
        served.require_pictures("A what-if pastes on, hides or recolours a part of each picture")

    @classmethod
    def plan(cls, served: ServedModel, options: Any, items: Sequence[Item]) -> Self:
        cls.check_model(served)
        if options["findings"] is not None:
            findings = FindingsFile.of(options["findings"]).with_crops(items, served.reader)
            options = {**options, "findings": findings.model_dump()}
        analysis = cls(served, options)
        if donors := [items[position] for position in analysis._changer.positions(items)]:
            served.require_classifier("A swap is between classes, so it needs a classifier")
            if len({donor.truth for donor in donors}) == 1:
                analysis._changer.take_items(donors)  # It refuses one class before the run starts.
        return analysis

    def load(self, position: int, item: Item) -> Case:
        versions = self._changer.versions(item)
        before = versions.before
        subject = self.served.model.task_handler.subject(self._question, before.frame)
        is_resized = versions.after and versions.after.tensor.shape != before.tensor.shape
        if is_resized and self.served.runner.traits.located:
            raise UserError("The transform alters the image's shape, so its place is lost.")
        return ChangedCase(position, item, before, versions, subject=subject)

    def measure(self, cases: Sequence[Case], batch: Batch) -> list[ImageResult]:
        changed = [case for case in cases if isinstance(case, ChangedCase)]
        before = batch.logits().float().cpu()
        control = _outputs(batch, before, [case.versions.control for case in changed], changed)
        after = _outputs(batch, before, [case.versions.after for case in changed], changed)
        return list(map(self._result, changed, torch.stack([before, control, after], 1)))

    def failed(self, position: int, item: Item, error: str) -> ImageResult:
        return ImageResult(
            super().failed(position, item, error).rows, WhatIfArtefact(sha256=file_digest(item))
        )

    def run_stage(self, stage: str, run: StageInput) -> StageOutput:
        self._changer.take_items([run.items[n] for n in self._changer.positions(run.items)])
        served, change, target = self.served, self._changer.change, self._question.target
        evidence = weigh(
            self._observations(run),
            self._classes,
            independent=self._independent,
            least_share=change.least_share,
            either_way=target is not None,
            reversible=True,
            has_origin=served.model.task != "regression",
        )
        images = [
            WhatIfImage(name=row.name, sha256=trial.sha256, status=row.status, error=row.error)
            for row, trial in zip(run.rows(), run.artefacts(), strict=True)
        ]
        warnings = _left_out(images)
        finding = evidence.finding(self._id, change.wording)
        finding.change = change.stored()
        if not finding.tested:
            finding.sentence, finding.reason = _NONE_TESTED, " ".join(warnings)
            warnings.insert(0, _NONE_TESTED)
        record = WhatIfRecord(
            **dict(finding),
            effect=evidence.followed.over_control.mean,
            ci95=evidence.followed.over_control.ci95,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            model=model_record(served, run.folder.record.model),
            environment=environment(served),
            plan=WhatIfPlan(
                seed=self.options["seed"],
                target=None if target is None else served.labels[target],
                box=self.options["box"],
                detection=self.options["detection"],
            ),
            warnings=[*run.folder.warnings(), *warnings],
            notes=run.folder.record.notes,
            images=images,
        )
        shown = list(shown_images(record, run, self._changer, served.model.input))
        documents = {
            RECORD: record.model_dump_json(indent=1),
            REPORT: render(record, self._changer, shown),
        }
        examples = examples_file(each.captioned() for each in shown)
        return StageOutput({**documents, **examples}, warnings)

    def _result(self, case: ChangedCase, outputs: Tensor) -> ImageResult:
        """Make an image's result from its (3, K) outputs."""
        versions, predictions = case.versions, []
        if self._classes:
            predictions = [self.served.prediction(outputs[0], int(outputs[0].argmax()))]
        row = WhatIfRow(**image_fields(case.position, case.item, self.served.labels, predictions))
        trial = WhatIfArtefact(sha256=versions.sha256, source=versions.source)
        if versions.after is None:
            row.status, row.error = "skipped", versions.skipped
            return ImageResult([row], trial)
        if self._favoured is not None and self._favoured in (case.item.truths or [row.predicted]):
            row.status, row.error = "skipped", _OF_THE_CUES_CLASS
            return ImageResult([row], trial)
        if not outputs.isfinite().all():
            row.status, row.error = "failed", _NOT_FINITE
            return ImageResult([row], trial)
        row.warnings = list(dict.fromkeys([*versions.before.warnings, *versions.after.warnings]))
        if self._classes:
            known = (self._question.target, versions.toward, self._favoured)
            trial.toward = next((each for each in known if each is not None), None)
            self._follow_class(row, outputs, trial.toward)
        else:
            outputs = _follow_number(row, outputs, subject_of(case))
        return ImageResult([row], trial, {_OUTPUTS: outputs.numpy().astype("<f4").tobytes()})

    def _follow_class(self, row: WhatIfRow, logits: Tensor, toward: int | None) -> None:
        """Fill in a classifier's answers, and the probabilities of `toward` or the own class.

        Where only other labels of a multi-label model flip, the first of those is followed.
        """
        labels = self.served.labels
        before, control, after = logits.argmax(1).tolist()
        own = before if row.truth is None else row.truth
        flips = flipped_by(AFTER, logits.double().numpy(), independent=self._independent)
        if self._independent and flips and own not in flips:
            own = flips[0]
        followed = own if toward is None else toward
        row.control_label, row.after_label = labels[control], labels[after]
        row.flipped = bool(flips)
        row.followed = labels[followed]
        row.before, row.control, row.after = self.served.activation(logits)[:, followed].tolist()

    def _observations(self, run: StageInput) -> Iterator[Observation]:
        """Read the outputs back, an image at a time. The copies of a file count once."""
        digests, names = set(), set()
        for item, trial, attached in zip(
            run.items, run.artefacts(), run.attachments(), strict=True
        ):
            if _OUTPUTS not in attached or trial.sha256 in digests:
                continue
            name = f"{item.name} ({trial.sha256[:8]})" if item.name in names else item.name
            digests.add(trial.sha256)
            names.add(name)
            before, control, after = np.frombuffer(attached[_OUTPUTS], "<f4").reshape(3, -1)
            yield Observation(name, before, control, after, item.truths, trial.toward, trial.source)


def _follow_number(row: WhatIfRow, outputs: Tensor, subject: Subject) -> Tensor:
    """Fill in the one number of another task, and give it as (3, 1) outputs."""
    weights = weights_for([subject.target], outputs[:1])[0]
    answer, scores = subject.answer(outputs[0], weights), outputs @ weights
    row.followed = answer.target.label
    row.before, row.control, row.after = scores.tolist()
    row.warnings += answer.warnings
    return scores[:, None]


def _outputs(
    batch: Batch, before: Tensor, arm: Sequence[Prepared | None], cases: Sequence[Case]
) -> Tensor:
    """Run one arm of a batch. An image that it leaves as it is keeps its outputs from `before`."""
    new = {
        row: each.tensor
        for row, (each, case) in enumerate(zip(arm, cases, strict=True))
        if each is not None and each is not case.prepared
    }
    outputs = before.clone()
    if new:
        inputs = batch.runner.place(torch.stack(list(new.values())))
        outputs[list(new)] = batch.runner.logits(inputs).float().cpu()
    return outputs


def _left_out(images: Sequence[WhatIfImage]) -> list[str]:
    """Warn of the images that the figures do not cover, with the commonest reason."""
    warnings = []
    for status, happened in (("failed", "failed"), ("skipped", "were left out")):
        reasons = Counter(image.error for image in images if image.status == status)
        for reason, _ in reasons.most_common(1):
            such = "" if len(reasons) == 1 else " Their rows say why. The commonest reason:"
            warnings.append(
                f"{reasons.total():,} of {len(images):,} images {happened}.{such} {reason}"
            )
    tested = [image.sha256 for image in images if image.status == "ok"]
    if copies := len(tested) - len(set(tested)):
        warnings.append(f"{copies:,} images are copies of others, and are not counted again.")
    return warnings
