"""The paired means of two models. Each counts every file, and its interval each copy once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradsight.app.analyses.compare.measured import Measurements, ScoreSeries
from gradsight.app.analyses.compare.record import (
    ComparedImage,
    PairedClass,
    PairedMean,
    PairedOutput,
    PairedScore,
)
from gradsight.app.analyses.gate.accuracy import PairedImage, by_class, counts_of
from gradsight.app.analyses.gate.scores import ScorePair
from gradsight.explain.benchmarks.statistics import estimate


@dataclass(frozen=True)
class Pairing:
    """The two models' answers side by side, on the images that the old one answered."""

    measured: Measurements

    @cached_property
    def is_classifier(self) -> bool:
        return self.measured.models.new.task == "classification"

    @cached_property
    def is_first(self) -> list[bool]:
        """Mark each image that is not a copy of an earlier one with the same labels."""
        firsts: dict[object, int] = {}
        return [
            firsts.setdefault((image.sha256 or position, *image.truths), position) == position
            for position, image in enumerate(self.measured.images)
        ]

    @cached_property
    def distinct(self) -> list[ComparedImage]:
        pairs = zip(self.measured.images, self.is_first, strict=True)
        return [image for image, first in pairs if first and not image.old.error]

    @cached_property
    def answered(self) -> list[ComparedImage]:
        """The different images that both models answered."""
        return [image for image in self.distinct if not image.new.error]

    @cached_property
    def labelled(self) -> list[PairedImage]:
        """Every labelled file, copies too."""
        return [
            paired_image(each)
            for each in self.measured.images
            if each.truths and not each.old.error
        ]

    @cached_property
    def tested(self) -> list[PairedImage]:
        """The different labelled images, or all of a classifier's if none has a label."""
        if not self.is_classifier:
            return []
        return [paired_image(each) for each in self.distinct if each.truths or not self.labelled]

    @cached_property
    def changed(self) -> list[str]:
        answered = (each for each in self.measured.images if not (each.old.error or each.new.error))
        return [each.name for each in answered if each.old.differs_from(each.new)]

    @cached_property
    def is_same_model(self) -> bool:
        """Whether no images are needed to tell that the two are equally good."""
        return self.measured.models.identical and not self.changed

    def accuracy(self) -> PairedMean | None:
        if not self.labelled:
            return None
        return PairedMean(**self._accuracy(self.labelled, len(self.tested)))

    def classes(self) -> list[PairedClass]:
        distinct = Counter(label for image in self.tested for label in image.classes)
        return [
            PairedClass(
                label=label,
                fixed=round(counts_of(members).fixed),
                broken=round(counts_of(members).broken),
                **self._accuracy(members, distinct[label]),
            )
            for label, members in by_class(self.labelled).items()
        ]

    def score(self, series: ScoreSeries) -> PairedScore:
        means = self._means(list(zip(series.old, series.new, strict=True)))
        return PairedScore(benchmark=series.benchmark, method=series.method, **means)

    def distinct_scores(self, series: ScoreSeries) -> list[ScorePair]:
        rows = zip(series.old, series.new, self.is_first, strict=True)
        return [(old, new) for old, new, first in rows if first]

    @cached_property
    def outputs(self) -> list[PairedOutput]:
        """Compare each number that both models give for some image."""
        images = self.measured.images
        names = (name for each in images for name in each.old.values if name in each.new.values)
        return [self._output(name) for name in dict.fromkeys(names)]

    def values_of(self, name: str) -> list[ScorePair]:
        """Give one output's old and new value for each file."""
        return [(i.old.values.get(name), i.new.values.get(name)) for i in self.measured.images]

    def _output(self, name: str) -> PairedOutput:
        pairs = self.values_of(name)
        old, new = np.array([pair for pair in pairs if None not in pair], float).T
        varies = np.ptp(old) > 0 and np.ptp(new) > 0
        return PairedOutput(
            name=name,
            mean_distance=float(np.abs(new - old).mean()),
            correlation=float(np.corrcoef(old, new)[0, 1]) if varies else None,
            **self._means(pairs),
        )

    def _accuracy(self, images: Sequence[PairedImage], distinct: int) -> dict[str, Any]:
        counts = counts_of(images)
        return {
            "old": counts.old,
            "new": counts.new,
            "difference": counts.difference,
            "ci95": (0, 0) if self.is_same_model else counts.scaled_to(distinct).ci95(),
            "images": counts.images,
        }

    def _means(self, pairs: Sequence[ScorePair]) -> dict[str, Any]:
        """Give the fields of a `PairedMean`, from a pair for each image."""
        table = np.array(pairs, float).reshape(-1, 2)
        both = np.isfinite(table).all(1)
        if not both.any():
            return dict.fromkeys(("old", "new", "difference", "ci95")) | {"images": 0}
        old, new = table[both].mean(0).tolist()
        ci95 = estimate(np.diff(table[both & np.array(self.is_first)])[:, 0].tolist()).ci95
        if ci95:
            half = (ci95[1] - ci95[0]) / 2
            ci95 = new - old - half, new - old + half
        images = int(both.sum())
        return {"old": old, "new": new, "difference": new - old, "ci95": ci95, "images": images}


def paired_image(image: ComparedImage) -> PairedImage:
    classes = tuple(image.truths) or (image.old.predicted or "",)
    return PairedImage(
        name=image.name,
        classes=classes,
        labelled=bool(image.truths),
        was_right=image.old.predicted in classes,
        predicted=None if image.new.error else image.new.predicted,
        predicted_before=image.old.predicted,
    )
