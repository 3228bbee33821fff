"""A route's options, which come as text in the query or in the form, and their OpenAPI."""

import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from fastapi import Request
from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict

from gradsight.app.errors import TooLargeError, UserError, image_too_large
from gradsight.app.options.fields import fields_of, file_mark, model_of, option
from gradsight.app.options.text import from_text

_BOOLEAN = TypeAdapter(bool)
MOST_OPTION_BYTES = 1_000_000
BINARY = {"type": "string", "format": "binary"}


class ModelOption(TypedDict, total=False):
    model: Annotated[str | None, option(None, "May be left out when one model is loaded.")]


class Buffer:
    """A part that is kept in memory."""

    def __init__(self, most: int, too_large: Callable[[], UserError]) -> None:
        self._file = io.BytesIO()  # Unlike a bytearray, it gives its bytes with no copy.
        self._most, self._too_large = most, too_large

    @property
    def data(self) -> bytes:
        return self._file.getvalue()

    def write(self, data: bytes) -> None:
        if self._file.tell() + len(data) > self._most:
            raise self._too_large()
        self._file.write(data)

    def close(self) -> None:
        pass


class Form:
    """Collects options and other small parts. An unknown or repeated field is refused at once."""

    def __init__(
        self, request: Request, declaration: type, files: Mapping[str, Any], most_image_bytes: int
    ) -> None:
        self._fields, self._files = fields_of(declaration), files
        self._most_image_bytes = most_image_bytes
        self._parts: dict[str, Buffer] = {}
        for name, value in request.query_params.multi_items():
            if name in files:
                raise UserError(f"{name} is a file; send it in the body, not in the query.")
            self.open(name).write(value.encode(errors="replace"))

    @property
    def most_bytes(self) -> int:
        """The room that all of its options may take."""
        marks = filter(None, map(file_mark, self._fields.values()))
        return MOST_OPTION_BYTES + sum(m.most_bytes or self._most_image_bytes for m in marks)

    def open(self, name: str, buffer: Buffer | None = None) -> Buffer:
        if name not in self._fields and name not in self._files:
            known = ", ".join([*self._files, *self._fields])
            raise UserError(f"Unknown field {name[:100]!r}; this route takes {known}.")
        if name in self._parts:
            raise UserError(f"The field {name} is given twice; give it once.")
        self._parts[name] = buffer or self._buffer(name)
        return self._parts[name]

    @property
    def has_tiles(self) -> bool:
        """Whether `tiles` is true among the fields so far, which allows larger images."""
        with suppress(KeyError, ValidationError):
            return _BOOLEAN.validate_python(self._parts["tiles"].data.strip())
        return False

    def image_buffer(self) -> Buffer:
        return Buffer(self._most_image_bytes, partial(image_too_large, self._most_image_bytes))

    def data(self, name: str) -> bytes | None:
        return self._parts[name].data if name in self._parts else None

    def given(self) -> dict[str, Any]:
        """An empty field counts as left out, since that is what an HTML form sends."""
        parts = {name: part.data for name, part in self._parts.items() if name not in self._files}
        return {name: self._value(name, data) for name, data in parts.items() if data.strip()}

    def _buffer(self, name: str) -> Buffer:
        mark = file_mark(self._fields[name]) if name in self._fields else None
        most = mark.most_bytes if mark else MOST_OPTION_BYTES
        if most is None:
            return self.image_buffer()
        return Buffer(most, partial(field_too_large, name, most))

    def _value(self, name: str, data: bytes) -> Any:
        """An option that may be a file stays bytes, so that no request can name a path here."""
        if file_mark(self._fields[name]):
            return data
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise UserError(f"{name} must be UTF-8 text ({error}).") from None
        return from_text(name, self._fields[name], text)


def field_too_large(name: str, most: int) -> TooLargeError:
    return TooLargeError(f"The field {name} is larger than {most:,} bytes; shorten it.")


def described(declaration: type, files: Mapping[str, Any], raw: str) -> dict[str, Any]:
    """The OpenAPI of a route that takes a form, or the file `raw` as its body with a query."""
    schemas = model_of(declaration).model_json_schema()["properties"]
    fields = {name: _as_text(schema) for name, schema in schemas.items()}
    uploads = {
        name: BINARY | {"description": field.description}
        for name, field in fields_of(declaration).items()
        if file_mark(field)
    }
    properties = {**files, **fields, **uploads}
    form = {"type": "object", "properties": properties, "additionalProperties": False}
    return {
        "parameters": [{"name": name, "in": "query", "schema": s} for name, s in fields.items()],
        "requestBody": {
            "required": True,
            "content": {
                "multipart/form-data": {"schema": form},
                "application/octet-stream": {"schema": files[raw]},
            },
        },
    }


def _as_text(schema: dict[str, Any]) -> dict[str, Any]:
    """A field's schema as it travels: never null, and with objects and lists as strings."""
    kind = schema.get("anyOf", [schema])[0]
    about = {
        key: schema[key] for key in ("description", "default") if schema.get(key) not in (None, {})
    }
    # With a `contentMediaType` or a binary format, Swagger UI would show a file picker.
    if kind.get("type") in ("object", None):
        return {"type": "string", **about}
    if kind.get("type") == "array":
        return {"type": "string", **about, "default": ",".join(schema.get("default") or [])}
    return {**kind, **about}
