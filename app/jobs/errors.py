"""What can be wrong with an evaluation's surroundings."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from gradsight.app.errors import BusyError, UserError

DISK_FULL = "The data folder's disk is full; free some space, or delete old evaluations."


class UnavailableError(BusyError):
    """The data folder or the database cannot be used just now."""

    retry_after = 10


class BacklogError(BusyError):
    """One key has as many unfinished evaluations, or uploads, as it may."""

    status = 429
    retry_after = 30


class DiskFullError(UserError):
    status = 507


class ConflictError(UserError):
    """A request that the evaluation's state rules out."""

    status = 409


class TakenError(Exception):
    """The queue is in use by another application, which lets go of it when it has no more work."""


class DeviceError(Exception):
    """The device fails on any image, so its work belongs with another worker."""


@contextmanager
def explaining_the_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(DISK_FULL) from error
        raise UnavailableError(
            f"The data folder cannot be used ({error.strerror}); check GRADSIGHT_DATA_DIR and its "
            "permissions."
        ) from error
