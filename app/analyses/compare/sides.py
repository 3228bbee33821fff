"""Asking two models the same question about the same image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from gradsight.app.analyses.compare.side import ModelSide, SideCase
from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.imaging.budget import decoding
from gradsight.app.imaging.reader import Prepared
from gradsight.app.options.analyses import TRUTH, ScoresOptions
from gradsight.app.options.checking import given_of, part_of
from gradsight.app.options.compare import CompareOptions
from gradsight.app.runs.analysis import Case
from gradsight.app.runs.pairs import ModelPair
from gradsight.explain import Auto


class Sides:
    """The old model's side and the new one's. It is also a run's `References`, for both."""

    def __init__(self, pair: ModelPair, options: CompareOptions) -> None:
        if options["findings"] is not None:
            pair.new.served.require_pictures("Findings are changes to pictures; leave them out")
        self.labels, counts = pair.labels, Counter(pair.labels)
        #: Those of the pair's classes, of which no two are the same.
        self.names = [
            name if counts[name] == 1 else f"{name} (index {place})"
            for place, name in enumerate(pair.labels)
        ]
        asked = part_of(ScoresOptions, {**options, "benchmarks": ["none"]})
        asked["benchmarks"] = [name for name in options["benchmarks"] if name != "none"]
        self.new = ModelSide(pair.new, asked, self.names)
        of_old = asked.copy()
        of_old["target"] = _old_target(pair, options["target"])
        if options["against_params"] is not None:
            of_old["params"] = options["against_params"]
        if options["against_reference"] is not None:
            of_old["reference"] = options["against_reference"]
        self.old = ModelSide(pair.old, of_old, self.names)

    def __iter__(self) -> Iterator[ModelSide]:
        return iter((self.old, self.new))

    @property
    def stored(self) -> dict[str, Any]:
        """The options that a run has to store in another form than they were given in."""
        old = self.old.scorer.stored
        return given_of(CompareOptions, self.new.scorer.stored) | {
            "against_params": old["params"],
            "against_reference": old.get("reference"),
        }

    @property
    def warnings(self) -> list[str]:
        warnings = [text for side in self for text in side.scorer.subjects.warnings]
        for name, new in self.new.scorer.explainers.items():
            old = self.old.scorer.explainers[name]
            if isinstance(old, Auto) and isinstance(new, Auto) and old.method != new.method:
                warnings.append(
                    f"{name} is {old.method} for the old model and {new.method} for the new, so "
                    "the maps and scores differ by the method too. Name one method for both."
                )
        return list(dict.fromkeys(warnings))

    def check(self, items: Sequence[Item]) -> None:
        for side in self:
            side.scorer.check(list(map(side.model.own_item, items)))

    def cases(self, position: int, item: Item) -> tuple[SideCase, SideCase]:
        old, new = self._prepared(item)
        return self.old.case(position, item, old), self.new.case(position, item, new)

    def positions(self, items: Sequence[Item]) -> Sequence[int]:
        assert self.new.scorer.references is not None
        return self.new.scorer.references.positions(items)

    def take(self, cases: Sequence[Case]) -> None:
        both = []
        for case in cases:
            with suppress(UserError):  # The image's own rows will say why.
                both.append(self.cases(case.position, case.item))
        for n, side in enumerate(self):
            assert side.scorer.references is not None
            side.scorer.references.take([each[n] for each in both])

    def _prepared(self, item: Item) -> tuple[Prepared, Prepared]:
        """Make both inputs. The file is decoded once, unless the models decode it differently."""
        old, new = self.old.served.reader, self.new.served.reader
        if old.spec == new.spec:
            prepared = new.prepare(item.source)
            return prepared, prepared
        decodings = {(r.spec.color_management, r.spec.value_range) for r in (old, new)}
        is_photo = not any(r.spec.has_bands or r.spec.is_volume for r in (old, new))
        if is_photo and len(decodings) == 1:
            with decoding(new.max_decoding_bytes):
                picture = new.picture(item.source)
                prepared = _unless_preprocessed(new.preprocessed(picture))
                return old.preprocessed(picture), prepared
        prepared = _unless_preprocessed(new.prepare(item.source))
        return old.prepare(item.source), prepared


def _unless_preprocessed(prepared: Prepared) -> Prepared:
    if prepared.was_preprocessed:
        raise UserError(
            "The image is already preprocessed, and the two models are preprocessed differently; "
            "give the photo or the scan."
        )
    return prepared


def _old_target(pair: ModelPair, target: str | int | None) -> str | int | None:
    """Find the new model's target among the old one's outputs."""
    new = pair.new.served
    if new.model.task == "regression":
        target = 0 if target is None else target
    if target is None or target == TRUTH or not new.labels:
        return target
    index = new.labels.resolve(target)
    if (own := pair.old.own_class(index)) is None:
        raise UserError(
            f"The old model has no {new.labels[index]!r}; give a target that both models have, or "
            "name their outputs alike in their manifests or their lists of classes."
        )
    return own
