"""Finding a run that an earlier release left unfinished in a user's folder.

Such a run's name has no analysis in it, and its default method was `gradient`. An audit's
robustness took three perturbations.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gradsight.app.datasets import Item
from gradsight.app.errors import USER_ERRORS
from gradsight.app.options.analyses import AuditOptions
from gradsight.app.options.checking import checked
from gradsight.app.runs.analysis import Analysis
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.planning import images_digest, record_for
from gradsight.app.runs.records import RunRecord
from gradsight.app.runs.upgrades import evaluation
from gradsight.app.service.identity import ModelIdentity, digest
from gradsight.app.service.served import ServedModel
from gradsight.explain.methods.auto import AUTO

_NAMES = ".unfinished-" + "[0-9a-f]" * 16
_FORMER_DEFAULT = "gradient"
_FORMER_PERTURBATIONS = 3
_SAME_FIELDS = {"precision", "extensions", "max_image_bytes", "max_image_pixels"}


def planned_as_begun(
    kind: type[Analysis],
    served: ServedModel,
    given: Mapping[str, Any],
    items: Sequence[Item],
    keep_in: Path,
) -> Analysis | None:
    """Plan a request with the former defaults, if it was begun with those."""
    options: Mapping[str, Any] = checked(kind.Options, given)
    if not any(keep_in.glob(_NAMES)):
        return None
    if kind.Options is AuditOptions:
        former = _with_former_perturbations(options)
    elif options.get("methods") and "methods" not in given:
        former = _with_former_method(options)
    else:
        return None
    with suppress(*USER_ERRORS):  # No run can have begun with options that are refused.
        analysis = kind.plan(served, former, items)
        if earlier_run(record_for(analysis, items), images_digest(items), keep_in, served):
            return analysis
    return None


def _with_former_method(options: Mapping[str, Any]) -> dict[str, Any]:
    params = dict(options["params"])
    if AUTO in params:
        params[_FORMER_DEFAULT] = params.pop(AUTO)
    return {**options, "methods": [_FORMER_DEFAULT], "params": params}


def _with_former_perturbations(options: Mapping[str, Any]) -> dict[str, Any]:
    params = options["params"]
    robustness = {"num_perturbations": _FORMER_PERTURBATIONS, **params.get("robustness", {})}
    return {**options, "params": {**params, "robustness": robustness}}


def earlier_run(
    record: RunRecord, images: str, keep_in: Path, served: ServedModel
) -> RunFolder | None:
    """Find the run of this request, whose `images_digest` is `images`, and upgrade it."""
    known = evaluation.KnownModel(record.model, served.labels, served.model.arch)
    asked = record.model_dump(include=_SAME_FIELDS)
    for path in sorted(keep_in.glob(_NAMES)):
        with suppress(OSError, ValueError, LookupError, TypeError):  # A damaged run is not it.
            stored = json.loads((path / "evaluation.json").read_bytes())
            model = known.as_stored(ModelIdentity.model_validate(stored["model"]))
            if (
                model is not None
                and stored["request_sha256"] == _former_digest(record, model, images)
                and all(stored[field] == value for field, value in asked.items())
            ):
                evaluation.upgrade(path)
                return RunFolder(path)
    return None


def _former_digest(record: RunRecord, model: ModelIdentity, images: str) -> str:
    """Digest a request as format 2 did, which left out the architecture and a `fill` of zero."""
    asked = dict(record.plan)
    if params := asked.get("params"):
        asked["params"] = {
            name: dict(pair for pair in settings.items() if pair != ("fill", "zero"))
            for name, settings in params.items()
        }
    if record.analysis != "scores":
        asked[record.analysis] = True
    fields = model.model_dump(exclude={"name", "architecture", "input_today"}, exclude_none=True)
    return digest([digest(fields)[:32], asked, images])
