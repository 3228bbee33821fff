"""The `repair` analysis: one pass over the images, and then training, judging and saving."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from pydantic import BaseModel

from gradsight.app.analyses.compare import Comparison, compare_within
from gradsight.app.analyses.compare.documents import examples
from gradsight.app.analyses.compare.trials import MOST_TRIALS
from gradsight.app.analyses.examples import examples_file
from gradsight.app.analyses.provenance import environment, model_record
from gradsight.app.analyses.repair.checkpoint import MODEL_FILES, write_model
from gradsight.app.analyses.repair.covering import Covering
from gradsight.app.analyses.repair.judging import checks_of, grown_findings, needed_cues
from gradsight.app.analyses.repair.record import (
    RECORD,
    REPORT,
    RepairCheck,
    RepairRecord,
    SplitNames,
)
from gradsight.app.analyses.repair.report import growth_warning, report_of, summary_of
from gradsight.app.analyses.repair.requirements import check_counts, check_judges, unjudged_classes
from gradsight.app.analyses.repair.searching import SEARCH_PASSES, new_suspects
from gradsight.app.analyses.repair.splits import (
    MOST_TO_JUDGE,
    ImageFacts,
    Splits,
)
from gradsight.app.analyses.repair.training import Trained, Trainer, last_layer_passes, trainee_of
from gradsight.app.analyses.whatif.stored import FindingsFile, StoredFinding
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import fetch_soon
from gradsight.app.errors import UserError
from gradsight.app.options.repair import RepairOptions
from gradsight.app.runs import files
from gradsight.app.runs.analysis import Analysis, Case, ImageResult, StageInput, StageOutput
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.runs.rows import ImageRow, image_fields
from gradsight.app.service.served import ServedModel
from gradsight.explain import Batch
from gradsight.explain.backend.wrapper import Wrapper
from gradsight.explain.screen.findings import remember
from gradsight.explain.training.trainee import Trainee
from gradsight.models import ModelError
from gradsight.models.errors import some

_JUDGED_SHARE = 0.15  # About what is held out, for an estimate of the work.


class RepairImage(BaseModel):
    facts: ImageFacts | None = None  #: None for an image that failed.


@dataclass(frozen=True)
class RepairCase(Case):
    sha256: str


@ANALYSES.register("repair")
class RepairAnalysis(Analysis):
    """Trains a copy of the model to ignore some findings, and judges it on held-out images."""

    Options, Artefact = RepairOptions, RepairImage
    stages = ("repair",)
    files, optional_files = (RECORD, REPORT), MODEL_FILES
    takes_holdout = True

    def __init__(self, served: ServedModel, options: RepairOptions) -> None:
        self.check_model(served)
        self._findings = _stored_findings(options)
        self._remove = list(dict.fromkeys(options["remove"]))
        stored = {"cues": [finding.model_dump() for finding in self._findings.values()]}
        super().__init__(served, {**options, "findings": stored, "remove": self._remove})

    @classmethod
    def check_model(cls, served: ServedModel) -> None:
        served.require_pictures("A repair removes what discovery finds, which is only in pictures")
        served.require_images_alone("A repair trains on images alone; retrain it in your own code")
        served.require_classifier("A repair trains on classes, so it needs a classifier")

    @classmethod
    def plan(cls, served: ServedModel, options: RepairOptions, items: Sequence[Item]) -> Self:
        """Refuse now whatever would end the run once its images had been read."""
        findings = FindingsFile(cues=list(cls(served, options)._findings.values()))
        complete = findings.with_crops(items, served.reader).model_dump()
        analysis = cls(served, {**options, "findings": complete})
        for name in analysis._remove:
            _check_change(analysis._findings[name])
        served.call(partial(trainee_of, served))
        check_counts(items)
        analysis.warnings += unjudged_classes(items, served)
        if served.model.arch is None and served.model.source != "memory":
            served.call(partial(_check_saving, served))
            analysis.warnings.append(
                f"The file of {served.name} is not written again in its own format. The repair is "
                "saved as a torch model, which its model.toml serves."
            )
        return analysis

    def expected_passes(self, images: int) -> int:
        """Count those of a repair for which the last layer is enough."""
        trials = 4 * len(self._findings) * min(round(_JUDGED_SHARE * images), MOST_TRIALS)
        training = images * (self.passes + last_layer_passes(len(self._remove)))
        return training + SEARCH_PASSES + trials

    def load(self, position: int, item: Item) -> Case:
        prepared = self.served.reader.prepare(item.source)
        return RepairCase(position, item, prepared, item.source.file_digest().hex())

    def measure(self, cases: Sequence[Case], batch: Batch) -> list[ImageResult]:
        served, results = self.served, []
        independent = served.model.activation == "sigmoid"
        for case, logits in zip(cases, batch.logits().cpu(), strict=True):
            assert isinstance(case, RepairCase)
            item, best = case.item, served.prediction(logits, int(logits.argmax()))
            row = ImageRow(**image_fields(case.position, item, served.labels, [best]))
            facts = ImageFacts.of(
                case.sha256, case.prepared.tensor, logits, item.truths, independent
            )
            results.append(ImageResult([row], RepairImage(facts=facts)))
        return results

    def run_stage(self, stage: str, run: StageInput) -> StageOutput:
        facts = {n: each.facts for n, each in enumerate(run.artefacts()) if each.facts}
        holdout = [n for n, item in enumerate(run.items) if item.held_out]
        seed = self.options["seed"]
        try:
            splits = Splits.of(facts, seed, holdout)
        except UserError as error:
            raise UserError(" ".join([str(error), *_unused_images(run)])) from error
        changes = {name: self._findings[name].restored() for name in self._remove}
        check_judges(self.served, changes, {n: facts[n] for n in splits.judge}, run.items)
        run.folder.inner.mkdir(exist_ok=True)
        fetch_soon(run.items)  # Another process may have measured them.
        trained = Trainer(
            self.served,
            changes,
            run.items,
            facts,
            splits,
            seed=seed,
            folder=run.folder.inner / "training",
            on_device=run.on_device,
            on_progress=lambda progress: run.advance(progress.step, progress.done, progress.total),
        ).train()
        if trained.trainee is None:
            return _output(run, self._record(run, splits, trained, None, []), None)
        repaired = run.on_device(partial(self._served_copy, trained.trainee))
        judges = [run.items[n] for n in sorted(splits.judge)]
        comparison = self._compared(run, repaired, [run.items[n] for n in splits.train], judges)
        covering = Covering(run, self.served, repaired, list(changes.values()), seed)
        checks = checks_of(comparison.record, partial(covering.old_against_new, judges))
        sample = [run.items[n].labelled(facts[n].classes) for n in splits.judge[:MOST_TO_JUDGE]]
        checks += needed_cues(covering.shown_against_covered(sample))
        record = self._record(run, splits, trained, comparison, checks)
        if not record.repaired:
            return _output(run, record, comparison)
        run.advance("saving the model", 0, 1)
        shutil.rmtree(folder := run.folder.inner / "model", ignore_errors=True)
        folder.mkdir()
        state = run.on_device(trained.trainee.state_dict)
        if lack := run.on_device(partial(write_model, folder, repaired.model, state, self.served)):
            record.warnings.append(lack)
        record.files = [name for name in MODEL_FILES if (folder / name).exists()]
        return _output(run, record, comparison, [folder / name for name in record.files])

    def _compared(
        self, run: StageInput, repaired: ServedModel, seen: Sequence[Item], judges: Sequence[Item]
    ) -> Comparison:
        """Try the file's findings on the held-out images, and new cues from the `seen` ones.

        A file with no other finding has no probe or background either, so those are looked for too.
        That needs a name of its own for each image.
        """
        seed = self.options["seed"]
        suspects = new_suspects(run, repaired, seen, seed)
        has_others = len(self._findings) > len(self._remove)
        comparison = compare_within(
            run,
            repaired,
            self.served,
            judges,
            findings=FindingsFile(cues=[*self._findings.values(), *suspects]).model_dump(),
            forbid=self._remove,
            discover=not has_others and len({item.name for item in judges}) == len(judges),
            benchmarks=[],
            seed=seed,
        )
        for each in comparison.record.findings:
            each.discovered = each.id not in self._findings
        return comparison

    def _served_copy(self, trainee: Trainee) -> ServedModel:
        network, served = trainee.network, self.served
        while isinstance(network, Wrapper):
            network = network.wrapped
        model = served.model.with_network(network.requires_grad_(False))
        model.name = f"{served.name[:100]}-repaired"
        remember(model.network, served.findings, model.input)  # Training changes no operation.
        return ServedModel(model, served.settings, run=served.run)

    def _record(
        self,
        run: StageInput,
        splits: Splits,
        trained: Trained,
        comparison: Comparison | None,
        checks: list[RepairCheck],
    ) -> RepairRecord:
        grown = grown_findings(comparison.record) if comparison else []
        repaired = bool(checks) and all(check.verdict != "fail" for check in checks)
        warnings = [*run.folder.warnings(), *_unused_images(run)]
        if grown and repaired:
            warnings.append(growth_warning(grown))
        parts = {
            part: [run.items[n].name for n in sorted(getattr(splits, part))]
            for part in SplitNames.model_fields
        }
        return RepairRecord(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            repaired=repaired,
            summary=summary_of(trained.record, checks, comparison.record if comparison else None),
            remove=self._remove,
            training=trained.record,
            checks=checks,
            grown=[each.id for each in grown],
            comparison=comparison.record if comparison else None,
            files=[],
            splits=SplitNames(**parts),
            has_holdout=any(item.held_out for item in run.items),
            model=model_record(self.served, run.folder.record.model),
            environment=environment(self.served),
            seed=self.options["seed"],
            warnings=warnings,
            notes=run.folder.notes(),
        )


def _output(
    run: StageInput, record: RepairRecord, comparison: Comparison | None, model: Sequence[Path] = ()
) -> StageOutput:
    contents: dict[str, files.Content | bytes] = {path.name: files.blocks(path) for path in model}
    contents[RECORD] = record.model_dump_json(indent=1)
    contents[REPORT] = report_of(record, comparison.pictures if comparison else None)
    if comparison and comparison.pictures:
        contents |= examples_file(examples(comparison.record, comparison.pictures))
    known = run.folder.warnings()
    return StageOutput(contents, [text for text in record.warnings if text not in known])


def _unused_images(run: StageInput) -> list[str]:
    if not (failed := [row for row in run.rows() if row.error]):
        return []
    first = failed[0]
    count = f"{len(failed):,} of {len(run.items):,} images"
    return [f"{count} could not be used, such as {first.name}: {first.error}"]


def _stored_findings(options: RepairOptions) -> dict[str, StoredFinding]:
    """Read the findings, and refuse to remove one that is not among them."""
    if options["findings"] is None:
        raise UserError("A repair needs findings: a discovery.json or a whatif.json.")
    findings = FindingsFile.of(options["findings"]).by_id()
    known = some(findings, 20) or "none"
    if not options["remove"]:
        raise UserError(f"Name what to remove, from that file's findings: {known}.")
    for name in options["remove"]:
        if name not in findings:
            raise UserError(f"{name[:100]} is not among that file's findings: {known}.")
    return findings


def _check_change(finding: StoredFinding) -> None:
    if finding.change and finding.change.get("kind") == "function":
        raise UserError(
            f"The finding {finding.id} was made by a function, which a repair cannot repeat; use "
            "that function as an augmentation in your own training."
        )
    finding.restored()


def _check_saving(served: ServedModel) -> None:
    """Refuse a graph, such as ONNX's, that cannot be saved. No code could load its bare weights."""
    with TemporaryDirectory(prefix="gradsight-") as scratch:
        try:
            served.model.save(scratch)
        except ModelError as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            raise UserError(
                f"{served.name} could not be saved after training ({cause}); repair the checkpoint "
                "that it was exported from."
            ) from error
