"""From a what-if's options to its one change."""

import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradsight.app.analyses.findings.change import Change
from gradsight.app.analyses.findings.changes import (
    Hide,
    Paste,
    Transform,
    checked_box,
)
from gradsight.app.analyses.findings.own_transform import OwnTransform
from gradsight.app.analyses.findings.swap import Swap
from gradsight.app.analyses.whatif.pasted import patches_in, stored_patches
from gradsight.app.analyses.whatif.stored import FindingsFile
from gradsight.app.errors import UserError
from gradsight.app.imaging.erase import Erasure
from gradsight.app.options.whatif import WhatIfOptions
from gradsight.explain.geometry import UnitBox
from gradsight.models import InputSpec

_CHANGES = ("paste", "hide", "swap", "transform", "findings")
_BELONGS_TO = {"at": "paste", "fill": "hide", "finding": "findings"}
_IN_A_FILE = ".py:"


@dataclass(frozen=True)
class ChosenChange:
    change: Change
    #: The options that a run has to store in another form than they were given in.
    stored: dict[str, Any]
    id: str = "change"


def check_one_change(given: Any) -> None:
    """Refuse options that ask for no change or for several. It needs no model."""
    for name, change in _BELONGS_TO.items():
        if given.get(name) is not None and given.get(change) is None:
            raise UserError(f"The option {name} goes with {change}; add that, or leave it out.")
    asked = [name for name in _CHANGES if given.get(name) is not None]
    if not asked:
        raise UserError(
            "Name a change: paste, hide, swap, transform or findings. An empty file or "
            "field that is sent to a server counts as left out."
        )
    if len(asked) > 1:
        raise UserError(f"A what-if tests one change; give only one of {' and '.join(asked)}.")
    for name in ("at", "hide"):
        _box(name, given.get(name))


def chosen(options: WhatIfOptions, spec: InputSpec) -> ChosenChange:
    check_one_change(options)
    if options["paste"] is not None:
        patches = patches_in(options["paste"], _box("at", options["at"]), spec)
        return ChosenChange(
            Paste(patches=patches), {"paste": stored_patches(options["paste"], patches)}
        )
    if box := _box("hide", options["hide"]):
        erasure = Erasure.of([box], options["fill"])
        assert erasure is not None
        return ChosenChange(Hide(box=box, fill=erasure.fill), {})
    if options["swap"] is not None:
        return ChosenChange(Swap(regions="border") if options["swap"] == "border" else Swap(), {})
    if options["transform"] is not None:
        return ChosenChange(_transform(options["transform"]), {})
    finding = FindingsFile.of(options["findings"]).finding(options["finding"])
    assert finding.id is not None
    return ChosenChange(finding.restored(), {"findings": finding.model_dump()}, finding.id)


def is_code(transform: object) -> bool:
    """Whether a transform is the user's own: a function, or FILE.py:FUNCTION."""
    return callable(transform) or (isinstance(transform, str) and _IN_A_FILE in transform)


def function_in(transform: str) -> Callable[..., Any]:
    """Run the file of FILE.py:FUNCTION. Only a caller in this process can name one."""
    file, _, name = transform.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UserError(f"There is no file {file}, in which the transform would be.")
    if str(path.parent) not in sys.path:  # Like a script, it may import the files beside it.
        sys.path.append(str(path.parent))
    try:
        function = runpy.run_path(str(path)).get(name)
    except (Exception, SystemExit) as error:
        raise UserError(f"{file} failed on import ({type(error).__name__}: {error}).") from error
    if not callable(function):
        raise UserError(f"{file} has no function {name!r}; name one that takes a PIL image.")
    return function  # type: ignore[no-any-return]


def _transform(given: str | Callable[..., Any]) -> Change:
    if not isinstance(given, str):
        return OwnTransform(name=getattr(given, "__name__", type(given).__name__), function=given)
    if is_code(given):
        raise UserError(
            "A server runs no file as a transform; run it locally, or name a transform."
        )
    return Transform.parsed(given)


def _box(name: str, edges: Sequence[float] | None) -> UnitBox | None:
    try:
        return None if edges is None else checked_box(edges)
    except ValueError as error:
        raise UserError(f"{name}={error}.") from None
