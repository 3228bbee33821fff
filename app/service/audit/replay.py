"""Running a recorded audit again, and saying what came out otherwise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradsight.app.datasets import Box, Item
from gradsight.app.errors import UserError
from gradsight.app.service.audit.auditor import digest
from gradsight.app.service.audit.record import Finding, ImageRecord, Record
from gradsight.app.service.evaluation import Plan
from gradsight.explain import METHODS

#: A mean that moves less than this is the same to the two decimals that the report shows.
TOLERANCE = 0.01
_NAMED = 5


@dataclass(frozen=True)
class Differences:
    inputs: list[str]  #: The weights, the preprocessing, the images.
    results: list[str]  #: Verdicts, ranks and scores.
    circumstances: list[str]  #: Versions, device and precision, which may explain the others.

    @property
    def reproduced(self) -> bool:
        return not (self.inputs or self.results)


def recorded_plan(record: Record) -> Plan:
    """Custom explainers are not in the file, so they are left out, and show as a difference."""
    plan = record.plan
    methods = [name for name in plan.methods if name in METHODS]
    if not methods:
        raise UserError("This audit has only custom explainers; run it again from Python.")
    params = {name: plan.params.get(name, {}) for name in (*methods, *plan.benchmarks)}
    return Plan.model_validate(plan.model_dump() | {"methods": methods, "params": params})


def recorded_items(record: Record, found: Sequence[Item]) -> list[Item]:
    """The record's images among those found, by content or else by name, with its annotations."""
    by_name = {item.name: item for item in found}
    by_content = {digest(item): item for item in found if not item.error}
    by_content.pop(None, None)
    items = []
    for image in record.images:
        if item := by_content.get(image.sha256) or by_name.get(image.name):
            boxes = tuple(Box(*box) for box in image.boxes)
            items.append(
                Item(image.name, item.path, image.truth, boxes, item.error, image.drawn_on)
            )
    if not items:
        raise UserError("None of the audit's images is here; give the folder that it was made of.")
    return items


def differences(then: Record, now: Record) -> Differences:
    def model(record: Record) -> dict[str, Any]:
        steps = {k: v for k, v in record.model.preprocessing.items() if k != "guessed"}
        weights = {"the weights' SHA-256": record.model.sha256}
        return weights | {"activation": record.model.activation} | steps

    def circumstances(record: Record) -> dict[str, Any]:
        ran_on = record.environment.model_dump(exclude={"versions"})
        return record.environment.versions | ran_on | record.rules.model_dump()

    results = [f"{name} was not run again" for name in then.verdicts if name not in now.verdicts]
    for name in (name for name in then.verdicts if name in now.verdicts):
        results += [f"{name}: {d}" for d in _findings(then.verdicts[name], now.verdicts[name])]
    return Differences(
        inputs=[*_changed(model(then), model(now)), *_images(then.images, now.images)],
        results=results,
        circumstances=list(_changed(circumstances(then), circumstances(now))),
    )


def _changed(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key, value in then.items():
        if now.get(key) != value:
            yield f"{key} was {value}, and is {now.get(key)}"


def _images(then: Sequence[ImageRecord], now: Sequence[ImageRecord]) -> Iterator[str]:
    names, same = {image.name for image in now}, {(image.name, image.sha256) for image in now}
    gone = [image.name for image in then if image.name not in names]
    edited = [i.name for i in then if i.name in names and (i.name, i.sha256) not in same]
    for what, which in (("missing", gone), ("changed", edited)):
        if which:
            more = ", ..." if len(which) > _NAMED else ""
            yield f"{what} images ({len(which)}): {', '.join(which[:_NAMED])}{more}"


def _findings(then: Finding, now: Finding) -> Iterator[str]:
    fields = {"verdict", "rank"}
    yield from _changed(then.model_dump(include=fields), now.model_dump(include=fields))
    for benchmark, score in then.scores.items():
        old, new = score.mean, now.scores[benchmark].mean if benchmark in now.scores else None
        if (old is None) != (new is None) or abs((old or 0) - (new or 0)) > TOLERANCE:
            was, has = ("undefined" if x is None else f"{x:.3f}" for x in (old, new))
            yield f"{benchmark} was {was}, and is {has}"
