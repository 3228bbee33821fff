"""Running a recorded audit again, and saying what came out otherwise."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradsight.app.analyses.audit.options import RANDOMISATION, VERDICTS
from gradsight.app.analyses.audit.record import CORRECTIONS, AuditRecord, ImageRecord, MethodReport
from gradsight.app.analyses.provenance import ModelRecord
from gradsight.app.datasets import Item
from gradsight.app.datasets.items import file_digest, reading_ahead
from gradsight.app.errors import UserError
from gradsight.explain.benchmarks.verdicts import MIN_LEAD
from gradsight.models.errors import some
from gradsight.models.files.manifest import Manifest, read_manifest
from gradsight.models.loading import Description
from gradsight.models.stores import is_url

#: A mean that moves less than this is the same to the two decimals that the report shows.
TOLERANCE = 0.01


@dataclass(frozen=True)
class Differences:
    inputs: list[str]  #: The weights, the preprocessing, the images.
    results: list[str]  #: Verdicts, ranks and scores.
    circumstances: list[str]  #: Versions, device and precision, which may explain the others.

    @property
    def reproduced(self) -> bool:
        return not (self.inputs or self.results)


def read(path: Path, keywords: Mapping[str, Any]) -> AuditRecord:
    """Read the audit to replay, whose settings no keyword of the call may change."""
    if given := [name for name in keywords if name not in ("out", "overwrite", "name")]:
        raise UserError(f"--replay takes its settings from the file; leave out --{given[0]}.")
    try:
        return AuditRecord.parse(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path} to replay it: {error.strerror}.") from error


def recorded_model(model: ModelRecord, arch: str | None) -> tuple[str, dict[str, Any]]:
    """Give the model's source, and the settings that it was loaded with.

    The file may be a stranger's, so it does not get to choose a Python file to run.
    """
    if model.source == "memory":
        raise UserError("This audit was of a network in memory; name its files with --model.")
    if is_url(model.source):
        raise UserError(
            f"This audit's model is at {model.source}; if you trust that, name it yourself with "
            "--model."
        )
    source = Path(model.source).expanduser()
    file = Description(source).manifest_file
    settings: dict[str, Any] = {"task": None if model.task == "classification" else model.task}
    settings["prompts"] = None if file else model.prompts
    steps = dict(model.preprocessing)
    # A guess is made anew, and a manifest or a transform has its own, so that a change shows.
    if not (steps.pop("guessed", False) or file or "transform" in steps):
        settings["input"] = steps
    if (file or source.is_file()) and not arch:
        manifest = read_manifest(file) if file else Manifest(model.source, arch=model.arch)
        if code := manifest.arch if manifest.code_file else manifest.transform:
            raise UserError(
                f"This audit's model, {model.source}, is built by the code in {code}; "
                "if you trust that, name it yourself with --model (and --arch for a checkpoint)."
            )
        settings["arch"] = None if file else model.arch
    return model.source, settings


def recorded_options(record: AuditRecord, known_methods: Container[str]) -> dict[str, Any]:
    """Custom explainers are not in the file, so they are left out, and show as a difference."""
    plan = record.plan
    methods = [name for name in plan.methods if name in known_methods]
    if not methods:
        raise UserError(
            "This audit has only custom explainers; run it again from Python, or with --plugin."
        )
    params = {name: plan.params.get(name, {}) for name in (*methods, *plan.benchmarks)}
    params[VERDICTS] = {"min_lead": record.rules.min_lead}
    return plan.model_dump() | {"methods": methods, "params": params}


def recorded_items(record: AuditRecord, found: Sequence[Item]) -> list[Item]:
    """The record's images among those found, by content or else by name, with its annotations."""
    by_name = {item.name: item for item in found}
    by_content = {file_digest(item): item for item in reading_ahead(found)}
    by_content.pop(None, None)
    items = []
    for image in record.images:
        if item := by_content.get(image.sha256) or by_name.get(image.name):
            names = {key: name for key, name in image.inputs.items() if isinstance(name, str)}
            views = {key: by_name[name].source for key, name in names.items() if name in by_name}
            items.append(image.item(item.source, item.error, views=views))
    if not items:
        raise UserError("None of the audit's images is here; give the folder that it was made of.")
    return items


def differences(then: AuditRecord, now: AuditRecord) -> Differences:
    def model(record: AuditRecord) -> dict[str, Any]:
        # An optional key is stored only where it is set.
        keys = {**then.model.preprocessing, **now.model.preprocessing}
        steps = {k: record.model.preprocessing.get(k) for k in keys if k != "guessed"}
        task = {"task": record.model.task, "threshold": record.model.threshold}
        weights = {"the weights' SHA-256": record.model.sha256}
        return weights | record.model.model_dump(include={"activation"}) | task | steps

    def circumstances(record: AuditRecord) -> dict[str, Any]:
        ran_on = record.environment.model_dump(exclude={"versions"})
        return record.environment.versions | ran_on | record.rules.model_dump()

    corrected = _corrected_since(then)
    results = [f"{name} was not run again" for name in then.verdicts if name not in now.verdicts]
    notes = list(_changed(circumstances(then), circumstances(now)))
    for name in (name for name in then.verdicts if name in now.verdicts):
        for about, change in _findings(then.verdicts[name], now.verdicts[name]):
            if corrected & {name, about}:
                what = "it" if name in corrected or about != "rank" else "another method"
                notes.append(f"{name}: {change}, since a later release corrected {what}")
            else:
                results.append(f"{name}: {change}")
    if then.model.architecture not in (None, now.model.architecture):
        notes.append("the network's operations or code have changed")
    if then.rules.min_lead != MIN_LEAD:
        notes.append(
            f"the verdicts keep the recorded least lead of {then.rules.min_lead:g}; "
            f"a new audit asks for {MIN_LEAD:g}"
        )
    inputs = [*_changed(model(then), model(now)), *_images(then.images, now.images)]
    return Differences(inputs, results, notes)


def _corrected_since(record: AuditRecord) -> set[str]:
    """What a later revision corrected. A corrected method may also move the others' ranks."""
    names = {name for names in CORRECTIONS[record.revision :] for name in names}
    names |= {
        name for name, params in record.plan.params.items() if str(params.get("metric")) in names
    }
    if record.model.task in names:
        return names | {RANDOMISATION, "verdict", "rank"}
    return names | {"rank"} if names & record.verdicts.keys() else names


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
            yield f"{what} images ({len(which)}): {some(which)}"


def _findings(then: MethodReport, now: MethodReport) -> Iterator[tuple[str, str]]:
    """Each difference, after the field or the benchmark that it is about."""
    for field in ("verdict", "rank"):
        if (was := getattr(then, field)) != getattr(now, field):
            yield field, f"{field} was {was}, and is {getattr(now, field)}"
    for benchmark, score in then.scores.items():
        old, new = score.mean, now.scores[benchmark].mean if benchmark in now.scores else None
        if (old is None) != (new is None) or abs((old or 0) - (new or 0)) > TOLERANCE:
            was, has = ("undefined" if x is None else f"{x:.3f}" for x in (old, new))
            yield benchmark, f"{benchmark} was {was}, and is {has}"
