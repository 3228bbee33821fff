"""The calls, which run here as `gradsight.app`'s functions and on a server as `Client`'s.

An analysis imports torch, so each call imports its own. A `Client` that predicts and explains
single images then starts without it.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self, Unpack

from gradsight.app.calls import remote
from gradsight.app.calls.arguments import read_options, with_keywords
from gradsight.app.calls.backend import Backend, Observer, RunRequest
from gradsight.app.calls.batches import draw_maps, requested
from gradsight.app.calls.listing import limits_for
from gradsight.app.datasets import Listing
from gradsight.app.datasets.volumes.stacking import stacked
from gradsight.app.errors import UserError
from gradsight.app.imaging.arrays import ImageSource
from gradsight.app.maps.results import MapCollector, Maps
from gradsight.app.options.analyses import PredictOptions, Question
from gradsight.app.options.calls import (
    AuditKeywords,
    CompareKeywords,
    DiscoverKeywords,
    EvaluateKeywords,
    ExplainManyKeywords,
    RepairKeywords,
    WhatIfKeywords,
)
from gradsight.app.service.answers import Predictions, Saliency
from gradsight.app.stores.single import fetched
from gradsight.models.mirror import copy_of

if TYPE_CHECKING:
    from gradsight.app.analyses.audit import Audit
    from gradsight.app.analyses.audit.record import AuditRecord
    from gradsight.app.analyses.compare import Comparison
    from gradsight.app.analyses.discover import Discovery
    from gradsight.app.analyses.repair import Repair
    from gradsight.app.analyses.scores import Evaluation
    from gradsight.app.analyses.whatif import WhatIf
    from gradsight.app.datasets.in_memory import Images
    from gradsight.app.service.factory import ModelSource
    from gradsight.explain import Explainer


class Calls(ABC):
    """`images` is a folder, an archive, or a list, a `Dataset` or a `DataLoader`.

    With `out`, a call writes the files of its command, and continues if it was interrupted.
    """

    observer = Observer()
    keep_in: Path | None = None  #: Where an interrupted run waits, if not in its `out`.

    @abstractmethod
    def backend(
        self, model: "ModelSource | None", replayed: "AuditRecord | None" = None
    ) -> Backend:
        """With no `model`, give that of the `replayed` audit, or else the default."""

    def backends(self, new: "ModelSource | None", old: "ModelSource") -> tuple[Backend, Backend]:
        return self.backend(new), self.backend(old)

    @with_keywords
    def predict(
        self,
        image: ImageSource | IO[bytes],
        model: "ModelSource | None" = None,
        **options: Unpack[PredictOptions],
    ) -> Predictions:
        """Give the model's answer for a path, a URL, a file or its bytes, a PIL image or an array.

        Example::

            best = predict("cat.jpg", "timm/resnet18.a1_in1k")[0]
            print(best.label, best.probability)
        """
        backend = self.backend(model)
        return backend.predict(
            fetched(image, backend.limits), read_options(PredictOptions, options)
        )

    @with_keywords
    def explain(
        self,
        image: ImageSource | IO[bytes],
        model: "ModelSource | None" = None,
        **question: Unpack[Question],
    ) -> Saliency:
        """Draw a photo's map. `.overlay` is the picture, and `.map` the numbers.

        Example::

            explain("cat.jpg", model, target="tabby", versus="lynx").overlay.save("why.png")
        """
        backend, options = self.backend(model), read_options(Question, question)
        limits = partial(limits_for, backend, tiles=bool(options.get("tiles")))
        return backend.explain(fetched(image, limits), options)

    @with_keywords
    def explain_many(
        self,
        images: "Images",
        model: "ModelSource | None" = None,
        **keywords: Unpack[ExplainManyKeywords],
    ) -> Maps:
        """Draw every image's map. With no `out`, the files last as long as you hold a map.

        Example::

            for each in explain_many("photos", model, target="truth", out="maps"):
                print(each.name, each.error or each.files)
        """
        maps, backend = MapCollector(keywords.get("out")), self.backend(model)
        found = draw_maps(backend, images, keywords, maps.folder, maps.add, self.observer)
        return maps.result(*found)

    @with_keywords
    def evaluate(
        self,
        images: "Images",
        model: "ModelSource | None" = None,
        **keywords: Unpack[EvaluateKeywords],
    ) -> "Evaluation":
        """Score each method's maps by each benchmark.

        Example::

            found = evaluate("photos", model, methods=["auto", "gradient"], benchmarks=["deletion"])
            print({each.method: each.mean for each in found.summary})
        """
        from gradsight.app.analyses.scores import Evaluation

        backend = self.backend(model)
        with (
            requested(backend, "scores", images, keywords, self.keep_in) as request,
            backend.run(request, self.observer) as results,
        ):
            return Evaluation.of(results, results.summary(), results.sha256())

    @with_keywords
    def audit(
        self,
        images: "Images",
        model: "ModelSource | None" = None,
        *,
        custom: "Mapping[str, Explainer] | None" = None,
        **keywords: Unpack[AuditKeywords],
    ) -> "Audit":
        """Give a verdict on each method, with a report.

        `custom` names your own explainers of `model.network`. They cannot go to a server, and a
        run that has any is not resumed.

        Example::

            found = audit("photos", model, require=["gradcam"], out="audit")
            assert found.gate.passed, found.gate.reasons
        """
        from gradsight.app.analyses.audit import Audit, AuditAnalysis, gate, replay
        from gradsight.app.analyses.scorer import ScoreRow
        from gradsight.app.calls.local import LocalResults

        given: dict[str, Any] = {k: v for k, v in keywords.items() if v is not None}
        required = gate.required_methods(given.pop("require", None))
        reads = [copy_of(given.pop("replay"))] if "replay" in given else []
        then = replay.read(reads[0], given) if reads else None
        backend = self.backend(model, then)
        if then:
            given |= replay.recorded_options(then, backend.methods())
        else:
            given = gate.naming_auto(required, given)
        with ExitStack() as stack:
            request = stack.enter_context(
                requested(
                    backend, "audit", images, given, self.keep_in, reads, lists_here=bool(then)
                )
            )
            request = replace(request, required_methods=required, custom=custom or {})
            if then:
                request = _as_recorded(request, then, stack, backend)
            results = stack.enter_context(backend.run(request, self.observer))
            if isinstance(results, LocalResults) and isinstance(results.analysis, AuditAnalysis):
                found = results.analysis.conclusion(results.run.stage_input())  # With its pictures.
            else:
                found = Audit.of(results)
            rows = list(map(ScoreRow.model_validate_json, results.rows()))
        return replace(
            found,
            rows=rows,
            gate=gate.decide(required, found.record) if required else None,
            differences=replay.differences(then, found.record) if then else None,
        )

    @with_keywords
    def discover(
        self,
        images: "Images",
        model: "ModelSource | None" = None,
        **keywords: Unpack[DiscoverKeywords],
    ) -> "Discovery":
        """Find what the model relies on in these images, and test each finding by intervention.

        Example::

            before = discover("photos", old_model)
            after = discover("photos", new_model, recheck=before, forbid=["c0-1"])
            assert after.gate.passed, after.gate.reasons
        """
        from gradsight.app.analyses.discover import Discovery

        backend = self.backend(model)
        with (
            requested(backend, "discover", images, keywords, self.keep_in) as request,
            backend.run(request, self.observer) as results,
        ):
            return Discovery.of(results)

    @with_keywords
    def what_if(
        self,
        images: "Images",
        model: "ModelSource | None" = None,
        **keywords: Unpack[WhatIfKeywords],
    ) -> "WhatIf":
        """Make one change to every image, and say what it does beyond a matched control.

        `transform` may be your own function from a PIL image to another. It cannot go to a
        server, and a run that has one is not resumed.

        Example::

            found = what_if("photos", model, paste="watermark.png", at=(0, 0.4, 1, 0.6))
            print(found.summary, found.pulled_toward[0].label)
        """
        from gradsight.app.analyses.whatif import WhatIf
        from gradsight.app.analyses.whatif.choice import check_one_change, function_in, is_code

        backend, transform = self.backend(model), keywords.get("transform")
        if is_code(transform) and isinstance(backend, remote.RemoteBackend):
            raise UserError("Your own transform cannot go to a server; run it here, or name one.")
        if is_code(transform) and isinstance(transform, str):
            keywords["transform"] = function_in(transform)
        with requested(backend, "whatif", images, keywords, self.keep_in) as request:
            check_one_change(request.options)
            with backend.run(request, self.observer) as results:
                found = WhatIf.of(results)
        if not found.record.tested:
            raise UserError(f"No image could be tested. {found.rows[0].error}")
        return found

    @with_keywords
    def repair(
        self,
        images: "Images",
        model: "ModelSource | None" = None,
        **keywords: Unpack[RepairKeywords],
    ) -> "Repair":
        """Train a copy of the model to ignore some findings, and judge it on held-out images.

        If that does not work there is no model: `repaired` is false, and `summary` says why.

        Example::

            done = repair("train", model, findings="discovery.json", remove=["c0-1"], out="fixed")
            assert done.repaired, done.summary
        """
        from gradsight.app.analyses.repair import Repair

        backend = self.backend(model)
        with (
            requested(backend, "repair", images, keywords, self.keep_in) as request,
            backend.run(request, self.observer) as results,
        ):
            return Repair.of(results, request.out.path if request.out else None)

    @with_keywords
    def compare(
        self,
        images: "Images",
        model: "ModelSource | None" = None,
        against: "ModelSource | None" = None,
        **keywords: Unpack[CompareKeywords],
    ) -> "Comparison":
        """Set a new `model` `against` an old one on the same images, and decide a gate.

        Example::

            found = compare("photos", new, old, findings="discovery.json", forbid=["c0-1"])
            assert found.gate.passed, found.gate.reasons
        """
        from gradsight.app.analyses.compare import Comparison

        if against is None:
            raise UserError("A comparison needs two models; give the old one as against.")
        new, old = self.backends(model, against)
        with (
            requested(new, "compare", images, keywords, self.keep_in, against=old) as request,
            new.run(request, self.observer) as results,
        ):
            return Comparison.of(results)


def _as_recorded(
    request: RunRequest, then: "AuditRecord", stack: ExitStack, backend: Backend
) -> RunRequest:
    """Take only the record's images, with the labels and boxes that they had."""
    from gradsight.app.analyses.audit import replay
    from gradsight.app.runs.local import unpacked_archive

    listing, settings = request.images, backend.limits()
    if isinstance(listing, Path):
        listing = stack.enter_context(unpacked_archive(listing, settings))
    images = listing.images
    if backend.takes_volumes():
        images = stacked(images, settings.max_image_bytes)
    recorded = Listing(replay.recorded_items(then, images))
    return replace(request, images=recorded, annotations=None)


class Client(Calls):
    """The calls of `gradsight.app`, with the same arguments and results, against a server.

    `model` is a served name, and may be left out where there is only one. `key` is
    `GRADSIGHT_API_KEY` unless given. While the server is busy or restarting, a request is repeated
    when its `Retry-After` allows, for `patience` seconds at most.

    A call on many images submits an evaluation and waits for it. That stays on the server, except
    that `explain_many` deletes its own once the maps are saved. If the call is interrupted, the
    evaluation is deleted, or with `out` it goes on for a repeated call to find.

    Example::

        with Client("http://gpu-box:8000") as client:
            client.explain("cat.jpg").overlay.save("cat.png")
    """

    def __init__(
        self, url: str, key: str | None = None, *, patience: float = remote.PATIENCE_SECONDS
    ) -> None:
        connection = ExitStack()
        self._service = connection.enter_context(remote.connect(url, key, patience))
        self._close = weakref.finalize(self, connection.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def models(self) -> list[str]:
        return list(self._service.get("v1/models")["models"])

    def backend(
        self, model: "ModelSource | None", replayed: "AuditRecord | None" = None
    ) -> remote.RemoteBackend:
        if not isinstance(model, str | None):
            raise UserError("On a server, model is one of the names that it serves.")
        if replayed and model is None and replayed.model.name in self.models():
            model = replayed.model.name
        return remote.RemoteBackend(self._service, model)
