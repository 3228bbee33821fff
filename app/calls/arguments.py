"""A call's keywords as a backend takes them, and as an editor or a notebook shows them."""

import inspect
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeGuard, TypeVar, get_args

from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import as_file
from gradsight.app.options.checking import checked
from gradsight.app.options.fields import fields_of, file_mark
from gradsight.app.options.text import json_list
from gradsight.app.stores.single import fetched
from gradsight.models.mirror import local_path
from gradsight.models.stores import is_url

_Call = TypeVar("_Call", bound=Callable[..., Any])

#: For each option that may be a file, what turns any of Python's values for it into its content.
#: They are named, since importing an analysis imports torch.
_CONTENTS = {
    "erase": "imaging.erase:erase_content",
    "inputs": "datasets.input_values:inputs_content",
    "reference": "service.answers:reference_content",
    "against_reference": "service.answers:reference_content",
    "recheck": "analyses.discover.analysis:recheck_content",
    "findings": "analyses.whatif.stored:findings_content",
    "paste": "analyses.whatif.pasted:paste_content",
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
    values = [keywords.get(name) for name in ("labels", "holdout_labels", "boxes", *names)]
    paths = [Path(value) for value in values if _is_path(value) and os.path.lexists(value)]
    return [*paths, *map(local_path, filter(is_url, values))]


def _content(name: str, value: Any) -> bytes:
    if name == "inputs":  # Its text may be no path.
        value = fetched(value)
    elif name != "paste":  # Its path may be a folder's.
        value = _read(name, value)
    if name in _CONTENTS:
        content: bytes = resolve_name(f"gradsight.app.{_CONTENTS[name]}")(value)
        return content
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def _read(name: str, value: Any) -> Any:
    """Give a file, by its path, its URL or itself, or a text as bytes, and any other as it is."""
    if is_url(value) or not _is_path(value):
        value = fetched(value)
        return value.encode() if isinstance(value, str) else value
    try:
        return as_file(Path(value))
    except UserError as error:
        raise type(error)(f"{name} is neither JSON nor a usable file. {error}") from error


def _is_path(value: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and json_list(value) is None)
