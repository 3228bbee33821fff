"""The `discover` analysis: one pass over the images, and then its stages."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from pydantic import TypeAdapter

from gradsight.app.analyses.discover import finding, sweep
from gradsight.app.analyses.discover.background import SWAPPED_IMAGES, Background
from gradsight.app.analyses.discover.conclusion import conclude, image_list
from gradsight.app.analyses.discover.earlier import Earlier, check_forbidden, class_of
from gradsight.app.analyses.discover.experiment import Experiment
from gradsight.app.analyses.discover.leaks import Leak
from gradsight.app.analyses.discover.overview import cue_places
from gradsight.app.analyses.discover.probes import PROBE_IMAGES, probe, property_of
from gradsight.app.analyses.discover.proof import TRIALS, prove, suspects
from gradsight.app.analyses.discover.recheck import Rechecks, gate_of, out_of_view, recheck
from gradsight.app.analyses.discover.record import (
    ENOUGH_IMAGES,
    RECORD,
    Cue,
    DiscoveryPlanRecord,
    DiscoveryRecord,
    ProbeResult,
)
from gradsight.app.analyses.discover.report.render import render
from gradsight.app.analyses.discover.surroundings import SURROUNDINGS, Surroundings
from gradsight.app.analyses.findings.record import Finding
from gradsight.app.analyses.gate import GateResult
from gradsight.app.analyses.pages import in_frame
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import fetch_soon, file_digest, reading_ahead
from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError
from gradsight.app.options.analyses import DiscoverOptions
from gradsight.app.runs.analysis import Analysis, Case, ImageResult, StageInput, StageOutput
from gradsight.app.runs.data_frames import ResultWithRows
from gradsight.app.runs.exhibits import CuePlace
from gradsight.app.runs.folder import Results, RunFolder
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.service.served import ServedModel
from gradsight.explain import Batch, NotApplicableError
from gradsight.explain.cues.features import Depths
from gradsight.explain.cues.grouping import FEWEST_IMAGES
from gradsight.models.errors import some

REPORT, IMAGE_LIST, SUSPECTS = "report.html", "cues.csv", "suspects.json"
MOST_CLASSES = 10  #: Unless they are named, since each costs about 600 passes.

_FOUND = TypeAdapter(list[finding.CueMatches])
_CUES = TypeAdapter(list[Cue])
_FINDINGS = TypeAdapter(list[Finding])
_PROBES = TypeAdapter(list[ProbeResult])


@dataclass(frozen=True)
class Discovery(ResultWithRows):
    """What `discover` found. `record` is `discovery.json`, and a notebook shows the report."""

    record: DiscoveryRecord
    rows: list[sweep.DiscoveryRow] = field(repr=False)
    html: str = field(repr=False)

    @classmethod
    def of(cls, results: Results) -> Self:
        record = DiscoveryRecord.model_validate_json(results.file(RECORD).read_bytes())
        rows = list(map(sweep.DiscoveryRow.model_validate_json, results.rows()))
        return cls(record, rows, results.file(REPORT).read_text(encoding="utf-8"))

    @property
    def cues(self) -> list[Cue]:
        return self.record.cues

    @property
    def probes(self) -> list[ProbeResult]:
        return self.record.probes

    @property
    def background(self) -> Background | None:
        return self.record.background

    @property
    def leaks(self) -> list[Leak]:
        return self.record.leaks

    @property
    def gate(self) -> GateResult | None:
        """With `forbid`."""
        return self.record.gate

    @property
    def summary(self) -> str:
        return self.record.summary

    def to_dict(self) -> dict[str, Any]:
        return self.record.model_dump(mode="json")

    def __repr__(self) -> str:
        return f"<Discovery: {self.summary}>"

    def _repr_html_(self) -> str:
        return in_frame(self.html)


def recheck_content(earlier: Discovery | Mapping[str, Any] | bytes) -> bytes:
    """Give the part of an earlier discovery that a recheck needs, as JSON."""
    document = earlier.to_dict() if isinstance(earlier, Discovery) else earlier
    return Earlier.of(document).model_dump_json().encode()


@ANALYSES.register("discover")
class Discover(Analysis):
    """The cues, backgrounds and properties that a model relies on, tested by intervention."""

    Options, Row, Artefact = DiscoverOptions, sweep.DiscoveryRow, sweep.Seen
    stages: tuple[str, ...] = ("find", "search", "test", "probe", "background", "recheck", "report")
    files: tuple[str, ...] = (RECORD, REPORT, IMAGE_LIST)
    passes = 2
    #: Whether it runs inside another analysis, whose findings' ids its cues must not take.
    is_nested = False

    def __init__(self, served: ServedModel, options: DiscoverOptions) -> None:
        self.check_model(served)
        only = options["only"]
        classes = [only] if isinstance(only, str | int) else only or ()
        self._only = list(dict.fromkeys(map(served.labels.resolve, classes)))
        self._earlier = None if options["recheck"] is None else Earlier.of(options["recheck"])
        doubts = check_forbidden(options["forbid"] or (), self._earlier)
        if self._earlier and not options["forbid"]:
            self._earlier = self._earlier.without_predictions()
        spelled = {
            "only": [f"index:{index}" for index in self._only] or None,
            "recheck": self._earlier and self._earlier.model_dump(mode="json"),
        }
        super().__init__(served, {**options, **spelled})
        self.warnings += doubts
        self._depths: Depths | None = None
        sample = served.samples()[:1]
        try:
            self._depths = served.call(
                lambda: Depths.of(served.runner, served.runner.place(sample))
            )
        except NotApplicableError as error:
            reason = str(error).partition(";")[0]
            self.warnings.append(f"Only whole-image properties are tested, because {reason}.")

    @classmethod
    def check_model(cls, served: ServedModel) -> None:
        served.require_pictures("Discovery looks for the marks, borders and colours of pictures")
        served.require_classifier(
            "Discovery compares the images of classes, so it needs a classifier"
        )

    @classmethod
    def plan(cls, served: ServedModel, options: Any, items: Sequence[Item]) -> Self:
        analysis = cls(served, options)
        if shared := [name for name, n in Counter(item.name for item in items).items() if n > 1]:
            raise UserError(
                f"Several images are named {quoted(shared[0])}, and a discovery lists its images "
                "by name; give each its own, such as its path."
            )
        if earlier := analysis._earlier:
            for cue in earlier.all_cues:
                class_of(cue, served.labels)
            for each in earlier.all_probes:
                property_of(each)
                if each.label in served.labels or each.id in (options["forbid"] or ()):
                    class_of(each, served.labels)
            earlier.check_repeatable(set(map(file_digest, reading_ahead(items))))
        if all(item.truth is None for item in items):
            analysis.warnings.append("No image has a label, so they are grouped by prediction.")
        elif any(item.truth is None for item in items):
            analysis.warnings.append("The images with no label are grouped by prediction.")
        return analysis

    def with_models(self, served: ServedModel, against: ServedModel | None) -> Self:
        """Keep what the caller has set beside the options."""
        again = type(self)(served, self.options)
        again.is_nested, again.stages, again.files = self.is_nested, self.stages, self.files
        return again

    def stop_at_suspects(self) -> None:
        """End with `SUSPECTS`: a list of a few unproven cues, for a caller that tests them."""
        self.stages, self.files = ("find", "search", "suspect"), (SUSPECTS,)

    def expected_passes(self, images: int) -> int:
        """Roughly, for the whole run. Which classes have enough images is not known yet."""
        most = min(len(self.served.labels), MOST_CLASSES)
        classes = min(len(self._only) if self._only else most, images // (2 * FEWEST_IMAGES))
        a_class = 48 + 8 * finding.PILOT_TRIALS + finding.MOST_CUES * 3 * TRIALS + 4 * PROBE_IMAGES
        earlier = 0
        if self._earlier:
            earlier += sum(2 * len(cue.trials) for cue in self._earlier.all_cues)
            earlier += PROBE_IMAGES * len(self._earlier.all_probes)
        swaps = 3 * min(images, SWAPPED_IMAGES)
        return (self.passes + 1) * images + classes * a_class + swaps + earlier

    def load(self, position: int, item: Item) -> Case:
        return sweep.load(self.served, position, item)

    def measure(self, cases: Sequence[Case], batch: Batch) -> list[ImageResult]:
        return sweep.measure(self.served, self._depths, cases, batch)

    def run_stage(self, stage: str, run: StageInput) -> StageOutput:
        fetch_soon(run.items)  # Another process may have made the sweep.
        experiment = Experiment(self.served, run, self.options["seed"])
        output: StageOutput = run.on_device(partial(getattr(self, f"_{stage}"), experiment))
        return output

    @classmethod
    def exhibits(cls, folder: RunFolder) -> Iterator[CuePlace]:
        return cue_places(folder)

    def _find(self, experiment: Experiment) -> StageOutput:
        classes, warnings = self._classes(experiment)
        candidates = finding.form(experiment, self._depths, classes)
        return StageOutput({"candidates.pt": candidates.saved()}, warnings)

    def _search(self, experiment: Experiment) -> StageOutput:
        candidates = finding.CueCandidates.restored(_read(experiment, "candidates.pt"))
        found = list(finding.search(experiment, self._depths, candidates))
        return StageOutput({"found.json": _FOUND.dump_json(found)})

    def _test(self, experiment: Experiment) -> StageOutput:
        found = _FOUND.validate_json(_read(experiment, "found.json"))
        cues = prove(experiment, found, self._earlier, is_nested=self.is_nested)
        return StageOutput({"tested.json": _CUES.dump_json(cues)})

    def _suspect(self, experiment: Experiment) -> StageOutput:
        found = _FOUND.validate_json(_read(experiment, "found.json"))
        cues = suspects(experiment, found)
        return StageOutput({SUSPECTS: _FINDINGS.dump_json(cues)})

    def _probe(self, experiment: Experiment) -> StageOutput:
        return StageOutput(
            {"probed.json": _PROBES.dump_json(probe(experiment, self._classes(experiment)[0]))}
        )

    def _background(self, experiment: Experiment) -> StageOutput:
        found, warnings = Surroundings.examined(experiment, self._earlier)
        return StageOutput({SURROUNDINGS: found.model_dump_json()}, warnings)

    def _recheck(self, experiment: Experiment) -> StageOutput:
        if self._earlier is None:
            return StageOutput({})
        background = Surroundings.stored_in(experiment.run.folder).background
        rechecks = recheck(experiment, self._earlier, background)
        warnings = out_of_view(experiment, self._earlier)
        return StageOutput({"rechecked.json": rechecks.model_dump_json()}, warnings)

    def _report(self, experiment: Experiment) -> StageOutput:
        plan = DiscoveryPlanRecord(
            only=[self.served.labels[index] for index in self._only] or None,
            seed=self.options["seed"],
            layers=[layer.name for layer in self._depths.layers] if self._depths else [],
        )
        rechecks, gate = None, None
        if self._earlier:
            rechecks = Rechecks.model_validate_json(_read(experiment, "rechecked.json"))
            if forbidden := rechecks.named(self.options["forbid"] or ()):
                gate = gate_of(experiment, self._earlier, forbidden)
        surroundings = Surroundings.stored_in(experiment.run.folder)
        record = conclude(
            experiment,
            plan,
            self._classes(experiment)[0],
            _CUES.validate_json(_read(experiment, "tested.json")),
            _PROBES.validate_json(_read(experiment, "probed.json")),
            surroundings,
            rechecks,
            gate,
        )
        return StageOutput(
            {
                RECORD: record.model_dump_json(indent=1),
                REPORT: render(record, experiment, surroundings.examples),
                IMAGE_LIST: image_list(record, record.cues),
            }
        )

    def _classes(self, experiment: Experiment) -> tuple[list[int], list[str]]:
        """The classes to search, the largest first, and warnings about those left out or small."""
        labels, warnings = self.served.labels, []
        sizes = {
            group: len(experiment.groups.get(group, []))
            for group in self._only or experiment.groups
        }
        ordered = sorted(sizes, key=lambda group: (-sizes[group], group))
        classes = [group for group in ordered if sizes[group] >= FEWEST_IMAGES]
        if small := [labels[group] for group in ordered[len(classes) :]]:
            warnings.append(
                f"Not searched, with under {FEWEST_IMAGES} different images: {some(small)}."
            )
        if not self._only and len(classes) > MOST_CLASSES:
            rest = some(labels[group] for group in classes[MOST_CLASSES:])
            warnings.append(
                f"Only the {MOST_CLASSES} largest classes were searched; "
                f"to search others, name them as the only classes: {rest}."
            )
            classes = classes[:MOST_CLASSES]
        if few := [labels[group] for group in classes if sizes[group] < ENOUGH_IMAGES]:
            warnings.append(
                f"A cue is easily missed in classes with under {ENOUGH_IMAGES} different images: "
                f"{some(few)}."
            )
        if failed := [row.name for row in experiment.run.rows() if row.error]:
            warnings.append(
                f"{len(failed):,} of {len(experiment.run.items):,} images failed; "
                f"their rows say why: {some(failed)}."
            )
        return sorted(classes), warnings


def _read(experiment: Experiment, name: str) -> bytes:
    return experiment.run.folder.file(name).read_bytes()
