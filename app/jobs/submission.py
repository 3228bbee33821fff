"""From a checked request to its record."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from importlib.metadata import version
from typing import Any

from gradsight.app.datasets import Item
from gradsight.app.jobs.records import Record
from gradsight.app.keys import DEFAULT_NAME
from gradsight.app.service.evaluation import Evaluator, Plan
from gradsight.app.service.identity import ModelRecord, digest
from gradsight.explain import BENCHMARKS, METHODS
from gradsight.explain.registry import Registry
from gradsight.explain.settings import Configurable


def record_for(
    evaluator: Evaluator,
    items: Sequence[Item],
    warnings: list[str],
    *,
    with_digest: bool,
    audit: bool = False,
    owner: str = DEFAULT_NAME,
) -> Record:
    """Refuses what could only fail. The digest, which knows a request again, reads every image."""
    evaluator.check_items(items)
    evaluator.check_methods()
    settings = evaluator.served.settings
    record = Record(
        owner=owner,
        release=version("gradsight"),
        model=ModelRecord.of(evaluator.served.model),
        precision=settings.precision,
        plan=_spelled_out(evaluator),
        audit=audit,
        max_image_bytes=settings.max_image_bytes,
        max_image_pixels=settings.max_image_pixels,
        total=len(items),
        warnings=warnings,
    )
    if with_digest:
        plan = record.plan.model_dump(mode="json") | ({"audit": True} if audit else {})
        record.request_sha256 = digest([record.model.identity, plan, _contents(items)])
    return record


def _spelled_out(evaluator: Evaluator) -> Plan:
    """With today's defaults written down, a release with other ones continues on the same terms."""
    params = _settings(METHODS, evaluator.explainers) | _settings(BENCHMARKS, evaluator.benchmarks)
    named = {"methods": list(evaluator.explainers), "benchmarks": list(evaluator.benchmarks)}
    return evaluator.plan.model_copy(update={**named, "params": params})


def _settings(registry: Registry[Any], parts: Mapping[str, Configurable]) -> dict[str, Any]:
    return {
        name: {k: value for k, value in part.settings.items() if k not in registry[name].preset}
        for name, part in parts.items()
    }


def _contents(items: Iterable[Item]) -> str:
    whole = hashlib.sha256()
    for item in items:
        boxes = [astuple(box) for box in item.boxes]
        whole.update(digest([item.name, item.truth, boxes, item.drawn_on, item.error]).encode())
        if item.error is None:
            with suppress(OSError), item.path.open("rb") as file:  # Its row will say why.
                whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()
