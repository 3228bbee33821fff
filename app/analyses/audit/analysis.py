"""The `audit` analysis: the `scores` analysis with controls, and then a report."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from gradsight.app.analyses.audit import quick
from gradsight.app.analyses.audit.conclusion import RECORD, REPORT, Audit, conclude
from gradsight.app.analyses.audit.image_summary import ImageSummary, image_summaries
from gradsight.app.analyses.audit.options import (
    USABLE,
    VERDICTS,
    GateLimits,
    with_defaults,
)
from gradsight.app.analyses.provenance import file_digest
from gradsight.app.analyses.scores import Scores
from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.options.analyses import AuditOptions, ScoresOptions
from gradsight.app.options.checking import given_of, part_of
from gradsight.app.runs.analysis import ANALYSES, Case, ImageResult, StageInput, StageOutput
from gradsight.app.runs.records import Round
from gradsight.app.service.served import ServedModel
from gradsight.explain import BENCHMARKS, METHODS, Batch, Explainer
from gradsight.explain.benchmarks.usable import UsableMap
from gradsight.explain.benchmarks.verdicts import MIN_IMAGES
from gradsight.explain.methods.controls import CONTROLS


@ANALYSES.register("audit")
class AuditAnalysis(Scores):
    """A verdict on each method, from its scores beside those of the controls."""

    Options = AuditOptions
    Artefact = ImageSummary
    stages = ("report",)
    files = (RECORD, REPORT)

    def __init__(
        self,
        served: ServedModel,
        options: AuditOptions,
        custom: Mapping[str, Explainer] | None = None,
    ) -> None:
        """`options` come from `plan`. `custom` names the caller's own explainers."""
        self._limits, params = GateLimits.of(options["params"]), dict(options["params"])
        given_limits = {VERDICTS: params.pop(VERDICTS)} if VERDICTS in params else {}
        super().__init__(served, part_of(ScoresOptions, {**options, "params": params}))
        self.options = {**options, **given_of(AuditOptions, self.options)}
        self.in_rounds = options["quick"]
        self.options["params"].update(given_limits)
        for name, explainer in (custom or {}).items():
            _check_custom(name, explainer, served)
            self.explainers[name], self.resumable = explainer, False
        self.methods = list(self.explainers)
        for name in CONTROLS:
            self.explainers[name] = CONTROLS[name].create(
                network=served.network, seed=options["seed"]
            )
        self.benchmarks = {USABLE: UsableMap(), **self.benchmarks}
        self.count_costs()
        self._concluded: Audit | None = None

    @classmethod
    def plan(
        cls,
        served: ServedModel,
        options: AuditOptions,
        items: Sequence[Item],
        custom: Mapping[str, Explainer] | None = None,
    ) -> Self:
        options, left_out = with_defaults(served, options, items)
        analysis = cls(served, options, custom)
        analysis.check(items)
        analysis.warnings += left_out
        if len(items) < MIN_IMAGES:
            analysis.warnings.append(
                f"With fewer than {MIN_IMAGES} images, every verdict is inconclusive; "
                f"this audit has {len(items)}."
            )
        return analysis

    def next_round(self, run: StageInput) -> Round:
        return quick.next_round(self, self._limits.min_lead, run)

    def measure(self, cases: Sequence[Case], batch: Batch) -> list[ImageResult]:
        explained = self.explain(cases, batch)
        rows = self.rows_of(cases, explained)
        maps = {method: each for method, each in explained.items() if method in self.methods}
        summaries = image_summaries(self.served, cases, maps)
        return [ImageResult(*pair) for pair in zip(rows, summaries, strict=True)]

    def failed(self, position: int, item: Item, error: str) -> ImageResult:
        summary = ImageSummary(position=position, sha256=file_digest(item), error=error)
        return ImageResult(super().failed(position, item, error).rows, summary)

    def run_stage(self, stage: str, run: StageInput) -> StageOutput:
        audit = self.conclusion(run)
        known = run.folder.record.warnings
        return StageOutput(audit.files, [w for w in audit.record.warnings if w not in known])

    def conclusion(self, run: StageInput) -> Audit:
        """Kept, since a Python caller gets this object as well as the stage's files."""
        self._concluded = self._concluded or conclude(self, self._limits, run)
        return self._concluded

    @classmethod
    def score_range(cls, benchmark: str, options: Mapping[str, Any]) -> tuple[float, float]:
        if benchmark == USABLE:
            return UsableMap.score_range
        return super().score_range(benchmark, options)


def _check_custom(name: str, explainer: Explainer, served: ServedModel) -> None:
    served.require_classifier("A custom explainer is given classes, so it needs a classifier")
    if name in METHODS or name in BENCHMARKS or name.startswith("control_"):
        raise UserError(f"{name!r} names a built-in method, benchmark or control; choose another.")
    if not isinstance(explainer, Explainer) or explainer.network is not served.network:
        raise UserError(
            f"{name!r} must be an explainer of the audited model's own network, "
            "as CustomExplainer(model.network, fn) is."
        )
