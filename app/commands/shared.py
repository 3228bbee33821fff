"""Options and output that several commands share."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import typer
from pydantic import BaseModel
from rich.console import Console
from rich.table import Table

from gradsight.app.errors import UserError
from gradsight.app.service import validation
from gradsight.app.settings import DEFAULT_MODEL

_Model = TypeVar("_Model", bound=BaseModel)
MODEL_FORMS = f"A Hub id, a folder, a checkpoint or a manifest. [default: {DEFAULT_MODEL}]"

ModelOption = Annotated[str | None, typer.Option("--model", help=MODEL_FORMS)]
Arch = Annotated[
    str | None, typer.Option(help="A checkpoint's architecture, such as timm:resnet50.")
]
Classes = Annotated[
    str | None, typer.Option(help="A text or JSON file of the model's class names.")
]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda or cuda:N. [default: auto]")]
Precision = Annotated[str | None, typer.Option(help="auto, exact or fast. [default: auto]")]
Sign = Annotated[str | None, typer.Option(help="absolute, positive or signed.")]
Seed = Annotated[int, typer.Option(help="With an image's content, fixes all randomness.")]


def console(*, stderr: bool = False) -> Console:
    """File names and labels are printed as they are, never read as markup."""
    plain = Console(stderr=stderr)
    width = None if plain.is_terminal else 200
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def warn(messages: Iterable[str], about: str = "warning") -> None:
    for message in messages:
        console(stderr=True).print(f"{about}: {message}", soft_wrap=True)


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
    return validation.validated(kind, present, prefix="--")
