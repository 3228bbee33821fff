"""Reading a request's body as it streams, part by part.

Starlette's own form parser keeps every file open, and checks no file's size until it has it all.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from anyio import to_thread
from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from gradsight.app.errors import TooSlowError, UserError

_SLOWEST_BYTES_A_SECOND = 1000


class Sink(Protocol):
    def write(self, data: bytes) -> None: ...
    def close(self) -> None: ...


OpenPart = Callable[[str, str | None], Sink]
"""From a part's field name and file name to where its bytes go."""


async def read_body(
    request: Request,
    open_part: OpenPart,
    *,
    raw_field: str,
    most_bytes: int,
    too_large: Callable[[], UserError],
    to_disk: bool = False,
) -> None:
    """Feed each part to its sink. A body that is not multipart is one part, named `raw_field`."""
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    multipart = kind.lower() == b"multipart/form-data"
    if multipart and not options.get(b"boundary"):
        raise UserError("The Content-Type has no boundary; let your HTTP client set that header.")
    try:
        sink = _Parts(options[b"boundary"], open_part) if multipart else open_part(raw_field, None)
        async for chunk in body_chunks(request, most_bytes, too_large):
            if to_disk:
                await to_thread.run_sync(sink.write, chunk)
            else:
                sink.write(chunk)
        sink.close()
    except FormParserError as error:
        raise UserError(f"The multipart body is malformed ({error}); send it again.") from None


def stated_length(request: Request) -> int:
    """The body's length as its header gives it, or 0 without one."""
    length = request.headers.get("content-length", "")
    return int(length) if length.isdecimal() else 0


async def body_chunks(
    request: Request, most_bytes: int, too_large: Callable[[], UserError]
) -> AsyncIterator[bytes]:
    """The body, within its limits. Waiting uses up patience, and bytes that come restore it."""
    if stated_length(request) > most_bytes:
        raise too_large()
    patience = most_patience = request.app.state.catalog.settings.client_timeout_seconds
    chunks, received = request.stream(), 0
    while True:
        began = time.monotonic()
        try:
            async with asyncio.timeout(patience):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise TooSlowError(
                f"The body stalled for {most_patience:g} s (GRADSIGHT_CLIENT_TIMEOUT_SECONDS), or "
                f"came at under {_SLOWEST_BYTES_A_SECOND:,} bytes a second; send it again."
            ) from None
        if chunk is None:
            return
        if (received := received + len(chunk)) > most_bytes:
            raise too_large()
        earned = len(chunk) / _SLOWEST_BYTES_A_SECOND - (time.monotonic() - began)
        patience = min(most_patience, patience + earned)
        yield chunk


class _Parts:
    def __init__(self, boundary: bytes, open_part: OpenPart) -> None:
        self._open_part = open_part
        self._header = self._value = self._disposition = b""
        self._sink: Sink  # The parser reports a part's headers before its data.
        self._ended = False
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_field,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": lambda data, start, end: self._sink.write(data[start:end]),
                "on_part_end": lambda: self._sink.close(),
                "on_end": self._on_end,
            },
        )

    def write(self, data: bytes) -> None:
        self._parser.write(data)

    def close(self) -> None:
        del self._parser  # Its callbacks refer back here, and that cycle would hold the upload.
        if not self._ended:
            raise UserError("The multipart body ends early; send it again.")

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = self._value
        self._header = self._value = b""

    def _on_headers_finished(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        texts = {key: value.decode(errors="replace") for key, value in options.items()}
        filename = texts.get(b"filename")
        # HTML's form encoding, which curl and most clients follow, writes a quotation mark as %22.
        if filename:
            filename = filename.replace("%22", '"')
        self._sink = self._open_part(texts.get(b"name", ""), filename)

    def _on_end(self) -> None:
        self._ended = True
