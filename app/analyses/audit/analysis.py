"""The `audit` analysis: scores beside those of controls, and then a report."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from gradsight.app.analyses.audit import quick
from gradsight.app.analyses.audit.conclusion import RECORD, REPORT, Audit, conclude
from gradsight.app.analyses.audit.image_summary import ImageSummary, image_summaries
from gradsight.app.analyses.audit.options import (
    FIRST_STEPS,
    RANDOMISATION,
    VERDICTS,
    GateLimits,
    with_defaults,
)
from gradsight.app.analyses.audit.provenance import plan_record
from gradsight.app.analyses.scorer import USABLE, Scorer, ScoreRow, summarise_scores
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import file_digest
from gradsight.app.errors import UserError
from gradsight.app.options.analyses import AuditOptions, ScoresOptions
from gradsight.app.options.checking import given_of, part_of
from gradsight.app.runs.analysis import (
    Analysis,
    Case,
    ImageResult,
    Schedule,
    StageInput,
    StageOutput,
)
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.runs.summary import Summary
from gradsight.app.service.served import ServedModel
from gradsight.explain import BENCHMARKS, METHODS, Batch, Explainer, Randomisation
from gradsight.explain.benchmarks.usable import UsableMap
from gradsight.explain.benchmarks.verdicts import MIN_IMAGES
from gradsight.explain.methods.controls import CONTROLS


@ANALYSES.register("audit")
class AuditAnalysis(Analysis):
    """A verdict on each method, from its scores beside those of the controls."""

    Options, Row, Artefact = AuditOptions, ScoreRow, ImageSummary
    stages, files = ("report",), (RECORD, REPORT)

    def __init__(
        self, served: ServedModel, options: AuditOptions, custom: Mapping[str, Explainer] = {}
    ) -> None:
        """`options` come from `plan`. `custom` names the caller's own explainers."""
        self._limits, params = GateLimits.of(options["params"]), dict(options["params"])
        given_limits = {VERDICTS: params.pop(VERDICTS)} if VERDICTS in params else {}
        for name, explainer in custom.items():
            _check_custom(name, explainer, served)
        controls = {
            name: CONTROLS[name].create(network=served.network, seed=options["seed"])
            for name in CONTROLS
        }
        scored = part_of(ScoresOptions, {**options, "params": params})
        self.scorer = scorer = Scorer(served, scored, {**custom, **controls}, {USABLE: UsableMap()})
        randomisation = scorer.benchmarks[RANDOMISATION]
        assert isinstance(randomisation, Randomisation)
        randomisation.first_steps = FIRST_STEPS
        stored = given_of(AuditOptions, scorer.stored)
        super().__init__(served, {**options, **stored, "params": stored["params"] | given_limits})
        self.warnings += scorer.subjects.warnings
        self.rows_per_image, self.passes = scorer.rows_per_image, scorer.passes
        rounds = partial(quick.next_round, scorer, options["seed"], self._limits.min_lead)
        self.schedule = Schedule(scorer.references, rounds if options["quick"] else None)
        self.methods = [name for name in scorer.explainers if name not in CONTROLS]
        self._concluded: Audit | None = None

    @classmethod
    def terms(cls, served: ServedModel | None) -> dict[str, dict[str, str]]:
        return {
            "methods": {name: CONTROLS[name].summary for name in CONTROLS},
            "benchmarks": {USABLE: "The share of the maps that are not empty, flat or broken."},
        }

    @classmethod
    def plan(
        cls,
        served: ServedModel,
        options: AuditOptions,
        items: Sequence[Item],
        custom: Mapping[str, Explainer] = {},
    ) -> Self:
        options, left_out = with_defaults(served, options, items)
        analysis = cls(served, options, custom)
        analysis.scorer.check(items)
        analysis.warnings += left_out
        if options["quick"] and any(item.boxes or item.mask for item in items):
            analysis.warnings.append(
                "A quick audit ignores the boxes and masks, since they decide no verdict; a full "
                "one scores how well the maps find them."
            )
        if len(items) < MIN_IMAGES:
            analysis.warnings.append(
                f"With fewer than {MIN_IMAGES} images, every verdict is inconclusive; "
                f"this audit has {len(items)}."
            )
        return analysis

    def load(self, position: int, item: Item) -> Case:
        return self.scorer.load(position, item)

    def measure(self, cases: Sequence[Case], batch: Batch) -> list[ImageResult]:
        explained = self.scorer.explain(cases, batch)
        rows = self.scorer.rows(cases, explained)
        maps = {method: each for method, each in explained.items() if method in self.methods}
        summaries = image_summaries(self.served, cases, maps)
        return [ImageResult(*pair) for pair in zip(rows, summaries, strict=True)]

    def failed(self, position: int, item: Item, error: str) -> ImageResult:
        summary = ImageSummary(position=position, sha256=file_digest(item), error=error)
        return ImageResult(self.scorer.failed_rows(position, item, error), summary)

    def run_stage(self, stage: str, run: StageInput) -> StageOutput:
        audit = self.conclusion(run)
        known = run.folder.record.warnings
        return StageOutput(audit.files, [w for w in audit.record.warnings if w not in known])

    def conclusion(self, run: StageInput) -> Audit:
        """Conclude once, since a Python caller gets this object as well as the stage's files."""
        if self._concluded is None:
            plan = plan_record(self.scorer, self.options)
            self._concluded = conclude(self.scorer, plan, self._limits, run)
        return self._concluded

    @classmethod
    def summarise(cls, options: Mapping[str, Any], rows: Iterable[Any]) -> list[Summary]:
        return summarise_scores(rows, options["params"])


def _check_custom(name: str, explainer: Explainer, served: ServedModel) -> None:
    served.require_classifier("A custom explainer is given classes, so it needs a classifier")
    if name in METHODS or name in BENCHMARKS or name.startswith("control_"):
        raise UserError(f"{name!r} names a built-in method, benchmark or control; choose another.")
    if not isinstance(explainer, Explainer) or explainer.network is not served.network:
        raise UserError(
            f"{name!r} must be an explainer of the audited model's own network, "
            "as CustomExplainer(model.network, fn) is."
        )
