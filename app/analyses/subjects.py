"""What the analyses of maps share: the number to explain on each image, and the methods' limits."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.imaging.erase import Erasure, stored_erasure
from gradsight.app.imaging.reader import Prepared
from gradsight.app.options.analyses import MapsOptions, ScoresOptions
from gradsight.app.runs.analysis import Case
from gradsight.app.service.questions import resolved, spelled_reference
from gradsight.app.service.served import ServedModel
from gradsight.explain import Explainer
from gradsight.explain.registry import Registry
from gradsight.explain.settings import Configurable
from gradsight.models.tasks.base import ResolvedQuestion, Subject


class Subjects:
    """One question for every image. `by_truth`, its target is each image's label."""

    def __init__(
        self, served: ServedModel, options: MapsOptions | ScoresOptions, *, by_truth: bool
    ) -> None:
        self._served, self._by_truth = served, by_truth
        if by_truth:
            served.require_classifier(
                "target=truth explains a true class, so it needs a classifier"
            )
            options = options.copy()
            options["target"] = None
        self._erasure = Erasure.of(options["erase"], options["fill"])
        self.question, self.warnings = resolved(served, options)
        #: The options that a run has to store in another form than they were given in.
        self.stored = {**spelled_reference(self.question, options), **stored_erasure(self._erasure)}

    def check(self, items: Sequence[Item]) -> None:
        if self._by_truth and all(item.truth is None for item in items):
            raise UserError(
                "target=truth needs labels: a CSV file, or folders named after classes. Numbered "
                "folders count once columns has folders=sorted or folders=indices."
            )

    def load(self, position: int, item: Item, *, to_draw: bool = False) -> Case:
        prepared = self._served.reader.prepare(item.source, to_draw=to_draw, erasure=self._erasure)
        return Case(position, item, prepared, subject=self.subject(item, prepared))

    def subject(self, item: Item, prepared: Prepared) -> Subject:
        return self._served.model.task_handler.subject(self.question_for(item), prepared.frame)

    def question_for(self, item: Item) -> ResolvedQuestion:
        question = self.question
        if self._by_truth:
            if item.truth is None:
                raise UserError("The image has no label, which target=truth needs.")
            if item.truth == question.versus:
                raise UserError("versus is the image's label, and so its target too.")
            question = replace(question, target=item.truth)
        return question


def subject_of(case: Case) -> Subject:
    assert case.subject is not None
    return case.subject


def check_methods(served: ServedModel, explainers: Mapping[str, Explainer]) -> None:
    """Refuse a method that does not apply to the model, or whose one map would hardly end."""
    most = served.settings.max_map_passes
    for name, explainer in explainers.items():
        if (passes := explainer.passes(served.model.input.size)) > most:
            raise UserError(
                f"One {name} map would take {passes:,} model passes, and the limit is {most:,} "
                "(GRADSIGHT_MAX_MAP_PASSES); lower the method's parameters."
            )
        served.check(explainer)


def open_settings(
    registry: Registry[Any], parts: Mapping[str, Configurable]
) -> dict[str, dict[str, Any]]:
    """Each part's settings, defaults included, except for those that its registered name fixes.

    With these written down, a release that has other defaults continues a run on the same terms.
    """
    return {
        name: {
            key: value
            for key, value in part.settings.items()
            if name not in registry or key not in registry[name].preset
        }
        for name, part in parts.items()
    }
