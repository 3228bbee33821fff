"""One model's half of a comparison: its answer, its maps and their scores."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradsight.app.analyses.compare.answers import answer_of
from gradsight.app.analyses.compare.disagreement import SmallMap
from gradsight.app.analyses.compare.record import ModelAnswer
from gradsight.app.analyses.scorer import USABLE, Scorer, ScoreRow, answers_of
from gradsight.app.datasets import Item
from gradsight.app.errors import NOT_FINITE, AbandonedError, BusyError, UserError, describe
from gradsight.app.imaging.reader import Prepared
from gradsight.app.options.analyses import ScoresOptions
from gradsight.app.runs.analysis import Case, in_batches
from gradsight.app.runs.pairs import PairedModel
from gradsight.explain import Batch
from gradsight.explain.benchmarks.usable import UsableMap
from gradsight.models import QuestionError

log = logging.getLogger("gradsight")


@dataclass(frozen=True)
class SideCase(Case):
    unasked: str | None = None  #: Why this model cannot be asked for a map of the image.


@dataclass(frozen=True)
class SideResult:
    answer: ModelAnswer
    #: By method, and then by benchmark. Each method's first says whether its map is usable.
    rows: list[ScoreRow]
    maps: dict[str, SmallMap] = field(default_factory=dict)  #: The usable ones, by method.


class ModelSide:
    """Measures as an evaluation of this model alone does.

    What goes wrong here costs the other model nothing, and is kept as this model's failure.
    `names` are those of the pair's classes.
    """

    def __init__(self, model: PairedModel, options: ScoresOptions, names: Sequence[str]) -> None:
        self.model, self.served = model, model.served
        self.scorer = Scorer(self.served, options, added_benchmarks={USABLE: UsableMap()})
        self.names = [names[place] for place in model.places]

    def case(self, position: int, item: Item, prepared: Prepared) -> SideCase:
        item = self.model.own_item(item)
        try:
            subject = self.scorer.subjects.subject(item, prepared)
        except (UserError, QuestionError) as error:
            return SideCase(position, item, prepared, unasked=str(error)).with_inputs(self.served)
        return SideCase(position, item, prepared, subject=subject).with_inputs(self.served)

    def results(self, cases: Sequence[SideCase]) -> list[SideResult]:
        """Measure the cases, on the device's thread."""
        asked = [case for case in cases if not case.unasked]
        measured = iter(self._measured(asked) if asked else ())
        return [
            self._answer_alone(case, case.unasked) if case.unasked else next(measured)
            for case in cases
        ]

    def failed(self, position: int, item: Item, error: str) -> SideResult:
        rows = self.scorer.failed_rows(position, self.model.own_item(item), error)
        return SideResult(ModelAnswer(error=error), rows)

    def _measured(self, cases: Sequence[Case]) -> list[SideResult]:
        try:
            results = in_batches(self.served, cases, self._measure)
        except (AbandonedError, BusyError):
            raise
        except Exception as error:
            if len(cases) > 1:
                return [result for case in cases for result in self._measured([case])]
            if not isinstance(error, UserError | QuestionError):
                self.served.try_out()  # If this raises too, the device has failed.
                log.error("%s failed on %s", self.served.name, cases[0].item.name, exc_info=error)
            return [self._answer_alone(cases[0], describe(error))]
        return [
            result or self._unanswered(case, NOT_FINITE)
            for case, result in zip(cases, results, strict=True)
        ]

    def _measure(self, cases: Sequence[Case], batch: Batch) -> list[SideResult]:
        explained = self.scorer.explain(cases, batch)
        rows = self.scorer.rows(cases, explained)
        answers = answers_of(cases, next(iter(explained.values())))
        model, logits, results = self.served.model, batch.logits().cpu(), []
        for n, (case, answer) in enumerate(zip(cases, answers, strict=True)):
            usable = [row.method for row in rows[n] if row.benchmark == USABLE and row.score]
            frame, grid = case.prepared.frame, case.prepared.volume
            maps = {
                method: SmallMap.of(each.maps[n], frame, grid, signed=each.sign == "signed")
                for method, each in explained.items()
                if method in usable
            }
            said = answer_of(model, self.names, answer.outcome, logits[n], frame)
            if model.task == "embedding" and answer.target.value is not None:
                said.values["cosine to the reference"] = answer.target.value
            results.append(SideResult(said, rows[n], maps))
        return results

    def _answer_alone(self, case: Case, reason: str) -> SideResult:
        """Give the prediction for an image that has no map, since the accuracy still needs it."""
        task = self.served.model.task_handler
        runner = case.inputs.runner(self.served) if case.inputs else self.served.runner
        try:
            [output] = task.outputs(runner, runner.place(case.prepared.tensor[None]))
            outcome = task.outcome(output, case.prepared.frame)
        except (AbandonedError, BusyError):
            raise
        except Exception as error:
            return self._unanswered(case, describe(error))
        if not outcome.finite:
            return self._unanswered(case, NOT_FINITE)
        rows = self._unanswered(case, reason).rows
        if self.served.true_classes:
            rows = [row.model_copy(update={"predicted": outcome.found[0].index}) for row in rows]
        said = answer_of(self.served.model, self.names, outcome, output, case.prepared.frame)
        return SideResult(said, rows)

    def _unanswered(self, case: Case, error: str) -> SideResult:
        rows = self.scorer.failed_rows(case.position, case.item, error)
        return SideResult(ModelAnswer(error=error), rows)
