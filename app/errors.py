"""The errors that a user can cause. Each message names the cause and the cure."""


class UserError(ValueError):
    """Input that cannot be used as it is. `status` is its HTTP status."""

    status = 422


class NotFoundError(UserError):
    """A model or an evaluation that does not exist."""

    status = 404


class TooLargeError(UserError):
    """Input past a stated limit."""

    status = 413


class UnsupportedFormatError(UserError):
    """A file that is not in one of the formats that are read."""

    status = 415
