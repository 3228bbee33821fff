"""The errors that a user can cause. Each message names the cause and the cure."""

from gradsight.explain.errors import NotApplicableError, SettingError
from gradsight.models.errors import ModelError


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


class AbandonedError(Exception):
    """Work that was stopped because nobody waits for it any more."""


USER_ERRORS = (UserError, SettingError, NotApplicableError, ModelError)
"""Everything whose message is meant for the user, from all three packages."""
