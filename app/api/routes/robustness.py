"""`/v1/robustness`."""

import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_type_hints

from fastapi import APIRouter
from pydantic import BaseModel, Field, create_model

from gradsight.app.analyses.scores import ScoreRow, Scores, ScoresOptions
from gradsight.app.api.admission import Admitted, check_budget
from gradsight.app.api.options import EraseOptions, described
from gradsight.app.api.uploads import BATCH, BatchOptions, BatchUpload, receive_batch
from gradsight.app.datasets import BatchLimits
from gradsight.app.runs.local import run_locally
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.questions import Question, Seed, TaskQuestion
from gradsight.app.service.saliency import method_used
from gradsight.app.service.served import ServedModel
from gradsight.explain import Robustness
from gradsight.explain.methods.base import Sign
from gradsight.explain.settings import settings_of
from gradsight.models.remarks import texts

router = APIRouter(prefix="/v1", tags=["Batches"])
_SETTINGS = settings_of(Robustness)


class _BatchOptions(TaskQuestion, EraseOptions, BatchOptions):
    method: str = Field("auto", description=Question.model_fields["method"].description)
    params: dict[str, Any] = Field({}, description=Question.model_fields["params"].description)
    target: str | None = Field(None, description=ScoresOptions.model_fields["target"].description)
    sign: Sign | None = None
    seed: Seed = 0


_FIELDS: dict[str, Any] = {
    name: (
        get_type_hints(Robustness)[name],
        Field(s.default, description=s.about, json_schema_extra={**s.bounds}),
    )
    for name, s in _SETTINGS.items()
}
RobustnessOptions = create_model("RobustnessOptions", __base__=_BatchOptions, **_FIELDS)


class Class(BaseModel):
    index: int
    label: str


class ImageRobustness(BaseModel):
    name: str
    target: Class | None
    truth: Class | None
    score: float | None = Field(description="exp(-max_sensitivity): 1 if the map does not move.")
    max_sensitivity: float | None
    accepted: int | None = Field(description="Perturbations that stayed within the threshold.")
    warnings: list[str]
    error: str | None = Field(description="Why there is no score.")


class RobustnessSummary(BaseModel):
    count: int = Field(description="All the images, failed ones included.")
    scored: int = Field(description="Images with a score, which an evaluation calls `count`.")
    failed: int
    none_accepted: int = Field(description="Images with no perturbation within the threshold.")
    mean: float | None
    ci95: tuple[float, float] | None


class RobustnessAnswer(BaseModel):
    model: str
    sha256: str = Field(description="Of the model's weights.")
    method: str = Field(description="For `auto`, the method that it picked.")
    params: dict[str, Any]
    settings: dict[str, Any]
    results: list[ImageRobustness]
    summary: RobustnessSummary
    warnings: list[str]
    notes: list[str] = Field([], description="How the labels were read.")


@router.post("/robustness", openapi_extra=described(RobustnessOptions, BATCH, "archive"))
async def score_robustness(admitted: Admitted) -> RobustnessAnswer:
    """How little each image's map changes under small noise. A bad image fails only its own row."""
    settings = admitted.catalog.settings
    limits = BatchLimits(
        settings.max_robustness_images,
        settings.max_image_bytes,
        min(
            settings.max_unpacked_bytes,
            2 * settings.max_robustness_images * settings.max_image_bytes,
        ),
        "send them to /v1/evaluations, or raise GRADSIGHT_MAX_ROBUSTNESS_IMAGES",
    )
    with TemporaryDirectory(prefix="gradsight-") as folder:
        upload = await receive_batch(
            admitted.request, RobustnessOptions, BATCH, Path(folder), limits
        )
        return await admitted.run(lambda abandoned: _score(admitted.catalog, upload, abandoned))


def _score(
    catalog: Catalog, upload: BatchUpload[_BatchOptions], abandoned: threading.Event
) -> RobustnessAnswer:
    options = upload.options
    served = catalog.get(options.model)
    settings = options.model_dump(include=set(_SETTINGS))
    asked = ScoresOptions(
        methods=[options.method],
        params={"robustness": settings, options.method: options.params},
        **options.model_dump(include={"target", "sign", "seed", *TaskQuestion.model_fields}),
    )
    analysis = Scores(served, asked)
    analysis.erasure = options.erasure()
    items, warnings = upload.items(served)
    advice = "send fewer images, lower the parameters, or use /v1/evaluations"
    check_budget(len(items) * analysis.passes, catalog.settings, advice)
    analysis.check(items)
    with run_locally(analysis, items, stopping=abandoned) as run:
        results, (scores,) = [_result(row, served) for row in run.rows()], run.summary()
    summary = RobustnessSummary(
        count=len(results),
        scored=scores.count,
        none_accepted=sum(result.accepted == 0 for result in results),
        **scores.model_dump(include={"failed", "mean", "ci95"}),
    )
    method, params = method_used(options.method, analysis.explainers[options.method])
    return RobustnessAnswer(
        model=served.name,
        sha256=served.model.sha256,
        method=method,
        params=params,
        settings=settings | {"seed": options.seed},
        results=results,
        summary=summary,
        warnings=texts(warnings, "warning"),
        notes=texts(warnings, "note"),
    )


def _result(row: ScoreRow, served: ServedModel) -> ImageRobustness:
    def named(index: int | None) -> Class | None:
        return (
            None
            if index is None
            else Class(index=index, label=served.model.task_handler.label(index))
        )

    return ImageRobustness(
        name=row.name,
        target=named(row.target),
        truth=named(row.truth),
        score=row.score,
        max_sensitivity=row.details.get("max_sensitivity"),
        accepted=row.details.get("accepted"),
        warnings=row.warnings,
        error=row.error,
    )
