"""Drawing every image's maps, and packing them as `maps.zip`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO, Self
from zipfile import ZipFile, ZipInfo

from gradsight.app.analyses.subjects import Subjects, check_methods, open_settings, subject_of
from gradsight.app.datasets import Item, csv_lines
from gradsight.app.datasets.items import file_digest
from gradsight.app.errors import UserError
from gradsight.app.maps.index import (
    ARCHIVE,
    BANDS,
    COLUMNS,
    INDEX,
    Drawn,
    MapRow,
    band_lines,
    in_archive,
    index_line,
    question_cells,
    suffix_of,
)
from gradsight.app.maps.views import AnyCanvas
from gradsight.app.options.analyses import TRUTH, MapsOptions, Question
from gradsight.app.options.checking import part_of
from gradsight.app.runs.analysis import (
    Analysis,
    Case,
    Deferred,
    ImageResult,
    StageInput,
    StageOutput,
)
from gradsight.app.runs.exhibits import StoredOverlay
from gradsight.app.runs.files import for_excel
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.runs.rows import image_fields
from gradsight.app.service.answers import Saliency
from gradsight.app.service.pacing import Pacing
from gradsight.app.service.saliency import MapMaker
from gradsight.app.service.served import ServedModel
from gradsight.app.service.tiles.maps import USUAL_TILES, TiledRequest
from gradsight.explain import METHODS, Batch, Explainer, Explanation
from gradsight.explain.methods.bands import band_drops
from gradsight.explain.targets import Target


@ANALYSES.register("maps")
class MapsAnalysis(Analysis):
    """Each image's overlay and raw map by each method, with an index."""

    Options, Row = MapsOptions, MapRow
    has_attachments = True
    stages, files = ("pack",), (ARCHIVE,)

    def __init__(self, served: ServedModel, options: MapsOptions) -> None:
        params = options["params"]
        if strays := [name for name in params if name not in options["methods"]]:
            raise UserError(f"params has {strays[0]!r}, which is not among the methods.")
        # For one image, `truth` can only be a class's name, and so it is here if there is one.
        by_truth = options["target"] == TRUTH and TRUTH not in served.labels
        if by_truth and options["weights"] is not None:
            raise UserError("weights replaces target and versus; give one or the other.")
        questions = {
            name: part_of(Question, {**options, "method": name, "params": params.get(name)})
            for name in options["methods"]
        }
        self._makers = {name: MapMaker(served, each) for name, each in questions.items()}
        self._explainers = {name: maker.explainer for name, maker in self._makers.items()}
        self._subjects = Subjects(served, options, by_truth=by_truth)
        stored = {
            **self._subjects.stored,
            "methods": list(questions),
            "params": open_settings(METHODS, self._explainers),
        }
        if isinstance(weights := self._subjects.question.weights, dict):
            # A key in JSON is text, and a number as text may also be a class's name.
            stored["weights"] = {f"index:{index}": weight for index, weight in weights.items()}
        super().__init__(served, {**options, **stored})
        self.warnings += self._subjects.warnings
        self.rows_per_image = len(questions)
        self._band_passes = max(maker.band_passes for maker in self._makers.values())
        self.passes = sum(maker.passes for maker in self._makers.values()) + self._band_passes
        self.measures_alone = options["tiles"]
        self._tiled: dict[str, TiledRequest] = {}
        if options["tiles"]:
            self.passes *= USUAL_TILES
            for name, question in questions.items():
                question["target"] = None if by_truth else question["target"]
                self._tiled[name] = TiledRequest(served, question)

    @classmethod
    def plan(cls, served: ServedModel, options: Any, items: Sequence[Item]) -> Self:
        if not items:
            raise UserError("The folder holds only the overlays of an earlier run; add images.")
        analysis = cls(served, options)
        analysis._subjects.check(items)
        check_methods(served, analysis._explainers)
        return analysis

    def load(self, position: int, item: Item) -> Case:
        return self._subjects.load(position, item, to_draw=True)

    def measure(self, cases: Sequence[Case], batch: Batch) -> list[Deferred]:
        targets = [subject_of(case).target for case in cases]
        explained = {
            name: _explained(explainer, batch, targets)
            for name, explainer in self._explainers.items()
        }
        weights = next(iter(explained.values())).weights  # Every method explains the same number.
        drops = [
            band_drops(batch.runner, image, row) if self._band_passes else []
            for image, row in zip(batch.inputs, weights, strict=True)
        ]
        return [
            partial(self._drawn, case, explained, row, drops[row]) for row, case in enumerate(cases)
        ]

    def measure_alone(self, position: int, item: Item, pacing: Pacing) -> ImageResult:
        ask = self._subjects.question_for(item)
        maps = ((n, tiled.answer(item.source, pacing, ask)) for n, tiled in self._tiled.items())
        return self._result(position, item, maps)

    def failed(self, position: int, item: Item, error: str) -> ImageResult:
        fields = image_fields(position, item, self.served.labels)
        fields.update(error=error, image_sha256=file_digest(item), sha256=self.served.model.sha256)
        return ImageResult([MapRow(method=name, **fields) for name in self._makers])

    def run_stage(self, stage: str, run: StageInput) -> StageOutput:
        return StageOutput({ARCHIVE: partial(self._pack, run)})

    @classmethod
    def exhibits(cls, folder: RunFolder) -> Iterator[StoredOverlay]:
        """Locate the overlays once, since `ZipFile` reads every name whenever it is opened."""
        with ZipFile(folder.file(ARCHIVE)) as archive:
            entries = archive.infolist()
        # Entries are stored as they are, so each ends where the next begins. The index is the last.
        places = {
            entry.filename: (following.header_offset - entry.file_size, entry.file_size)
            for entry, following in pairwise(entries)
        }
        for row, names in in_archive(map(MapRow.model_validate_json, folder.rows()), npy=False):
            if names:
                yield StoredOverlay(row.position, row.method, ARCHIVE, *places[names[0]])

    def _drawn(
        self, case: Case, explained: dict[str, Explanation], row: int, drops: list[float]
    ) -> ImageResult:
        prepared, subject, inputs = case.prepared, subject_of(case), case.inputs
        maps = (
            (name, maker.saliency(prepared, subject, explained[name], row, (), drops, inputs))
            for name, maker in self._makers.items()
        )
        return self._result(case.position, case.item, maps, inputs.canvases if inputs else {})

    def _result(
        self,
        position: int,
        item: Item,
        maps: Iterable[tuple[str, Saliency]],
        views: Mapping[str, AnyCanvas] = {},
    ) -> ImageResult:
        """Draw an image's map by each method, which come with the methods' names."""
        rows, attachments, image_sha256 = [], {}, file_digest(item)
        for name, found in maps:
            fields = image_fields(position, item, self.served.labels, found.predictions)
            fields.update(method=name, image_sha256=image_sha256)
            drawn = Drawn.of(found, views, npy=self.options["npy"], **fields)
            rows.append(drawn.row)
            for suffix, content in drawn.contents.items():
                attachments[name + suffix] = content
        return ImageResult(rows, attachments=attachments)

    def _pack(self, run: StageInput, file: BinaryIO) -> None:
        """Write `maps.zip` an image at a time, uncompressed, since PNG and floats hardly shrink."""
        npy = self.options["npy"]
        cells = {name: question_cells(maker.question) for name, maker in self._makers.items()}
        each_row = (found for found in run.attachments() for _ in range(self.rows_per_image))
        made = run.folder.record.created_at.timetuple()[:6]

        def entry(name: str) -> ZipInfo:
            info = ZipInfo(name, made)
            info.external_attr = 0o100644 << 16  # A regular file that all may read.
            return info

        with ZipFile(file, "w") as archive:
            for (row, names), found in zip(in_archive(run.rows(), npy=npy), each_row, strict=True):
                for name in names:
                    archive.writestr(entry(name), found[row.method + suffix_of(name)])
            if self._band_passes:
                archive.writestr(entry(BANDS), b"".join(for_excel(band_lines(run.rows()))))
            listed = in_archive(run.rows(), npy=npy)
            lines = (index_line(row, names, cells[row.method]) for row, names in listed)
            with archive.open(entry(INDEX), "w") as index:
                index.writelines(for_excel(csv_lines(COLUMNS, lines)))


def _explained(explainer: Explainer, batch: Batch, targets: Sequence[Target]) -> Explanation:
    """Explain a batch as a single image's is explained, and bring the maps to the CPU."""
    explainer = explainer.on(batch.runner)
    sign = explainer.sign_for(targets, batch.logits(explainer.probe(batch)))
    found = explainer.explain_batch(batch, targets, sign)
    maps, logits, weights = found.maps.float().cpu(), found.logits.cpu(), found.weights.cpu()
    inputs = {name: values.cpu() for name, values in found.inputs.items()}
    return Explanation(maps, None, logits, weights, sign, found.remarks, inputs)
