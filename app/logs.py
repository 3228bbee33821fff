"""The log: a line an event on standard error. A server or worker writes it as JSON or as text."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import BufferingHandler
from typing import Any

from gradsight.app.errors import in_one_line
from gradsight.app.settings import LogFormat
from gradsight.app.terminal import escaped

DEBUG_HINT = "(set GRADSIGHT_DEBUG=1 for the traceback)"
REQUEST_ID: ContextVar[str | None] = ContextVar("request id", default=None)


@contextmanager
def terminal_log(*, tracebacks: bool) -> Iterator[None]:
    """The log of a command, until it ends or calls `start_logging`."""
    handler = _Terminal(tracebacks)
    logging.getLogger("gradsight").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("gradsight").removeHandler(handler)


@contextmanager
def log_after_loading(form: LogFormat) -> Iterator[None]:
    """Start the log once the block has succeeded, beginning with what the block logged.

    So a server that cannot start says why in one line, and one that can has its plans in the log.
    """
    own, held = logging.getLogger("gradsight"), BufferingHandler(sys.maxsize)
    level, handlers = own.level, own.handlers
    own.setLevel(logging.INFO)
    own.handlers, own.propagate = [held], False
    try:
        try:
            yield
        finally:
            own.setLevel(level)
            own.handlers, own.propagate = handlers, True
        start_logging(form)
    finally:
        for record in held.buffer:
            if own.isEnabledFor(record.levelno):
                own.handle(record)


def start_logging(form: LogFormat) -> None:
    """Take over the process's log, including that of the libraries that bring their own handler."""
    handler = logging.StreamHandler()
    as_text = form == "text" or (form == "auto" and sys.stderr.isatty())
    handler.setFormatter(_Text() if as_text else _Json())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    own = logging.getLogger("gradsight")
    own.setLevel(logging.INFO)
    own.handlers = [each for each in own.handlers if not isinstance(each, _Terminal)]
    for name in ("uvicorn", "dbos", "huggingface_hub"):
        logging.getLogger(name).handlers, logging.getLogger(name).propagate = [handler], False
    # Its lines hold the query, where a client may have put a secret. We log requests ourselves.
    access = logging.getLogger("uvicorn.access")
    access.handlers, access.propagate = [], False


class _Terminal(logging.Handler):
    def __init__(self, tracebacks: bool) -> None:
        super().__init__(logging.WARNING)
        self._tracebacks = tracebacks

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error is None or self._tracebacks:
            text = self.format(record)
        else:
            text = f"{record.getMessage()}: {in_one_line(error)} {DEBUG_HINT}"
        # A progress bar replaces `sys.stderr` while it shows, so look it up each time.
        print("gradsight:" if error else "warning:", escaped(text), file=sys.stderr)


class _Json(logging.Formatter):
    """A record's further fields are those of its `extra={"fields": ...}`."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": REQUEST_ID.get(),
            **getattr(record, "fields", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escaped(super().format(record))  # A traceback quotes users' text too.

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        """Users' text can neither forge a line nor steer the terminal."""
        message = record.message.strip().replace("\n", "\\n")
        request = f" [{found}]" if (found := REQUEST_ID.get()) else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {message}{request}"
