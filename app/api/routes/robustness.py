"""`/v1/robustness`."""

import threading
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, get_type_hints

from fastapi import APIRouter
from pydantic import BaseModel, Field

from gradsight.app.analyses.scorer import ScoreRow
from gradsight.app.analyses.scores import Scores
from gradsight.app.api.admission import Admitted, check_budget
from gradsight.app.api.options import described
from gradsight.app.api.uploads import BATCH, BatchUpload, UploadOptions, receive_batch
from gradsight.app.datasets import BatchLimits
from gradsight.app.options.analyses import EraseOptions, MethodOptions, ScoresOptions, TargetOptions
from gradsight.app.options.checking import checked, part_of
from gradsight.app.options.fields import joined
from gradsight.app.runs.local import run_locally
from gradsight.app.service.catalog import Catalog
from gradsight.app.service.saliency import method_used
from gradsight.app.service.served import ServedModel
from gradsight.explain import Robustness
from gradsight.explain.settings import settings_of
from gradsight.models.remarks import texts

router = APIRouter(prefix="/v1", tags=["Batches"])
_SETTINGS = settings_of(Robustness)


class _OneMethod(TargetOptions, EraseOptions, MethodOptions, UploadOptions, total=False):
    pass


_FIELDS = {
    name: Annotated[
        get_type_hints(Robustness)[name],
        Field(s.default, description=s.about, json_schema_extra={**s.bounds}),
    ]
    for name, s in _SETTINGS.items()
}
_Form = joined("RobustnessOptions", _OneMethod, **_FIELDS)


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


@router.post("/robustness", openapi_extra=described(_Form, BATCH, "archive"))
async def score_robustness(admitted: Admitted) -> RobustnessAnswer:
    """How little each image's map changes under small noise. A bad image fails only its own row."""
    settings = admitted.catalog.upload_settings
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
        upload = await receive_batch(admitted.request, _Form, BATCH, Path(folder), limits)
        return await admitted.run(lambda abandoned: _score(admitted.catalog, upload, abandoned))


def _score(catalog: Catalog, upload: BatchUpload, abandoned: threading.Event) -> RobustnessAnswer:
    options: dict[str, Any] = checked(_Form, upload.given)
    served, asked = catalog.get(options["model"]), options["method"]
    settings = {name: options[name] for name in _SETTINGS}
    params = {"robustness": settings, asked: options["params"] or {}}
    analysis = Scores(
        served, part_of(ScoresOptions, options | {"methods": [asked], "params": params})
    )
    items, warnings = upload.items(served)
    advice = "send fewer images, lower the parameters, or use /v1/evaluations"
    check_budget(len(items) * analysis.passes, catalog.settings, advice)
    analysis.scorer.check(items)
    with run_locally(analysis, items, stopping=abandoned) as run:
        results, (scores,) = [_result(row, served) for row in run.rows()], run.summary()
    summary = RobustnessSummary(
        count=len(results),
        scored=scores.count,
        none_accepted=sum(result.accepted == 0 for result in results),
        **scores.model_dump(include={"failed", "mean", "ci95"}),
    )
    method, params = method_used(asked, analysis.scorer.explainers[asked])
    return RobustnessAnswer(
        model=served.name,
        sha256=served.model.sha256,
        method=method,
        params=params,
        settings=settings | {"seed": options["seed"]},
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
