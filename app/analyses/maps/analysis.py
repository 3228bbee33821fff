"""Drawing every image's maps, and packing them as `maps.zip`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO, Self
from zipfile import ZipFile, ZipInfo

from gradsight.app.analyses.maps.index import (
    ARCHIVE,
    COLUMNS,
    INDEX,
    SUFFIXES,
    Drawn,
    MapRow,
    in_archive,
    index_line,
    question_cells,
)
from gradsight.app.analyses.provenance import file_digest
from gradsight.app.analyses.scores import (
    NEEDS_CLASSES,
    NO_TRUTH,
    NO_TRUTHS,
    TRUTH,
    check_methods,
    open_settings,
    subject_of,
)
from gradsight.app.datasets import Item, csv_lines
from gradsight.app.errors import UserError
from gradsight.app.imaging.erase import stored_erasure
from gradsight.app.options.analyses import MapsOptions, Question
from gradsight.app.options.checking import part_of
from gradsight.app.runs.analysis import (
    ANALYSES,
    Analysis,
    Case,
    Deferred,
    ImageResult,
    StageInput,
    StageOutput,
)
from gradsight.app.runs.files import for_excel
from gradsight.app.service.questions import spelled_reference
from gradsight.app.service.saliency import SaliencyRequest
from gradsight.app.service.served import ServedModel
from gradsight.explain import METHODS, Batch, ExplainedBatch, Explanation
from gradsight.explain.methods.auto import AUTO
from gradsight.explain.methods.base import map_faults


def by_one_method(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the `method` and `params` of a question into this analysis's."""
    options = dict(keywords)
    method, params = options.pop("method", None), options.pop("params", None)
    if method is not None:  # Otherwise a resumed run keeps its own.
        options["methods"] = [method]
    if params:
        options["params"] = {method or AUTO: params}
    return options


@ANALYSES.register("maps")
class MapsAnalysis(Analysis):
    """Each image's overlay and raw map by each method, with an index."""

    Options, Row = MapsOptions, MapRow
    has_attachments = uses_all_cores = True
    stages, files = ("pack",), (ARCHIVE,)

    def __init__(self, served: ServedModel, options: MapsOptions) -> None:
        for name in options["params"].keys() - set(options["methods"]):
            raise UserError(f"params has {name!r}, which is not among the methods.")
        # For one image, `truth` can only be a class's name, and so it is here if there is one.
        self._by_truth = options["target"] == TRUTH and TRUTH not in served.labels
        if self._by_truth and options["weights"] is not None:
            raise UserError("weights replaces target and versus; give one or the other.")
        if self._by_truth:
            served.require_classifier(NEEDS_CLASSES)
        asked = {**options, "target": None} if self._by_truth else dict(options)
        questions = {
            name: part_of(Question, asked | {"method": name, "params": options["params"].get(name)})
            for name in options["methods"]
        }
        self._requests = {name: SaliencyRequest(served, each) for name, each in questions.items()}
        self._cells = {name: question_cells(each) for name, each in questions.items()}
        self._explainers = {name: request.explainer for name, request in self._requests.items()}
        first = next(iter(self._requests.values()))
        self._ask, weights = first.ask, first.ask.weights
        self.erasure = first.erasure
        spelled_out = {
            **stored_erasure(self.erasure),
            **spelled_reference(self._ask),
            "methods": list(self._requests),
            "params": open_settings(METHODS, self._explainers),
            # A key in JSON is text, and a number as text may also be a class's name.
            "weights": {f"index:{index}": weight for index, weight in weights.items()}
            if isinstance(weights, dict)
            else None,
        }
        super().__init__(served, {**options, **spelled_out})
        self.warnings += first.warnings
        for request in self._requests.values():
            request.warnings = []  # They are the run's, and another process would not have them.
        self.rows_per_image = len(self._requests)
        self.passes = sum(request.passes for request in self._requests.values())

    @classmethod
    def plan(cls, served: ServedModel, options: Any, items: Sequence[Item]) -> Self:
        if not items:
            raise UserError("The folder holds only the overlays of an earlier run; add images.")
        analysis = cls(served, options)
        if analysis._by_truth and all(item.truth is None for item in items):
            raise UserError(NO_TRUTHS)
        check_methods(served, analysis._explainers)
        return analysis

    def load(self, position: int, item: Item) -> Case:
        if self._by_truth and item.truth is None:
            raise UserError(NO_TRUTH)
        if self._by_truth and item.truth == self._ask.versus:
            raise UserError("versus is the image's label, and so its target too.")
        prepared = self.served.reader.prepare(item.source, to_draw=True, erasure=self.erasure)
        ask = replace(self._ask, target=item.truth) if self._by_truth else self._ask
        subject = self.served.model.task_handler.subject(ask, prepared.frame)
        return Case(position, item, prepared, subject=subject)

    def measure(self, cases: Sequence[Case], batch: Batch) -> list[Deferred]:
        targets = [subject_of(case).target for case in cases]
        explained = {
            name: _on_the_host(ExplainedBatch.run(explainer, batch, targets, with_remarks=True))
            for name, explainer in self._explainers.items()
        }
        return [partial(self._drawn, case, explained, row) for row, case in enumerate(cases)]

    def failed(self, position: int, item: Item, error: str) -> ImageResult:
        about = self._about(position, item)
        about["sha256"] = self.served.model.sha256
        return ImageResult([MapRow(method=name, error=error, **about) for name in self._requests])

    def run_stage(self, stage: str, run: StageInput) -> StageOutput:
        return StageOutput({ARCHIVE: partial(self._pack, run)})

    def _drawn(self, case: Case, explained: dict[str, Explanation], row: int) -> ImageResult:
        rows, attachments, about = [], dict[str, bytes](), self._about(case.position, case.item)
        for name, request in self._requests.items():
            found = request.saliency(case.prepared, subject_of(case), explained[name], row)
            if case.item.other_truths:
                truth = case.item.truth_for(found.predictions[0].index)
                about |= {"truth": truth, "truth_label": self.served.labels[truth or 0]}
            drawn = Drawn.of(found, npy=self.options["npy"], method=name, **about)
            rows.append(drawn.row)
            attachments |= zip((name + each for each in SUFFIXES), drawn.contents, strict=False)
        return ImageResult(rows, attachments=attachments)

    def _about(self, position: int, item: Item) -> dict[str, Any]:
        return {
            "position": position,
            "name": item.name,
            "truth": item.truth,
            "truth_label": None if item.truth is None else self.served.labels[item.truth],
            "image_sha256": file_digest(item),
        }

    def _pack(self, run: StageInput, file: BinaryIO) -> None:
        """One image is in memory at a time. PNG and floats hardly shrink, so all is stored."""
        npy = self.options["npy"]
        each_row = (found for found in run.attachments() for _ in range(self.rows_per_image))
        made = run.folder.record.created_at.timetuple()[:6]

        def entry(name: str) -> ZipInfo:
            info = ZipInfo(name, made)
            info.external_attr = 0o100644 << 16  # A regular file that all may read.
            return info

        with ZipFile(file, "w") as archive:
            for (row, names), found in zip(in_archive(run.rows(), npy=npy), each_row, strict=True):
                for name in names:
                    archive.writestr(entry(name), found[row.method + name[name.rindex(".") :]])
            listed = in_archive(run.rows(), npy=npy)
            lines = (index_line(row, names, self._cells[row.method]) for row, names in listed)
            with archive.open(entry(INDEX), "w") as index:
                index.writelines(for_excel(csv_lines(COLUMNS, lines)))


def _on_the_host(explained: ExplainedBatch) -> Explanation:
    maps, remarks = explained.maps.float().cpu(), list(explained.remarks)
    for entry, fault in zip(remarks, map_faults(maps), strict=True):
        entry.warnings += [fault] if fault else []
    logits, weights = explained.batch.logits().cpu(), explained.weights.cpu()
    return Explanation(maps, None, logits, weights, explained.sign, remarks)
