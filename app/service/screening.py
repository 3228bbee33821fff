"""The screen's findings for a model, on the sample photos. They are kept between starts."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from gradsight.app.service.identity import digest
from gradsight.explain import Runner
from gradsight.explain.screen.findings import ScreenFinding, recall, remember, screen
from gradsight.models import Model
from gradsight.models.fingerprint import definition_digest

log = logging.getLogger("gradsight")

_VERSION = 3  # Increase this when the screen's tests, its messages or the file's format change.
_FILE = TypeAdapter(tuple[ScreenFinding, ...])


def screened(
    model: Model, samples: Callable[[], Tensor], cache_dir: Path
) -> tuple[ScreenFinding, ...]:
    """Runs the network only if neither this process nor an earlier one has screened it."""
    network = model.network
    if (
        model.task_handler.detached_part
    ):  # The screen would report that as a cut, and its notes say it.
        remember(network, (), model.input)
    if (findings := recall(network, model.input)) is not None:
        return findings
    # A module in memory may depend on anything in its process, so no key on disk would be safe.
    file = None if model.source == "memory" else _file_for(model, cache_dir)
    if file is None or (findings := _read(file)) is None:
        found = screen(network, Runner(network).place(samples()))
        # `Model` has already read the output, and its notes say how.
        findings = tuple(finding for finding in found if finding.kind != "output")
        if file:
            _write(file, findings)
    remember(network, findings, model.input)
    return findings


def _file_for(model: Model, cache_dir: Path) -> Path:
    network = [model.sha256, definition_digest(model.network), repr(model.input)]
    key = digest([_VERSION, str(torch.__version__), *network])
    return cache_dir.expanduser() / f"screen-{key[:32]}.json"


def _read(file: Path) -> tuple[ScreenFinding, ...] | None:
    try:
        return _FILE.validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None


def _write(file: Path, findings: tuple[ScreenFinding, ...]) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(_FILE.dump_json(findings))  # Half a file is not JSON, and is ignored.
    except OSError as error:
        log.warning("Could not cache the screen's findings in %s: %s", file.parent, error)
