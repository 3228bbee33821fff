"""The application's errors, and how others become them. Each says its cause, and what to do."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from gradsight.explain.errors import NotApplicableError, SettingError
from gradsight.models.errors import ModelError
from gradsight.models.stores import StoreError

_Model = TypeVar("_Model", bound=BaseModel)
NOT_FINITE = "The model's output for this image is not finite."
SEE_THE_LOG = "(the log has the details)"
DISK_FULL = "The data folder's disk is full; free some space, or delete old evaluations."


class UserError(ValueError):
    """Input that cannot be used as it is. `status` is its HTTP status."""

    status = 422


class UnauthorizedError(UserError):
    """A request without a key that the server knows."""

    status = 401


class ForbiddenError(UserError):
    """A request that a server with no keys cannot trust."""

    status = 403


class NotFoundError(UserError):
    """A model or an evaluation that does not exist."""

    status = 404


class TooSlowError(UserError):
    """A request whose body stalls or trickles."""

    status = 408


class TooLargeError(UserError):
    """Input past a stated limit."""

    status = 413


class UnsupportedFormatError(UserError):
    """A file that is not in one of the formats that are read."""

    status = 415


class BusyError(UserError):
    """A full queue. The same request may succeed after `retry_after` seconds."""

    status = 503
    retry_after = 2


class UnavailableError(BusyError):
    """The data folder or the database cannot be used just now."""

    retry_after = 10


class BacklogError(BusyError):
    """One key has as many unfinished evaluations, or uploads, as it may."""

    status = 429
    retry_after = 30


class DiskFullError(UserError):
    """The data folder has no room for an upload."""

    status = 507


class ConflictError(UserError):
    """A request that the evaluation's state rules out."""

    status = 409


class DamagedError(ConflictError):
    """Files of an evaluation that were whole when it wrote them, and no longer are."""


class KeyTakenError(UserError):
    """An idempotency key that another request has used. A retry meets it after a reload."""

    def __init__(self, evaluation: str) -> None:
        super().__init__(
            f"This Idempotency-Key belongs to the evaluation {evaluation}, which has other images, "
            "options or weights; follow that one, or use a new key for a new evaluation."
        )
        self.evaluation = evaluation


class QueueInUseError(Exception):
    """Another application has the queue, and lets go of it when it has no more work."""


class DeviceError(Exception):
    """The device fails on every input, so no image is to blame."""


class AbandonedError(Exception):
    """Work that was stopped because nobody waits for it any more."""


USER_ERRORS = (UserError, SettingError, NotApplicableError, ModelError, StoreError)
"""Everything whose message is meant for the user, from all three packages."""


def describe(error: Exception) -> str:
    """One line that a user may see, also for an error that was not written for users."""
    if isinstance(error, USER_ERRORS):
        return str(error)
    return f"{in_one_line(error)} {SEE_THE_LOG}"


def in_one_line(error: BaseException) -> str:
    """A file is given by its name alone, since a server's paths are not its users' business."""
    text = str(error)
    if isinstance(error, OSError) and isinstance(error.filename, str | PurePath):
        text = f"{error.strerror}: {PurePath(error.filename).name}"
    first_line = text.partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}"


def disk_error(error: OSError) -> UserError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError(DISK_FULL)
    return UnavailableError(
        f"The data folder cannot be used ({error.strerror}); check GRADSIGHT_DATA_DIR and its "
        "permissions."
    )


@contextmanager
def disk_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk_error(error) from error


def validated(kind: type[_Model], given: Mapping[str, Any], *, prefix: str = "") -> _Model:
    """A checked request, or an error that names the field. In the terminal, `prefix` is `--`."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        field, *within = first["loc"]
        # Within a union, pydantic's place is the name of a type, which means nothing to a user.
        is_member = within and isinstance(given.get(str(field)), Mapping | list)
        place = f".{within[0]}" if is_member and "[" not in str(within[0]) else ""
        name = f"{prefix}{field}{place}"
        if first["type"] == "extra_forbidden":
            known = ", ".join(kind.model_fields)
            advice = f"use {known}" if known else "leave it out"
            raise UserError(f"Unknown option {name}; {advice}.") from None
        raise UserError(f"{name} is {repr(first['input'])[:100]}: {first['msg']}.") from None


def image_too_large(most: int) -> TooLargeError:
    return TooLargeError(
        f"The image is larger than {most:,} bytes; scale it down, or raise "
        "GRADSIGHT_MAX_IMAGE_BYTES (for volumes or bands, GRADSIGHT_MAX_VOLUME_BYTES)."
    )
