"""A caller's own evaluations. To the caller, those of another key's name do not exist."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from pydantic import ValidationError

from gradsight.app.api.middleware.access import Caller
from gradsight.app.errors import ConflictError, NotFoundError, UserError, disk_errors_explained
from gradsight.app.jobs.service import Jobs
from gradsight.app.jobs.status import EvaluationStatus
from gradsight.app.jobs.store import not_found
from gradsight.app.runs.folder import RunFolder

log = logging.getLogger("gradsight")


@dataclass(frozen=True)
class CallerJobs:
    jobs: Jobs
    owner: str
    alone: bool  #: Whether the server has no key of another name.

    @contextmanager
    def opened(self, evaluation: str) -> Iterator[RunFolder]:
        """The caller's evaluation, which any process may delete at any moment in the block.

        What was read of a deleted evaluation may be only a part, so that always gives 404.
        """
        with disk_errors_explained():
            folder = self.jobs.store.get(evaluation)
            try:
                if folder.record.owner != self.owner:
                    raise not_found(evaluation)
                yield folder
            except Exception as error:
                if not folder.exists:
                    raise not_found(evaluation) from None
                if isinstance(error, FileNotFoundError | ValidationError):
                    raise ConflictError(
                        "The evaluation's files are damaged; restore its folder, or delete it."
                    ) from error
                raise
            if not folder.exists:
                raise not_found(evaluation)

    def statuses(self, after: str | None) -> Iterator[EvaluationStatus | str]:
        """Newest first. One that is too damaged to have a status is given by its id."""
        with disk_errors_explained():
            ids = [name for name in self.jobs.store.ids() if after is None or name < after]
        for evaluation in ids:
            try:
                with self.opened(evaluation) as folder:
                    status = self.jobs.status(folder)
                yield status
            except NotFoundError:
                continue
            except UserError as error:
                log.warning("%s has no status: %s", evaluation, error)
                if isinstance(error, ConflictError) and self._is_surely_own(evaluation):
                    yield evaluation

    def delete(self, evaluation: str) -> None:
        """An evaluation whose record is damaged has no known owner, so its id is enough."""
        with suppress(ConflictError), self.opened(evaluation):
            pass
        with disk_errors_explained():
            self.jobs.store.delete(self.jobs.store.get(evaluation))

    def check_backlog(self) -> None:
        self.jobs.store.check_backlog(self.owner, self.jobs.settings.max_unfinished_evaluations)

    def _is_surely_own(self, evaluation: str) -> bool:
        """With no known owner, its id would let one name delete what another could restore."""
        try:
            return self.jobs.store.folder(evaluation).record.owner == self.owner
        except (ConflictError, OSError):
            return self.alone


async def _caller_jobs(request: Request, caller: Caller) -> CallerJobs:
    keys = request.app.state.keys
    return CallerJobs(request.app.state.jobs, caller, alone=keys is None or len(keys.names) == 1)


OwnJobs = Annotated[CallerJobs, Depends(_caller_jobs)]
