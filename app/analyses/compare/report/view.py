"""What the documents show of a record, in the order in which they show it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, zip_longest
from typing import Self

from gradsight.app.analyses.audit.report.axes import Axis
from gradsight.app.analyses.compare.measured import ComparePictures
from gradsight.app.analyses.compare.minimums import ACCURACY, score_name
from gradsight.app.analyses.compare.record import (
    CompareRecord,
    PairedClass,
    PairedFinding,
    PairedMean,
)
from gradsight.app.analyses.gate import Check

_MOST_CLASSES = 12
_MOST_CHANGED, _MOST_DISTANT = 6, 4
_SMALL_CLASS = 10
_SAME_MAP = 0.005  # A distance that is shown as 0%.


@dataclass(frozen=True)
class FigureLine:
    """A line of a table. `mean` and `ci95` are the difference's, in the units that are shown."""

    name: str
    about: str
    old: str
    new: str
    difference: str
    interval: str
    mean: float | None
    ci95: tuple[float, float] | None
    tone: str

    @classmethod
    def of(cls, name: str, about: str, found: PairedMean, tone: str, *, percent: bool) -> Self:
        scale, digits, unit = (100, ".1f", "%") if percent else (1, ".3f", "")

        def shown(value: float | None, sign: str = "", unit: str = "") -> str:
            if value is None:
                return "\N{EN DASH}"
            return f"{scale * value:{sign}z{digits}}{unit}".replace("-", "\N{MINUS SIGN}")

        return cls(
            name=name,
            about=about,
            old=shown(found.old, unit=unit),
            new=shown(found.new, unit=unit),
            difference=shown(found.difference, "+"),
            interval=" to ".join(shown(end, "+") for end in found.ci95 or ()),
            mean=None if found.difference is None else scale * found.difference,
            ci95=found.ci95 and (scale * found.ci95[0], scale * found.ci95[1]),
            tone=tone,
        )


@dataclass(frozen=True)
class ComparisonView:
    record: CompareRecord
    pictures: ComparePictures = field(default_factory=ComparePictures)

    @property
    def verdict(self) -> str:
        tones = set(map(self.tone_of, self.record.checks))
        return next((tone for tone in ("fail", "inconclusive") if tone in tones), "pass")

    @property
    def checks(self) -> list[Check]:
        """The failures come first."""
        return sorted(self.record.checks, key=lambda c: (c.passed, c.images_needed is not None))

    @property
    def findings(self) -> list[PairedFinding]:
        """Forbidden and new ones come first, and last those that neither model relies on."""
        first = [*self.record.plan.forbid, *self.record.new_findings]
        return sorted(self.record.findings, key=lambda f: (f.id not in first, not self.matters(f)))

    def matters(self, finding: PairedFinding) -> bool:
        verdicts = finding.old.verdict, finding.new.verdict
        return finding.id in self.record.plan.forbid or "relied_on" in verdicts

    @property
    def model_names(self) -> tuple[str, str]:
        """The old name and the new. Checkpoints often share one, and then their digests differ."""
        old, new = self.record.models.old, self.record.models.new
        if old.name != new.name or old.sha256 == new.sha256:
            return old.name, new.name
        return f"{old.name} ({old.sha256[:8]})", f"{new.name} ({new.sha256[:8]})"

    @cached_property
    def accuracy_lines(self) -> list[FigureLine]:
        """The whole folder's line, and those of the classes, from the one that fell the most."""
        record = self.record
        if record.accuracy is None:
            return []

        def line(title: str, name: str, found: PairedMean, fixed: int, broken: int) -> FigureLine:
            about = f"{_images(found)}: {fixed:,} fixed, {broken:,} broken"
            return FigureLine.of(title, about, found, self._tone(name, found), percent=True)

        shown = sorted(self._classes, key=lambda each: each.difference or 0)
        return [
            line("Accuracy", ACCURACY, record.accuracy, len(record.fixed), len(record.broken)),
            *(line(c.label, f"{ACCURACY}:{c.label}", c, c.fixed, c.broken) for c in shown),
        ]

    @property
    def more_classes(self) -> int:
        return len(self.record.classes) - len(self._classes)

    @property
    def small_classes(self) -> int:
        return sum(each.images < _SMALL_CLASS for each in self.record.classes)

    @cached_property
    def score_lines(self) -> list[FigureLine]:
        return [
            FigureLine.of(
                each.benchmark,
                f"{each.method}, {_images(each)}",
                each,
                self._tone(score_name(each.method, each.benchmark), each),
                percent=False,
            )
            for each in self.record.scores
        ]

    @cached_property
    def output_lines(self) -> list[FigureLine]:
        widest = sorted(self.record.outputs, key=lambda each: -each.mean_distance)[:_MOST_CLASSES]
        return [
            FigureLine.of(
                each.name,
                f"{_images(each)}, {each.mean_distance:.3g} apart on average",
                each,
                "control",
                percent=False,
            )
            for each in widest
        ]

    @cached_property
    def changed_positions(self) -> list[int]:
        """Images whose answer changed: broken, fixed and other ones, chosen in turn."""
        changed = set(self.record.changed)
        kinds: dict[str, list[int]] = {"broken": [], "fixed": [], "changed": []}
        for position in self._by_distance:
            if self.record.images[position].name in changed:
                kinds[self.outcome(position)].append(position)
        in_turn = (each for each in chain(*zip_longest(*kinds.values())) if each is not None)
        chosen = list(in_turn)[:_MOST_CHANGED]
        return [position for position in chain(*kinds.values()) if position in chosen]

    @cached_property
    def distant_positions(self) -> list[int]:
        """Other images, whose maps differ most. Those of one answer tell more, and come first."""
        images, changed = self.record.images, set(self.record.changed)
        others = [
            position
            for position in self._by_distance
            if position not in self.changed_positions
            and (images[position].map_distance or 0) > _SAME_MAP
        ]
        return sorted(others, key=lambda each: images[each].name in changed)[:_MOST_DISTANT]

    @property
    def mean_map_distance(self) -> float | None:
        distances = [i.map_distance for i in self.record.images if i.map_distance is not None]
        return sum(distances) / len(distances) if distances else None

    def outcome(self, position: int) -> str:
        image = self.record.images[position]
        was_right, is_right = (a.predicted in image.truths for a in (image.old, image.new))
        if was_right == is_right:
            return "changed"
        return "fixed" if is_right else "broken"

    @staticmethod
    def axis(lines: Sequence[FigureLine]) -> Axis:
        ends = [end for line in lines for end in line.ci95 or [line.mean or 0]]
        return Axis.around(ends if any(ends) else (-1, 1))

    @staticmethod
    def tone_of(check: Check) -> str:
        if check.passed:
            return "pass"
        return "inconclusive" if check.images_needed else "fail"

    @staticmethod
    def tone_of_finding(finding: PairedFinding) -> str:
        if finding.no_effect:
            return "pass" if finding.change == "gone" else "control"
        return "fail" if finding.new.verdict == "relied_on" else "inconclusive"

    @cached_property
    def _classes(self) -> list[PairedClass]:
        """All the classes if they are few, and else those that failed or changed the most."""
        classes = self.record.classes
        if len(classes) <= _MOST_CLASSES:
            return classes
        changed = sorted(
            (each for each in classes if each.fixed or each.broken),
            key=lambda c: (f"{ACCURACY}:{c.label}" not in self._failed, -abs(c.broken - c.fixed)),
        )
        return changed[:_MOST_CLASSES]

    @cached_property
    def _failed(self) -> dict[str, Check]:
        return {check.name: check for check in self.record.checks if not check.passed}

    @cached_property
    def _by_distance(self) -> list[int]:
        """The positions of the different images that both models answered, the furthest first."""
        images = self.record.images
        answered = [n for n, image in enumerate(images) if not (image.old.error or image.new.error)]
        distinct = {images[n].sha256 or n: n for n in reversed(answered)}
        return sorted(distinct.values(), key=lambda n: (-(images[n].map_distance or 0), n))

    def _tone(self, name: str, found: PairedMean) -> str:
        if name in self._failed:
            return self.tone_of(self._failed[name])
        return "pass" if found.ci95 and found.ci95[0] > 0 else "control"


def _images(found: PairedMean) -> str:
    return f"{found.images:,} image{'' if found.images == 1 else 's'}"
