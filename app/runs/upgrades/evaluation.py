"""Upgrading one run's folder from format 1 or 2.

A data folder of format 2 may hold runs of both. One of format 1 lacks its model's architecture and
the names of its classes, so `complete` adds those once a process has the model. It also finds
the model of a run whose preprocessing is read otherwise today.
"""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from gradsight.app.runs import files
from gradsight.app.runs.records import StageRecord
from gradsight.app.runs.upgrades.inputs import is_earlier_input
from gradsight.app.service.identity import ModelIdentity
from gradsight.models import InputSpec

Document = dict[str, Any]

_UNKNOWN = "unknown"  # As an architecture it fits no model, so the run waits.
_SKIPPED = "Not measured, since no verdict depended on it any more."
_SCORE_COLUMNS = [
    *("name", "method", "benchmark", "score", "error", "target", "target_label", "predicted"),
    *("truth", "details", "warnings", "position", "truth_label", "predicted_label"),
    *("probability", "value", "box"),
]
_DISCOVERY_STAGES = ["find", "search", "test", "probe", "background", "recheck", "report"]
_AUDIT_ENDINGS = {"audit.json": b"}", "report.html": b"html>"}
_ALWAYS_FILLED_WITH_ZERO = {
    *("occlusion", "rise", "infidelity"),
    *("faithfulness", "deletion", "insertion", "relevance_gain"),
}


class KnownModel(NamedTuple):
    identity: ModelIdentity
    labels: Sequence[str]
    arch: str | None = None

    def as_stored(self, stored: ModelIdentity) -> ModelIdentity | None:
        """Give its identity with the input of `stored`, if it is the model that this stands for."""
        own = self.identity
        if is_earlier_input(stored.input, own.input, self.arch):
            own = own.model_copy(update={"input": stored.input, "input_today": own.input})
        unknown = {"architecture"} if stored.architecture == _UNKNOWN else set()
        left_out = {"name", "input_today", *unknown}
        is_same = own.model_dump(exclude=left_out) == stored.model_dump(exclude=left_out)
        return own if is_same else None


def upgrade(run: Path) -> bool:
    """Upgrade a run's folder, and say whether that leaves nothing for `complete` to do."""
    record = _read(run / "evaluation.json")
    if "analysis" not in record:
        record |= _analysis_and_layout(record)
        if record["analysis"] == "audit":
            _record_the_report_stage(run)
    if not record["model"].get("architecture"):
        matched = _read(run / "model.json") or record["model"] | {"architecture": _UNKNOWN}
        _set_model(record, matched)
    for name, settings in record["plan"].get("params", {}).items():
        if name in _ALWAYS_FILLED_WITH_ZERO:
            settings.setdefault("fill", "zero")
    layout = record["layout"]
    has_ended, unnamed = (run / "outcome.json").exists(), set[str]()
    is_upgraded = "status" in layout.get("columns", ())
    if not (has_ended or is_upgraded):
        _keep_the_noise_of_robustness(record)
    if record["analysis"] in ("scores", "audit"):
        layout["columns"] = _SCORE_COLUMNS
    layout["columns"] = list(dict.fromkeys([*layout["columns"], "status"]))

    if record["analysis"] == "discover" and not has_ended and layout["stages"] != _DISCOVERY_STAGES:
        layout["stages"] = _DISCOVERY_STAGES
        shutil.rmtree(run / "stages", ignore_errors=True)  # Their files lack today's fields.

    def upgrade_row(row: Document) -> None:
        if not has_ended:
            _void_a_curve_with_gaps(row)
        row.setdefault("status", _status(row))
        unnamed.update(_unnamed_classes(row))

    _change_rows(run, upgrade_row)
    files.write(run / "evaluation.json", [to_json(record, indent=2)])
    (run / "model.json").unlink(missing_ok=True)
    # Only a processor's input, or one whose size varies, may be read otherwise today.
    keys = record["model"]["input"]
    may_differ = keys.get("crop_rounding") == "down" or keys["resize"] in ("fit", "limit")
    return not (unnamed or may_differ) and record["model"]["architecture"] != _UNKNOWN


def complete(run: Path, models: Sequence[KnownModel], *, any_name: bool) -> bool:
    """Add what an upgraded run needs from its model, and say whether nothing is left to add.

    Its model is the one that fits and has its name or, with `any_name`, the only one that fits.
    """
    record = _read(run / "evaluation.json")
    stored = ModelIdentity.model_validate(record["model"])
    same_labels = [each for each in models if each.identity.labels_sha256 == stored.labels_sha256]
    if not same_labels:
        return False

    def name_classes(row: Document) -> None:
        for field in _unnamed_classes(row):
            row[f"{field}_label"] = same_labels[0].labels[row[field]]

    _change_rows(run, name_classes)
    fitting = [identity for each in same_labels if (identity := each.as_stored(stored))]
    named = [identity for identity in fitting if identity.name == stored.name]
    is_clear = len({identity.digest for identity in fitting}) == 1
    if not named and not (is_clear and (any_name or stored.architecture != _UNKNOWN)):
        return False
    model = (named or fitting)[0]
    if model.input_today:
        record["model"]["input_today"] = model.input_today
    if (run / "outcome.json").exists():
        record["model"]["architecture"] = model.architecture
    elif stored.architecture == _UNKNOWN:
        _set_model(record, model.model_dump())
    files.write(run / "evaluation.json", [to_json(record, indent=2)])
    return True


def upgrade_audit(audit: Document) -> None:
    """Give each verdict of an `audit.json` its settings, which at first only the plan had."""
    match audit:
        case {"verdicts": dict(verdicts), "plan": {"params": dict(params)}}:
            for name, verdict in verdicts.items():
                if isinstance(verdict, dict):
                    verdict.setdefault("params", params.get(name, {}))


def _analysis_and_layout(record: Document) -> Document:
    """Format 1 knew two analyses, and told them apart by the flag `audit`."""
    is_audit = bool(record.pop("audit", False))
    methods, benchmarks = len(record["plan"]["methods"]), len(record["plan"]["benchmarks"])
    if is_audit:  # It adds three controls, and the benchmark of usable maps.
        methods, benchmarks = methods + 3, benchmarks + 1
    layout = {
        "rows_per_image": methods * benchmarks,
        "artefacts": is_audit,
        "stages": ["report"] if is_audit else [],
        "files": list(_AUDIT_ENDINGS) if is_audit else [],
    }
    return {"analysis": "audit" if is_audit else "scores", "layout": layout}


def _keep_the_noise_of_robustness(record: Document) -> None:
    """Formats 1 and 2 counted `radius` in the network's input, even where that is in levels."""
    settings = record["plan"].get("params", {}).get("robustness", {})
    if "radius" in settings:
        settings["radius"] /= InputSpec(**record["model"]["input"]).unit


def _record_the_report_stage(run: Path) -> None:
    """Format 1 kept no sizes. An audit's two files are whole if they end as they should."""
    stage = run / "stages" / "report.json"
    is_whole = all(
        (run / name).exists() and (run / name).read_bytes().endswith(ending)
        for name, ending in _AUDIT_ENDINGS.items()
    )
    if is_whole and not stage.exists() and (audit := _read(run / "audit.json")):
        upgrade_audit(audit)
        files.write(run / "audit.json", [to_json(audit, indent=1)])
        sizes = {name: (run / name).stat().st_size for name in _AUDIT_ENDINGS}
        stage.parent.mkdir(exist_ok=True)
        files.write(stage, [StageRecord(sizes=sizes).model_dump_json()])


def _set_model(record: Document, model: Document) -> None:
    asked = record["model"]["name"]
    record["model"]["architecture"] = model["architecture"]
    if model["name"] != asked:
        record.setdefault("warnings", []).append(
            "The evaluation was stored without its model's architecture. It continued on "
            f"{model['name']}, the only model here with the weights, preprocessing and labels of "
            f"{asked}."
        )


def _void_a_curve_with_gaps(row: Document) -> None:
    """Format 1 gave a gain even where the network gave NaN, which no verdict may count."""
    if row.get("benchmark") == "relevance_gain" and row["score"] is not None:
        details = row["details"]
        if None in details["most_first"] or None in details["least_first"]:
            row |= {"score": None, "error": "the network's output is not finite"}


def _status(row: Document) -> str:
    if not row.get("error"):
        return "ok"
    return "skipped" if row["error"] == _SKIPPED else "failed"


def _unnamed_classes(row: Document) -> list[str]:
    classes = [field for field in ("truth", "predicted") if row.get(field) is not None]
    return [field for field in classes if row.get(f"{field}_label") is None]


def _change_rows(run: Path, change: Callable[[Document], None]) -> None:
    """Store the rows as `change` leaves them. A damaged file stays as it is."""
    for path in run.glob("rows/*.jsonl"):
        before = path.read_bytes()
        try:
            rows = [from_json(line) for line in before.splitlines()]
        except ValueError:
            continue
        for row in rows:
            change(row)
        after = b"".join(to_json(row) + b"\n" for row in rows)
        if after != before:
            for index in run.glob("cache/index-*"):
                index.unlink(missing_ok=True)
            files.write(path, [after])


def _read(path: Path) -> Document:
    """Read a JSON object. It is empty if the file is missing or damaged."""
    try:
        document = from_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}
