"""One of a server's models."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import httpx2

from gradsight.app.calls.backend import Observer, RunRequest, check_required
from gradsight.app.calls.remote.run import RemoteRun
from gradsight.app.calls.remote.service import Service
from gradsight.app.calls.remote.upload import Upload, as_fields, as_parts
from gradsight.app.datasets.holdout import HOLDOUT_FIELDS
from gradsight.app.errors import TooLargeError, UserError
from gradsight.app.imaging.arrays import ImageSource, as_quick_file
from gradsight.app.imaging.stacks import is_stack, stack_file
from gradsight.app.options.analyses import PredictOptions, Question
from gradsight.app.runs.progress import Progress
from gradsight.app.service.answers import Predictions, Saliency
from gradsight.app.service.card import ModelCard
from gradsight.app.settings import Settings, read_settings
from gradsight.models.inputs.further import FurtherInput
from gradsight.models.labels import Labels

log = logging.getLogger("gradsight")


class RemoteBackend:
    def __init__(self, service: Service, model: str | None) -> None:
        self._service, self._model = service, model

    @cached_property
    def _card(self) -> ModelCard:
        return ModelCard.model_validate(self._service.card(self._model))

    def card(self) -> ModelCard:
        return self._card

    def notes(self) -> Sequence[str]:
        return self._card.notes

    def warnings(self) -> Sequence[str]:
        return self._card.warnings

    def true_classes(self) -> Labels | None:
        card = self._card
        return Labels(card.labels, card.aliases) if card.task == "classification" else None

    def takes_volumes(self) -> bool:
        return self._card.input.is_volume

    def limits(self) -> Settings:
        return read_settings().for_input(self._card.input)

    def further_inputs(self) -> Mapping[str, FurtherInput]:
        return self._card.inputs

    def allowed_urls(self) -> Sequence[str]:
        return list(self._service.get("v1/models").get("allowed_urls", ()))

    def methods(self) -> Collection[str]:
        return [each["name"] for each in self._service.get("v1/methods")["methods"]]

    def predict(self, image: ImageSource, options: Mapping[str, Any]) -> Predictions:
        fields = as_fields(PredictOptions, options, model=self._model)
        return Predictions.from_dict(self._post("v1/predict", fields, image).json())

    def explain(self, image: ImageSource, question: Mapping[str, Any]) -> Saliency:
        fields = as_fields(Question, question, model=self._model, format="npz")
        return Saliency.from_npz(self._post("v1/saliency", fields, image).content)

    def _post(self, route: str, fields: Mapping[str, bytes], image: ImageSource) -> httpx2.Response:
        def send(file: bytes) -> httpx2.Response:
            return self._service.post(route, [*as_parts(fields), ("image", ("image", file))])

        if is_stack(image) and self.takes_volumes():
            return send(stack_file(image, self.limits().max_image_bytes))
        if self._service.is_local:  # Compressing would take longer than sending does.
            with suppress(TooLargeError):
                return send(as_quick_file(image, compress=False))
        return send(as_quick_file(image, compress=True))

    def _upload(self, request: RunRequest) -> Upload:
        upload = Upload.of(request, self._model)
        if not request.holdout:
            return upload
        images, annotations = request.holdout
        held = Upload.of(replace(request, images=images, annotations=annotations), self._model)
        labels = {HOLDOUT_FIELDS[k]: v for k, v in held.fields.items() if k in HOLDOUT_FIELDS}
        about_names = {k: v for k, v in held.fields.items() if k == "escaped_names"}
        files = [(HOLDOUT_FIELDS[field], item) for field, item in held.files]
        fields = {**upload.fields, **labels, **about_names}
        return Upload(fields, [*upload.files, *files], [*upload.remarks, *held.remarks])

    @contextmanager
    def run(self, request: RunRequest, observer: Observer) -> Iterator[RemoteRun]:
        if request.custom:
            raise UserError("custom explainers cannot go to a server; load them there as plugins.")
        identity = self._card.identity  # A wrong URL or key shows before the upload.
        if request.against:
            old = request.against.card()
            identity += old.identity
            request = replace(request, options={**request.options, "against": old.name})
        for warning in request.warnings:
            log.warning("%s", warning)
        with ExitStack() as stack:
            with observer.uploading():
                upload = self._upload(request)
                run = stack.enter_context(
                    RemoteRun.submitted(self._service, upload, identity, request)
                )
            try:
                check_required(request.required_methods, run.status["options"])
            except UserError:
                run.delete()
                raise
            observer.submitted(run.status["id"])
            observer.remarked(run.notes(), run.warnings())
            try:
                run.wait(lambda status: observer.advanced(Progress(**status["progress"])))
            except (KeyboardInterrupt, SystemExit):
                if not request.keep_in:  # No later call could find it, so it would run for nobody.
                    run.delete()
                raise
            finally:
                observer.ended()
            observer.remarked(run.notes(), run.warnings())
            if request.out:
                run.save_results(request.out)
            run.check_success()
            yield run
            if not request.stays_on_server:
                run.delete()
