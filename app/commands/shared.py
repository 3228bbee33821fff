"""What several commands share: from their flags to a call."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from gradsight.app.calls.public import Calls, Client
from gradsight.app.commands.flags import DEFAULT_OUT, CallFlags, Flags, Loading
from gradsight.app.commands.printing import TerminalObserver, warn
from gradsight.app.cores import fit_torch_to_cores
from gradsight.app.errors import UserError
from gradsight.app.options.checking import checked
from gradsight.app.options.fields import fields_of
from gradsight.app.options.text import from_text
from gradsight.app.runs.output import OutputFolder
from gradsight.app.runs.stored_output import folder_of
from gradsight.models.mirror import as_urls
from gradsight.models.stores import redacted


def loading_settings(flags: Loading) -> dict[str, Any]:
    """Give the flags that say how a model is loaded, under the names of their settings."""
    given = {field.name: getattr(flags, field.name) for field in fields(Loading)}
    given["plugins"] = given.pop("plugin") or None
    given["prompts"] = prompts_setting(given["prompts"])
    return given


def prompts_setting(given: list[str] | None) -> str | list[str] | None:
    """Read a flag of prompts. Given once it is a list or a file, and repeated it is whole texts."""
    return given[0] if given and len(given) == 1 else given or None


def loading_flags(flags: Loading) -> list[str]:
    """Spell out the flags with which a further command loads the same model."""
    return _spelled({field.name: getattr(flags, field.name) for field in fields(Loading)})


def kept_flags(flags: CallFlags) -> list[str]:
    """Spell out the flags that a further command needs, to read the same model and labels."""
    given = {name: flags.given.get(name) for name in ("labels", "columns", "boxes")}
    return [*loading_flags(flags), *_spelled(given | {"server": flags.server})]


def as_word(path: Path | str) -> str:
    """Write a path so that a command does not take it for a flag, or a URL without its secrets."""
    return f"./{path}" if str(path).startswith("-") else shown(path)


def shown(path: Path | str) -> str:
    """Name a result by its path or, if that is only a copy of it, by its URL."""
    return redacted(as_urls(str(path)))


def _spelled(given: dict[str, Any]) -> list[str]:
    words = []
    for name, values in given.items():
        for value in values if isinstance(values, list) else [values]:
            if value:
                words.append(f"--{name.replace('_', '-')}={redacted(str(value))}")
    return words


def keywords(flags: Flags, *, check: bool = True) -> dict[str, Any]:
    """Read the flags that are keywords of the command's call, so that an error names a flag."""
    declared = fields_of(flags.keywords)
    given = {
        name: from_text(f"--{name}", declared[name], value) if isinstance(value, str) else value
        for name, value in flags.given.items()
    }
    if check:
        checked(flags.keywords, given, prefix="--")
    return given


@contextmanager
def calls(flags: CallFlags, observer: TerminalObserver | None = None) -> Iterator[Calls]:
    """Give the calls on the server that the flags name, or else here, with their progress shown."""
    observer = observer or TerminalObserver()
    if flags.server is None:
        from gradsight.app.calls.here import Here  # It imports torch, which a client does without.

        fit_torch_to_cores(1)
        here = Here(**loading_settings(flags))
        here.observer = observer
        yield here
        return
    if given := [field.name for field in fields(Loading) if getattr(flags, field.name)]:
        raise UserError(f"--{given[0]} is the service's to choose; leave out it or --server.")
    with Client(flags.server) as client:
        client.observer = observer
        yield client


def choose_out(calls: Calls, analysis: str, given: dict[str, Any], beside: str = "") -> Path:
    """Set `out` if it was left out. In the default folder, a further analysis gets a subfolder.

    If the option `beside` names a file, the folder lies beside that, and has the option's name.
    """
    if not given.get("out") and given.get(beside):
        given["out"] = as_urls(str(folder_of(given[beside]).parent / beside))
    elif not given.get("out"):
        given["out"] = calls.keep_in = DEFAULT_OUT
        if OutputFolder(DEFAULT_OUT).holds_another_analysis(analysis):
            given["out"] = out = DEFAULT_OUT / analysis
            warn([f"{DEFAULT_OUT} has another analysis's results; writing to {out}"], "note")
    return folder_of(given["out"])
