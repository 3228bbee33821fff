"""What the service has, and whether it is up."""

from collections.abc import Iterable
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from torch import nn

from gradsight.app.analyses import ANALYSES
from gradsight.app.analyses.scorer import check_benchmark
from gradsight.app.api.admission import Models
from gradsight.app.api.options import BINARY
from gradsight.app.api.routing import MODEL_NAME
from gradsight.app.errors import BusyError, UserError
from gradsight.app.options.fields import fields_of, file_mark, model_of
from gradsight.app.runs.analysis import PairAnalysis
from gradsight.app.runs.pairs import ModelPair
from gradsight.app.service.card import ModelCard
from gradsight.app.service.inspection import card, unusable_methods
from gradsight.app.service.served import ServedModel
from gradsight.explain import BENCHMARKS, METHODS
from gradsight.explain.methods.base import Sign

router = APIRouter(tags=["Catalog"])
health = APIRouter(tags=["Operation"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class ModelList(BaseModel):
    models: list[str]
    allowed_urls: list[str] = Field(
        default=[],
        description="The prefixes under which an evaluation may name URLs. Left out if none.",
        exclude_if=lambda prefixes: not prefixes,
    )


class NamedClass(BaseModel):
    index: int | None
    refusal: str | None = Field(description="Why the text means no one class, if it does not.")


class _Listed(BaseModel):
    name: str
    summary: str
    paper: str
    params: dict[str, Any] = Field(description="The JSON Schema of its parameters.")
    refusal: str | None = Field(
        default=None, description="With `model`: why it does not apply to that one."
    )


class Method(_Listed):
    signs: list[Sign]
    default_sign: Sign
    per_channel: bool = Field(description="Whether it has format=npy_channels.")
    passes: int = Field(
        description="Forward and backward passes a map, at its defaults and 224 px."
    )


class ListedBenchmark(_Listed):
    needs_boxes: bool


class ListedAnalysis(BaseModel):
    name: str
    summary: str
    options: dict[str, Any] = Field(description="The JSON Schema of its options.")
    files: list[str] = Field(description="What it ends with, beside its rows.")
    terms: dict[str, dict[str, str]] = Field(
        description="The meanings of names that no other list has, by the option that they are of."
    )
    refusal: str | None = Field(
        default=None, description="With `model`: why it cannot run on that one."
    )
    against: list[str] | None = Field(
        default=None,
        description="With `model`, for a comparison: the others that can be the old model.",
    )


class AnalysisList(BaseModel):
    analyses: list[ListedAnalysis]


class MethodList(BaseModel):
    methods: list[Method]


class BenchmarkList(BaseModel):
    benchmarks: list[ListedBenchmark]


@health.head("/healthz", include_in_schema=False)
@health.get("/healthz")
async def alive() -> Health:
    """200 while the process answers."""
    return Health()


@health.head("/readyz", include_in_schema=False)
@health.get("/readyz")
async def ready(catalog: Models) -> Health:
    """200 while the models are loaded and warm, and neither their thread nor device has failed."""
    if fault := catalog.fault():
        raise BusyError(fault)
    return Health()


@router.get("/v1/models")
async def list_models(catalog: Models) -> ModelList:
    names = [served.name for served in catalog]
    return ModelList(models=names, allowed_urls=catalog.settings.allowed_urls)


@router.get(f"/v1/models/{MODEL_NAME}")
def describe_model(name: str, catalog: Models) -> ModelCard:
    """503 while the model cannot run."""
    if fault := catalog.fault(name):
        raise BusyError(fault)
    return card(catalog.get(name))


@router.get(f"/v1/models/{MODEL_NAME}/class")
def find_class(name: str, text: str, catalog: Models) -> NamedClass:
    """The class that a text would mean as a `target`. It does not run the model."""
    labels = catalog.get(name).labels
    return NamedClass(index=labels.find(text), refusal=labels.refusal(text) or None)


@router.get("/v1/methods")
def list_methods(catalog: Models, model: str | None = None) -> MethodList:
    """With a `model`, each also says whether it suits that one. The first time runs the model."""
    refusals = unusable_methods(catalog.get(model)) if model else {}

    def method(name: str) -> Method:
        entry = METHODS[name]
        explainer = entry.create(network=nn.Identity(), activation_fn=nn.Identity())
        return Method(
            name=name,
            summary=entry.summary,
            paper=explainer.paper,
            params=entry.schema(),
            signs=list(explainer.signs),
            default_sign=explainer.default_sign,
            per_channel=explainer.per_channel,
            passes=explainer.passes((224, 224)),
            refusal=refusals.get(name),
        )

    return MethodList(methods=[method(name) for name in METHODS])


@router.get("/v1/analyses")
def list_analyses(catalog: Models, model: str | None = None) -> AnalysisList:
    """With a `model`, each also says whether that one suits it."""
    served = catalog.get(model) if model else None

    def analysis(name: str) -> ListedAnalysis:
        entry = ANALYSES[name]
        options = model_of(entry.cls.Options).model_json_schema()
        for key, field in fields_of(entry.cls.Options).items():
            if file_mark(field):
                options["properties"][key] |= BINARY
        files = [*entry.cls.files, *entry.cls.optional_files]
        listed = ListedAnalysis(
            name=name,
            summary=entry.summary,
            options=options,
            files=files,
            terms=entry.cls.terms(served),
        )
        if served is None:
            return listed
        try:
            entry.cls.check_model(served)
            if issubclass(entry.cls, PairAnalysis):
                listed.against = _comparable(served, catalog)
        except UserError as error:
            listed.refusal = str(error)
        return listed

    return AnalysisList(analyses=[analysis(name) for name in ANALYSES])


def _comparable(new: ServedModel, models: Iterable[ServedModel]) -> list[str]:
    """Name the other models that this one can be compared with, or raise if there is none."""
    names, reasons = [], []
    for old in models:
        if old.name != new.name:
            try:
                ModelPair(new, old)
                names.append(old.name)
            except UserError as error:
                reasons.append(f"{new.name} cannot be compared with {old.name}. {error}")
    if not names:
        alone = f"A comparison needs two models, and only {new.name} is served; serve both."
        raise UserError(reasons[0] if reasons else alone)
    return names


@router.get("/v1/benchmarks")
def list_benchmarks(catalog: Models, model: str | None = None) -> BenchmarkList:
    """With a `model`, each also says whether it suits that one."""
    served = catalog.get(model) if model else None

    def benchmark(name: str) -> ListedBenchmark:
        entry = BENCHMARKS[name]
        listed = ListedBenchmark(
            name=name,
            summary=entry.summary,
            paper=entry.cls.paper,
            params=entry.schema(),
            needs_boxes=entry.cls.needs_masks,
        )
        if served:
            try:
                check_benchmark(served, name)
            except UserError as error:
                listed.refusal = str(error)
        return listed

    return BenchmarkList(benchmarks=[benchmark(name) for name in BENCHMARKS])
