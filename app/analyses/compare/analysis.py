"""The `compare` analysis: one pass over the images with both models, and then its stages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gradsight.app.analyses.compare.conclusion import conclude
from gradsight.app.analyses.compare.disagreement import disagreement
from gradsight.app.analyses.compare.documents import documents, examples, pictured
from gradsight.app.analyses.compare.measured import ComparePictures, FindingTrials, Measurements
from gradsight.app.analyses.compare.minimums import check_minimums, parse_minimums
from gradsight.app.analyses.compare.pictures import map_pairs
from gradsight.app.analyses.compare.record import FILES, ComparedImage, ComparedModels, ComparePlan
from gradsight.app.analyses.compare.rows import (
    AGREEMENT,
    ComparisonRow,
    agreement_fields,
    joined_row,
    score_series,
)
from gradsight.app.analyses.compare.side import SideCase, SideResult
from gradsight.app.analyses.compare.sides import Sides
from gradsight.app.analyses.compare.trials import MOST_FORBIDDEN_TRIALS, MOST_TRIALS, PairedTrials
from gradsight.app.analyses.discover import Discover, Discovery
from gradsight.app.analyses.discover.record import RECORD as DISCOVERY
from gradsight.app.analyses.discover.record import DiscoveryRecord
from gradsight.app.analyses.examples import examples_file
from gradsight.app.analyses.provenance import environment, model_record
from gradsight.app.analyses.scorer import USABLE, summarise_scores
from gradsight.app.analyses.whatif.stored import FindingsFile, StoredFinding
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import file_digest
from gradsight.app.errors import UserError
from gradsight.app.options.analyses import DiscoverOptions
from gradsight.app.options.checking import checked
from gradsight.app.options.compare import CompareOptions
from gradsight.app.runs.analysis import (
    Case,
    Deferred,
    ImageResult,
    PairAnalysis,
    Schedule,
    StageInput,
    StageOutput,
)
from gradsight.app.runs.exhibits import Exhibit
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.local import run_within
from gradsight.app.runs.pairs import ModelPair
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.runs.summary import Summary
from gradsight.app.service.served import ServedModel
from gradsight.models.errors import some

DISCOVERY_REPORT = "discovery.html"


@dataclass(frozen=True)
class PairedCase(Case):
    old: SideCase
    new: SideCase
    sha256: str | None


@ANALYSES.register("compare")
class Compare(PairAnalysis):
    """A new model against an old one on the same images, with a gate on the new one."""

    Options, Row, Artefact = CompareOptions, ComparisonRow, ComparedImage
    has_attachments = True
    stages: tuple[str, ...] = ("report",)
    files: tuple[str, ...] = FILES

    def __init__(self, pair: ModelPair, options: CompareOptions) -> None:
        self._sides = sides = Sides(pair, options)
        self._minimums = parse_minimums(options["min"])
        self._findings = _stored_findings(options)
        super().__init__(pair, {**options, **sides.stored, "findings": self._findings_to_store()})
        self.warnings += sides.warnings
        self.pictures = ComparePictures()  #: Those of the report, once this process has drawn them.
        self.rows_per_image = sides.new.scorer.rows_per_image
        self.passes = sides.old.scorer.passes + sides.new.scorer.passes
        self.schedule = Schedule(references=sides if sides.new.scorer.references else None)
        if options["discover"]:
            self.stages = ("discover", *self.stages)
            self.files = (*self.files, DISCOVERY, DISCOVERY_REPORT)

    def check(self, items: Sequence[Item]) -> None:
        self._sides.check(items)
        if self._findings:
            file = FindingsFile(cues=list(self._findings.values()))
            self._findings = file.with_crops(items, self.served.reader).by_id()
            self.options["findings"] = self._findings_to_store()
        for name in self.options["forbid"]:
            self._findings[name].restored()  # It refuses one that could not be tried.
        scorer, names = self._sides.new.scorer, self._sides.names
        check_minimums(
            self._minimums,
            classes=sorted({names[place] for item in items for place in item.truths}),
            scores=[(m, b) for m in scorer.explainers for b in scorer.benchmarks if b != USABLE],
        )
        if self.options["discover"]:
            self._discovery(items)

    def expected_passes(self, images: int) -> int:
        passes = self.passes * images + 4 * len(self._findings) * min(images, MOST_TRIALS)
        if self.options["discover"]:
            passes += self._discovery([]).expected_passes(images)
        return passes

    def load(self, position: int, item: Item) -> Case:
        old, new = self._sides.cases(position, item)
        return PairedCase(position, item, new.prepared, old, new, file_digest(item))

    def results(self, cases: Sequence[Case]) -> list[Deferred]:
        paired = [case for case in cases if isinstance(case, PairedCase)]
        of_old = self._sides.old.results([case.old for case in paired])
        of_new = self._sides.new.results([case.new for case in paired])
        return [
            partial(self._joined, case.item, case.sha256, old, new)
            for case, old, new in zip(paired, of_old, of_new, strict=True)
        ]

    def failed(self, position: int, item: Item, error: str) -> ImageResult:
        old, new = (side.failed(position, item, error) for side in self._sides)
        return self._joined(item, file_digest(item), old, new)

    def run_stage(self, stage: str, run: StageInput) -> StageOutput:
        return self._discover(run) if stage == "discover" else self._report(run)

    @classmethod
    def terms(cls, served: ServedModel | None) -> dict[str, dict[str, str]]:
        return {
            "benchmarks": {
                AGREEMENT: "How alike the two models' maps of an image are, from 0 to 1."
            }
        }

    @classmethod
    def summarise(cls, options: Mapping[str, Any], rows: Iterable[Any]) -> list[Summary]:
        """Summarise the new model's scores, and the agreement of the maps."""
        return summarise_scores(rows, options["params"])

    @classmethod
    def exhibits(cls, folder: RunFolder) -> Iterable[Exhibit]:
        return Discover.exhibits(folder) if DISCOVERY in folder.record.layout.files else ()

    def _findings_to_store(self) -> dict[str, Any] | None:
        stored = [finding.model_dump() for finding in self._findings.values()]
        return {"cues": stored} if stored else None

    def _joined(
        self, item: Item, sha256: str | None, old: SideResult, new: SideResult
    ) -> ImageResult:
        names, first = self._sides.names, self.options["methods"][0]
        distances = {
            method: disagreement(old.maps[method], new.maps[method])
            for method in old.maps.keys() & new.maps.keys()
        }
        image = ComparedImage(
            name=item.name,
            sha256=sha256,
            truths=[names[place] for place in item.truths],
            old=old.answer,
            new=new.answer,
            map_distance=distances.get(first),
        )
        rows = []
        for of_old, of_new in zip(old.rows, new.rows, strict=True):
            fields: dict[str, Any] = {}
            if item.truth is not None and of_new.truth is None:  # The new model lacks its class.
                fields = {"truth": item.truth, "truth_label": names[item.truth]}
            if of_new.benchmark == USABLE:
                fields |= agreement_fields(distances.get(of_new.method), of_old, of_new)
            rows.append(joined_row(image, of_old, of_new, **fields))
        sides = {"old": old, "new": new} if first in distances else {}
        return ImageResult(rows, image, {k: v.maps[first].to_bytes() for k, v in sides.items()})

    def _discovery(self, items: Sequence[Item]) -> Discover:
        options = checked(DiscoverOptions, {"seed": self.options["seed"]})
        discovery = Discover.plan(self.served, options, list(map(self.pair.new.own_item, items)))
        discovery.is_nested = True
        return discovery

    def _discover(self, run: StageInput) -> StageOutput:
        items = list(map(self.pair.new.own_item, run.items))
        with run_within(run, "discovery", self._discovery(run.items), items) as inner:
            found = Discovery.of(inner.folder)
        contents = {DISCOVERY: found.record.model_dump_json(indent=1), DISCOVERY_REPORT: found.html}
        return StageOutput(contents, [f"Discovery: {text}" for text in found.record.warnings])

    def _report(self, run: StageInput) -> StageOutput:
        sides, request, options = self._sides, run.folder.record, self.options
        assert request.against is not None
        trials = PairedTrials(sides, run, options["seed"])
        classes, earlier = self.pair.classes, run.folder.warnings()
        record = conclude(
            Measurements(
                models=ComparedModels(
                    old=model_record(sides.old.served, request.against),
                    new=model_record(sides.new.served, request.model),
                    identical=len(request.digests) == 1,
                    only_old=classes.only_old,
                    only_new=classes.only_new,
                ),
                environment=environment(sides.new.served),
                old_environment=environment(sides.old.served),
                plan=ComparePlan(
                    seed=options["seed"],
                    gate=bool(options["gate"] or options["forbid"] or self._minimums),
                    forbid=options["forbid"],
                    minimums=self._minimums,
                    discover=options["discover"],
                    map_method=options["methods"][0],
                ),
                images=list(run.artefacts()),
                scores=score_series(run.rows()),
                findings=self._tried(trials, run),
                warnings=earlier,
                notes=request.notes,
            )
        )
        self.pictures = ComparePictures(map_pairs(sides, run, pictured(record)), trials.examples)
        warnings = [text for text in record.warnings if text not in earlier]
        shown = examples_file(examples(record, self.pictures))
        return StageOutput({**documents(record, self.pictures), **shown}, warnings)

    def _tried(self, trials: PairedTrials, run: StageInput) -> Iterator[FindingTrials]:
        """Try the stored findings, and then any others that the new model was found to rely on."""
        for name, finding in self._findings.items():
            is_forbidden = name in self.options["forbid"]
            yield trials.tried(finding, MOST_FORBIDDEN_TRIALS if is_forbidden else MOST_TRIALS)
        if self.options["discover"]:
            record = DiscoveryRecord.model_validate_json(run.folder.file(DISCOVERY).read_bytes())
            known = set(self._findings)
            for found in (*record.cues, record.background, *record.probes):
                if found and found.verdict == "relied_on" and found.id not in known:
                    known.add(found.id)
                    finding = StoredFinding(id=found.id, change=found.change)
                    yield replace(trials.tried(finding, MOST_TRIALS), discovered=True)


def _stored_findings(options: CompareOptions) -> dict[str, StoredFinding]:
    """Read the findings, and refuse to forbid one that is not among them."""
    if options["findings"] is None:
        if options["forbid"]:
            raise UserError(
                "forbid names a finding; give its discovery.json or whatif.json as findings."
            )
        return {}
    findings = FindingsFile.of(options["findings"]).by_id()
    for name in options["forbid"]:
        if name not in findings:
            known = some(findings, 20) or "none"
            raise UserError(f"The forbidden {name[:100]} is not among the findings: {known}.")
    return findings
