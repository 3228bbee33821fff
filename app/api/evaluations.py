"""`/v1/evaluations`."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Annotated

from anyio import CancelScope, to_thread
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gradsight.app.api.admission import Admitted
from gradsight.app.api.options import Options, described
from gradsight.app.api.uploads import BATCH_WITH_BOXES, BatchUpload, receive_batch
from gradsight.app.errors import AbandonedError, NotFoundError, UserError
from gradsight.app.jobs.errors import ConflictError, explaining_the_disk
from gradsight.app.jobs.folder import EvaluationFolder
from gradsight.app.jobs.records import Outcome
from gradsight.app.jobs.service import Jobs
from gradsight.app.jobs.status import EvaluationStatus
from gradsight.app.jobs.store import not_found
from gradsight.app.jobs.submission import record_for
from gradsight.app.service.audit.conclusion import RECORD, REPORT
from gradsight.app.service.audit.planning import AuditRequest, plan_audit
from gradsight.app.service.audit.record import Record
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.evaluation import Evaluator, Plan
from gradsight.app.service.folders import evaluation_limits
from gradsight.app.service.results import as_csv
from gradsight.app.service.validation import validated

log = logging.getLogger("gradsight")
router = APIRouter(prefix="/v1/evaluations", tags=["Evaluations"])


class EvaluationOptions(Plan, Options):
    benchmarks: list[str] = Field(
        ["robustness"], description="Names from /v1/benchmarks. An audit may have `none`."
    )
    audit: bool = Field(
        False,
        description="Add controls and gates, and end with audit.json and report.html. "
        "Methods and benchmarks then default to the audit's own.",
    )


class Paging(BaseModel):
    model_config = ConfigDict(extra="forbid")

    limit: int = Field(20, ge=1, le=100)
    after: str | None = Field(
        None, pattern="^[0-9a-f]{32}$", description="The previous page's `next`."
    )


class EvaluationList(BaseModel):
    evaluations: list[EvaluationStatus]
    next: str | None = Field(description="Give it as `after` for the next page.")


async def _jobs(request: Request) -> Jobs:
    jobs: Jobs = request.app.state.jobs
    return jobs


Evaluations = Annotated[Jobs, Depends(_jobs)]
IdempotencyKey = Annotated[
    str | None,
    Header(min_length=1, max_length=255, description="A retry with it is the same evaluation."),
]


@router.post(
    "", status_code=202, openapi_extra=described(EvaluationOptions, BATCH_WITH_BOXES, "archive")
)
async def submit_evaluation(
    visit: Admitted, jobs: Evaluations, response: Response, idempotency_key: IdempotencyKey = None
) -> EvaluationStatus:
    """Score methods under benchmarks, in the background. After a 202 it survives any crash."""
    limits, stack = evaluation_limits(jobs.settings), ExitStack()
    await to_thread.run_sync(jobs.check)
    try:
        with explaining_the_disk():
            draft = await to_thread.run_sync(lambda: stack.enter_context(jobs.store.draft()))
            upload = await receive_batch(
                visit.request, EvaluationOptions, BATCH_WITH_BOXES, draft.images, limits
            )
            status = await visit.run(
                lambda gone: _store(visit.catalog, jobs, draft, upload, idempotency_key, gone)
            )
    finally:
        with CancelScope(shield=True):  # Removing a refused upload can take seconds.
            await to_thread.run_sync(stack.close)
    response.headers["Location"] = f"{visit.request.url.path}/{status.id}"
    return status


def _store(
    catalog: Catalog,
    jobs: Jobs,
    draft: EvaluationFolder,
    upload: BatchUpload[EvaluationOptions],
    key: str | None,
    abandoned: threading.Event,
) -> EvaluationStatus:
    served = catalog.get(upload.options.model)
    items, warnings = upload.items(served)
    asked = upload.options.model_dump(include=set(Plan.model_fields), exclude_unset=True)
    if audit := upload.options.audit:
        plan, left_out = plan_audit(served, validated(AuditRequest, asked), items)
    else:
        plan, left_out = validated(Plan, asked), []
    evaluator, warnings = Evaluator(served, plan), [*warnings, *left_out]
    draft.create(record_for(evaluator, items, warnings, with_digest=key is not None, audit=audit))
    draft.save_items(items)
    if abandoned.is_set() and key is None:  # Nobody would ever learn its id.
        raise AbandonedError
    folder = jobs.store.commit(draft, key)
    jobs.submitted()
    return jobs.status(folder)


@router.get("")
def list_evaluations(jobs: Evaluations, paging: Annotated[Paging, Query()]) -> EvaluationList:
    """Newest first."""
    with explaining_the_disk():
        ids = [name for name in jobs.store.ids() if paging.after is None or name < paging.after]
    page, statuses = ids[: paging.limit], []
    for evaluation in page:
        try:
            with _opened(jobs, evaluation) as folder:
                statuses.append(jobs.status(folder))
        except UserError as error:
            log.warning("Not listing %s: %s", evaluation, error)
    return EvaluationList(evaluations=statuses, next=page[-1] if len(ids) > len(page) else None)


@router.get("/{evaluation_id}")
def describe_evaluation(evaluation_id: str, jobs: Evaluations) -> EvaluationStatus:
    with _opened(jobs, evaluation_id) as folder:
        return jobs.status(folder)


class _JsonLines(StreamingResponse):
    media_type = "application/x-ndjson"


class _Csv(StreamingResponse):
    media_type = "text/csv"


@router.get("/{evaluation_id}/results.jsonl", response_class=_JsonLines, status_code=200)
def results_as_json_lines(evaluation_id: str, jobs: Evaluations) -> Response:
    """The rows so far, in the upload's order: one for each image, method and benchmark."""
    with _opened(jobs, evaluation_id) as folder:
        return _JsonLines(_in_blocks(row.model_dump_json() + "\n" for row in folder.rows()))


@router.get("/{evaluation_id}/results.csv", response_class=_Csv, status_code=200)
def results_as_csv(evaluation_id: str, jobs: Evaluations) -> Response:
    """The same rows, for a spreadsheet."""
    with _opened(jobs, evaluation_id) as folder:
        return _Csv(_in_blocks(as_csv(folder.rows())))


@router.get("/{evaluation_id}/audit.json", response_model=Record)
def audit_record(evaluation_id: str, jobs: Evaluations) -> Response:
    """An audit's verdicts, and all that is needed to run it again."""
    return Response(_audit_file(jobs, evaluation_id, RECORD), media_type="application/json")


@router.get("/{evaluation_id}/report.html", response_class=HTMLResponse)
def audit_report(evaluation_id: str, jobs: Evaluations) -> Response:
    """An audit's report, as one file that works offline."""
    return HTMLResponse(_audit_file(jobs, evaluation_id, REPORT))


@router.post("/{evaluation_id}/cancel")
def cancel_evaluation(evaluation_id: str, jobs: Evaluations) -> EvaluationStatus:
    """Stop it at its next pass. The rows so far are kept."""
    with _opened(jobs, evaluation_id) as folder:
        if (status := folder.end(Outcome(status="cancelled")).status) != "cancelled":
            raise ConflictError(f"The evaluation has already {status}; DELETE removes it.")
        return jobs.status(folder)


@router.delete("/{evaluation_id}", status_code=204)
def delete_evaluation(evaluation_id: str, jobs: Evaluations) -> None:
    """Stop it, and remove its images and results."""
    with _opened(jobs, evaluation_id) as folder:
        jobs.store.delete(folder)


@contextmanager
def _opened(jobs: Jobs, evaluation: str) -> Iterator[EvaluationFolder]:
    """It may be deleted at any moment, also by another process."""
    with explaining_the_disk():
        folder = jobs.store.get(evaluation)
        try:
            yield folder
        except (FileNotFoundError, ValidationError) as error:
            if not folder.exists:
                raise not_found(evaluation) from None
            raise ConflictError(
                "The evaluation's files are damaged; restore its folder, or DELETE it."
            ) from error


def _audit_file(jobs: Jobs, evaluation: str, name: str) -> bytes:
    with _opened(jobs, evaluation) as folder:
        if not folder.record.audit:
            raise NotFoundError(f"Only an audit has {name}; submit the images with audit=true.")
        if (outcome := folder.outcome()) is None:
            raise ConflictError(f"The audit has not finished; get {name} once it has succeeded.")
        if outcome.status != "succeeded":
            raise ConflictError(
                f"The audit's status is {outcome.status}, so it has no verdicts; submit it again."
            )
        return (folder.path / name).read_bytes()


def _in_blocks(lines: Iterable[str]) -> Iterator[str]:
    """Each piece of a streamed response costs a change of threads."""
    remaining = iter(lines)
    while block := "".join(islice(remaining, 500)):
        yield block
