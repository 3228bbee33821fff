"""What several commands share: reading their flags, and printing."""

import json
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import typer
from pydantic import BaseModel
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradsight.app import errors
from gradsight.app.commands.flags import Asking, Loading
from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import as_file
from gradsight.app.plugins import load_plugins
from gradsight.app.service.questions import TaskQuestion
from gradsight.app.settings import Settings, read_settings
from gradsight.app.terminal import escaped
from gradsight.models.remarks import Remark

_Model = TypeVar("_Model", bound=BaseModel)


def loading_settings(flags: Loading) -> dict[str, Any]:
    """The flags that say how a model is loaded, under the names of their settings."""
    given = {field.name: getattr(flags, field.name) for field in fields(Loading)}
    given["plugins"] = given.pop("plugin") or None
    return given


def settings(flags: Loading, model: str | None) -> Settings:
    """Also loads the plugins, so that their names are known from here on."""
    found = read_settings(models=model and [model], **loading_settings(flags))
    load_plugins(found.plugins)
    return found


def refuse_with_server(flags: Loading) -> None:
    for flag in (field.name for field in fields(Loading) if getattr(flags, field.name)):
        raise UserError(f"--{flag} is the service's to choose; leave out either it or --server.")


def task_question(flags: Asking) -> dict[str, Any]:
    """Those of --box, --detection and --reference that were given, as checked options."""
    given: dict[str, Any] = {name: getattr(flags, name) for name in TaskQuestion.model_fields}
    if flags.reference is not None and not flags.reference.lstrip().startswith("["):
        given["reference"] = as_file(Path(flags.reference))
    return validated(TaskQuestion, **given).model_dump()


def check_name(name: str | None, server: str | None) -> None:
    if name is not None and server is None:
        raise UserError("--name names an evaluation on a server; add --server, or leave it out.")


def was_given(context: typer.Context, option: str) -> bool:
    source = context.get_parameter_source(option)
    return source is not None and source.name != "DEFAULT"


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every printed string and every cell of a table passes through here."""
        return super().render_str(escaped(text), **options)


def console(*, stderr: bool = False) -> Console:
    """File names and labels are printed as they are, never read as markup."""
    plain = Console(stderr=stderr)
    width = None if plain.is_terminal else 200
    return _Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def warn(messages: Iterable[str], about: str = "warning") -> None:
    for message in messages:
        kind = "note" if isinstance(message, Remark) and message.level == "note" else about
        console(stderr=True).print(f"{kind}: {message}", soft_wrap=True)


def table(*columns: str) -> Table:
    made = Table(box=None, pad_edge=False)
    for column in columns:
        made.add_column(column, overflow="fold")
    return made


def from_json(text: str | None, option: str) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise UserError(f"--{option} must be JSON, such as '{{\"name\": 1}}' ({error}).") from None


def validated(kind: type[_Model], **given: Any) -> _Model:
    present = {name: value for name, value in given.items() if value is not None}
    return errors.validated(kind, present, prefix="--")


def roughly(seconds: float) -> str:
    if seconds < 90:
        return "about a minute" if seconds > 45 else "under a minute"
    return (
        f"about {seconds / 60:.0f} minutes"
        if seconds < 5400
        else f"about {seconds / 3600:.1f} hours"
    )
