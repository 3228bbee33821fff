"""A call's keywords as a backend takes them, and as an editor or a notebook shows them."""

import inspect
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeGuard, TypeVar, get_args

from gradsight.app.analyses.discover.analysis import recheck_content
from gradsight.app.analyses.whatif.pasted import paste_content
from gradsight.app.analyses.whatif.stored import findings_content
from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import as_file
from gradsight.app.imaging.erase import erase_content
from gradsight.app.options.checking import checked
from gradsight.app.options.fields import fields_of, file_mark
from gradsight.app.options.text import json_list
from gradsight.app.service.questions import reference_content

_Call = TypeVar("_Call", bound=Callable[..., Any])

#: For each option that may be a file, the content that stands for any of Python's values for it.
_CONTENTS: dict[str, Callable[[Any], bytes]] = {
    "erase": erase_content,
    "reference": reference_content,
    "against_reference": reference_content,
    "recheck": recheck_content,
    "findings": findings_content,
}


def with_keywords(call: _Call) -> _Call:
    """List a call's `**keywords: Unpack[...]` in its signature and its docstring, for `help`."""
    signature = inspect.signature(call)
    *named, keywords = signature.parameters.values()
    [declaration] = get_args(keywords.annotation)
    fields = fields_of(declaration)
    for name, field in fields.items():
        named.append(inspect.Parameter(name, keywords.KEYWORD_ONLY, default=field.default))
    described = (f"    {name}: {field.description}" for name, field in fields.items())
    call.__doc__ = "\n".join([inspect.getdoc(call) or "", "", "Keywords:", *described])
    call.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return call


def read_options(declaration: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options that were given, and read those that are files. None means left out."""
    fields = fields_of(declaration)
    given = {k: value for k, value in keywords.items() if value is not None or k not in fields}
    values: Mapping[str, Any] = checked(declaration, given)
    return {
        name: _content(name, values[name]) if file_mark(fields[name]) else values[name]
        for name in given
    }


def files_named(declaration: type, keywords: Mapping[str, Any]) -> list[Path]:
    """List the files that a call reads, which none of its results may replace."""
    names = [name for name, field in fields_of(declaration).items() if file_mark(field)]
    values = (keywords.get(name) for name in ("labels", "holdout_labels", "boxes", *names))
    return [Path(value) for value in values if _is_path(value)]


def _content(name: str, value: Any) -> bytes:
    if name == "paste":  # Its path may be a folder's.
        return paste_content(value)
    if _is_path(value):
        try:
            value = as_file(Path(value))
        except UserError as error:
            raise type(error)(f"{name} is neither JSON nor a usable file. {error}") from error
    elif isinstance(value, str):
        value = value.encode()
    if name in _CONTENTS:
        return _CONTENTS[name](value)
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def _is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and json_list(value) is None)
