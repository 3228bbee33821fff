"""`/v1/evaluations`."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, nullcontext
from itertools import chain
from typing import Annotated, Any, BinaryIO

from anyio import CancelScope, to_thread
from fastapi import APIRouter, Header, Path, Query, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, ConfigDict, Field

from gradsight.app.analyses import ANALYSES
from gradsight.app.analyses.audit.conclusion import RECORD, REPORT
from gradsight.app.analyses.audit.record import AuditRecord
from gradsight.app.api.admission import Uploading
from gradsight.app.api.downloads import Download, spooled, zipped
from gradsight.app.api.options import described
from gradsight.app.api.ownership import CallerJobs, OwnJobs
from gradsight.app.api.results import result_file_of, stored_item
from gradsight.app.api.routing import FILE_NAME
from gradsight.app.api.uploads import EVALUATION_BATCH, BatchUpload, UploadOptions, receive_batch
from gradsight.app.api.urls import UrlOptions
from gradsight.app.datasets import Item
from gradsight.app.datasets.archive import batch_limits
from gradsight.app.datasets.holdout import with_holdout
from gradsight.app.datasets.names import presentable
from gradsight.app.errors import (
    USER_ERRORS,
    AbandonedError,
    BusyError,
    ConflictError,
    KeyTakenError,
    NotFoundError,
    UserError,
    disk_errors_explained,
)
from gradsight.app.gallery.index import class_labels, opened_index
from gradsight.app.imaging.sources import FileSource
from gradsight.app.jobs.status import EvaluationStatus
from gradsight.app.options.analyses import ScoresOptions
from gradsight.app.options.checking import checked, part_of
from gradsight.app.options.fields import joined, option
from gradsight.app.runs.analysis import PairAnalysis, planned
from gradsight.app.runs.folder import RunFolder
from gradsight.app.runs.pairs import ModelPair
from gradsight.app.runs.places import require_allowed_items, urls_of
from gradsight.app.runs.planning import images_digest, record_for
from gradsight.app.runs.records import RunOutcome
from gradsight.app.runs.reuse import reused_items
from gradsight.app.service.served import ServedModel
from gradsight.models.remarks import Remark
from gradsight.models.stores import StoreError

router = APIRouter(prefix="/v1/evaluations", tags=["Evaluations"])


class _Submission(UploadOptions, UrlOptions, total=False):
    """The fields that are the evaluation's own. All others go to its analysis."""

    analysis: Annotated[str, option("scores", "A name from /v1/analyses, which has its options.")]
    audit: Annotated[bool, option(False, "The same as analysis=audit.")]
    name: Annotated[str | None, option(None, "To know it by, in lists."), Field(max_length=200)]
    source: Annotated[
        str | None,
        option(
            None,
            "In place of an upload: the id of one of your evaluations, whose images, labels and "
            "boxes are taken. Classes are matched by their names.",
        ),
    ]


def _form() -> type:
    """Declare the options of every analysis. The chosen one checks its own afterwards."""
    return joined(
        "Evaluation", _Submission, ScoresOptions, *(ANALYSES[n].cls.Options for n in ANALYSES)
    )


def _chosen_analysis(given: Mapping[str, Any]) -> str:
    form = part_of(_Submission, given)
    if form["audit"] and given.get("analysis", "audit") != "audit":
        raise UserError(f"audit=true contradicts analysis={form['analysis'][:100]}; leave one out.")
    return "audit" if form["audit"] else form["analysis"]


class Paging(BaseModel):
    model_config = ConfigDict(extra="forbid")

    limit: int = Field(20, ge=1, le=100)
    after: str | None = Field(
        None, pattern="^[0-9a-f]{32}$", description="The previous page's `next`."
    )


class Renaming(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(max_length=200, description="An empty one leaves it with no name.")


class EvaluationList(BaseModel):
    evaluations: list[EvaluationStatus]
    next: str | None = Field(description="Give it as `after` for the next page.")
    damaged: list[str] = Field(
        default=[],
        description="The ids of those among them that have no status. Restore or DELETE each.",
        exclude_if=lambda ids: not ids,
    )


IdempotencyKey = Annotated[
    str | None,
    Header(
        min_length=1,
        max_length=255,
        description="A retry with it is the same evaluation, for as long as that is kept. With "
        "other images, options or weights it gets 422, and `Location` names that evaluation.",
    ),
]
Prefer = Annotated[
    str,
    Header(description="With return=minimal, an option that holds a file is only true or false."),
]
ForExcel = Annotated[
    bool,
    Query(description="Adds a byte-order mark, by which Excel knows UTF-8."),
]


@router.post(
    "",
    status_code=202,
    openapi_extra=described(_form(), EVALUATION_BATCH, "archive"),
)
async def submit_evaluation(
    admitted: Uploading,
    own: OwnJobs,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> EvaluationStatus:
    """Run an analysis on a batch, in the background. After a 202 it survives any crash."""
    jobs = own.jobs
    limits, stack = batch_limits(jobs.settings), ExitStack()
    await to_thread.run_sync(jobs.check)
    try:
        with disk_errors_explained():
            if idempotency_key is None:  # A request with a key may be a retry, which adds nothing.
                await to_thread.run_sync(own.check_backlog)
            draft = await to_thread.run_sync(lambda: stack.enter_context(jobs.store.draft()))
            upload = await receive_batch(
                admitted.request,
                _form(),
                EVALUATION_BATCH,
                draft.images,
                limits,
                jobs.settings.allowed_urls,
            )

            def store(abandoned: threading.Event) -> EvaluationStatus:
                try:
                    with jobs.submitting(upload.given.get("model")) as served:
                        folder = _store(served, own, draft, upload, idempotency_key, abandoned)
                except USER_ERRORS as error:
                    # A model that has been replaced may refuse what the first try was accepted for.
                    earlier = idempotency_key and jobs.store.with_key(own.owner, idempotency_key)
                    if earlier and not isinstance(error, BusyError | StoreError):
                        raise KeyTakenError(earlier.id) from error
                    raise
                return jobs.status(folder)

            status = await admitted.run(store)
    finally:
        with CancelScope(shield=True):  # Removing a refused upload can take seconds.
            await to_thread.run_sync(stack.close)
    response.headers["Location"] = f"{admitted.request.url.path}/{status.id}"
    return status


def _store(
    served: ServedModel,
    own: CallerJobs,
    draft: RunFolder,
    upload: BatchUpload,
    key: str | None,
    abandoned: threading.Event,
) -> RunFolder:
    form = part_of(_Submission, upload.given)
    kind = ANALYSES[_chosen_analysis(upload.given)].cls
    asked = {name: value for name, value in upload.given.items() if name not in form}
    options: Mapping[str, Any] = checked(kind.Options, asked)
    if upload.holdout and not kind.takes_holdout:
        raise UserError("Only a repair takes a holdout; leave it out, or give analysis=repair.")
    old_name = options["against"] if issubclass(kind, PairAnalysis) else None
    with own.jobs.submitting(old_name) if old_name else nullcontext() as old:
        items, warnings = _items(ModelPair(served, old) if old else served, own, draft, upload)
        if upload.holdout:
            items, warnings = with_holdout((items, warnings), upload.holdout.items(served))
        require_allowed_items(items, served.settings.allowed_urls)
        record = record_for(planned(kind, served, options, items, old), items, warnings)
        name = form["name"] and presentable(form["name"])
        about = {"owner": own.owner, "name": name, "source": form["source"], "url": form["url"]}
        if any(urls_of(items)):
            about["images_digest"] = images_digest(items)
        draft.create(record.model_copy(update=about))
        draft.save_items(items)
        if abandoned.is_set() and key is None:  # The client has left, and can never learn the id.
            raise AbandonedError
        return own.jobs.store.commit(draft, key, own.jobs.settings.max_unfinished_evaluations)


def _items(
    served: ServedModel | ModelPair, own: CallerJobs, draft: RunFolder, upload: BatchUpload
) -> tuple[list[Item], list[Remark]]:
    if "source" not in upload.given:
        return upload.items(served)
    with own.opened(upload.given["source"]) as source:
        labels_then = _labels_of(source, own.jobs.catalog)
        reused, remarks = reused_items(source, draft.images, labels_then, served.labels)
    items, warnings = upload.with_images(reused).items(served)
    return items, [*remarks, *warnings]


def _labels_of(source: RunFolder, models: Iterable[ServedModel]) -> dict[int, str]:
    """Name an evaluation's classes from a model that has the same ones, or else from its rows."""
    known = {served.identity.labels_sha256: served.labels for served in models}
    new, *old = (known.get(model.labels_sha256) for model in source.record.models)
    if new and not old:
        return dict(enumerate(new))
    with opened_index(source) as index:  # A comparison's labels may be of either model.
        return class_labels(index) | dict(enumerate(new or ()))


@router.get("")
def list_evaluations(
    own: OwnJobs, paging: Annotated[Paging, Query()], prefer: Prefer = ""
) -> EvaluationList:
    """Those of your key's name, newest first."""
    page = EvaluationList(evaluations=[], next=None)
    for found in own.statuses(paging.after):
        if len(page.evaluations) == paging.limit:
            page.next = page.evaluations[-1].id
            break
        if isinstance(found, str):
            page.damaged.append(found)
        else:
            page.evaluations.append(_as_preferred(found, prefer))
    return page


@router.get("/{evaluation_id}")
def describe_evaluation(evaluation_id: str, own: OwnJobs, prefer: Prefer = "") -> EvaluationStatus:
    with own.opened(evaluation_id) as folder:
        return _as_preferred(own.jobs.status(folder), prefer)


def _as_preferred(status: EvaluationStatus, prefer: str) -> EvaluationStatus:
    return status.without_files() if "return=minimal" in prefer else status


@router.patch("/{evaluation_id}")
def rename_evaluation(evaluation_id: str, renaming: Renaming, own: OwnJobs) -> EvaluationStatus:
    with own.opened(evaluation_id) as folder:
        folder.rename(presentable(renaming.name).strip())
        return own.jobs.status(folder)


class _JsonLines(Download):
    media_type = "application/x-ndjson"


class _Csv(Download):
    media_type = "text/csv"


@router.get("/{evaluation_id}/results.jsonl", response_class=_JsonLines, status_code=200)
def results_as_json_lines(evaluation_id: str, own: OwnJobs) -> Response:
    """The rows so far, in the upload's order. Scores have one an image, method and benchmark."""
    with own.opened(evaluation_id) as folder:
        folder.check_rows()
        return _JsonLines(spooled(folder.rows()))


@router.get("/{evaluation_id}/results.csv", response_class=_Csv, status_code=200)
def results_as_csv(evaluation_id: str, own: OwnJobs, excel: ForExcel = False) -> Response:
    """The same rows, as a table."""
    with own.opened(evaluation_id) as folder:
        folder.check_rows()
        mark = ["\N{BYTE ORDER MARK}"] if excel else []
        return _Csv(spooled(map(str.encode, chain(mark, folder.csv()))))


class _Stored(Download):
    media_type = "application/octet-stream"  # Never a type that a browser would run.


@router.get("/{evaluation_id}/images/{position}", response_class=_Stored, status_code=200)
def uploaded_image(
    evaluation_id: str, position: Annotated[int, Path(ge=0)], own: OwnJobs
) -> Response:
    """The file that a row's `position` stands for, as it was uploaded."""
    with own.opened(evaluation_id) as folder:
        source = stored_item(folder, position, own.jobs.settings.allowed_urls).source
        if isinstance(source, FileSource):
            return _Stored(source.path.open("rb"))
    try:
        return _Stored(spooled(source.open()))
    except OSError as error:
        raise NotFoundError(f"That image cannot be fetched: {error.strerror}.") from None


@router.get("/{evaluation_id}/audit.json", response_model=AuditRecord)
def audit_record(evaluation_id: str, own: OwnJobs) -> Response:
    """An audit's verdicts, and all that is needed to run it again."""
    return Download(_result_file(own, evaluation_id, RECORD), media_type="application/json")


@router.get("/{evaluation_id}/report.html", response_class=HTMLResponse)
def audit_report(evaluation_id: str, own: OwnJobs) -> Response:
    """The report of an analysis that has one, as one file that works offline."""
    return Download(_result_file(own, evaluation_id, REPORT), media_type=HTMLResponse.media_type)


class _Zip(Download):
    media_type = "application/zip"


@router.get("/{evaluation_id}/files.zip", response_class=_Zip, status_code=200)
def all_result_files(evaluation_id: str, own: OwnJobs) -> Response:
    """All of the `files` in the status, such as a repaired model's, in one archive."""
    with own.opened(evaluation_id) as folder:
        return _Zip(zipped([result_file_of(folder, name) for name in folder.result_files()]))


@router.get(
    f"/{{evaluation_id}}/{FILE_NAME}",
    response_class=_Stored,
    status_code=200,
    responses={200: {"content": {"application/json": {}, "text/html": {}, "text/csv": {}}}},
)
def result_file(evaluation_id: str, file: str, own: OwnJobs) -> Response:
    """Any of the `files` in the status, once the evaluation has succeeded."""
    return _Stored(_result_file(own, evaluation_id, file))


@router.post("/{evaluation_id}/cancel")
def cancel_evaluation(evaluation_id: str, own: OwnJobs) -> EvaluationStatus:
    """Stop it at its next pass. The rows so far are kept."""
    with own.opened(evaluation_id) as folder:
        if (status := folder.end(RunOutcome(status="cancelled")).status) != "cancelled":
            raise ConflictError(
                f"The evaluation has already {status}, so there is nothing to cancel."
            )
        return own.jobs.status(folder)


@router.delete("/{evaluation_id}", status_code=204)
def delete_evaluation(evaluation_id: str, own: OwnJobs) -> None:
    """Stop it, and remove its images and results."""
    own.delete(evaluation_id)


def _result_file(own: CallerJobs, evaluation: str, name: str) -> BinaryIO:
    with own.opened(evaluation) as folder:
        return result_file_of(folder, name).open("rb")
