"""The URLs that an evaluation names in place of uploads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from typing_extensions import TypedDict

from gradsight.app.allowed_urls import as_named
from gradsight.app.datasets import Annotations, BatchLimits, Listing
from gradsight.app.datasets.locations import list_location
from gradsight.app.datasets.roles import INPUT_ROLE
from gradsight.app.datasets.samples import ListingOptions
from gradsight.app.errors import UserError
from gradsight.app.options.fields import option
from gradsight.app.stores.permission import require_allowed
from gradsight.models.inputs.further import FurtherInput
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark
from gradsight.models.stores import redacted

_URL = "In place of uploaded images: a folder, a glob, Parquet or shards, under `allowed_urls`."


class UrlOptions(TypedDict, total=False):
    url: Annotated[str | None, option(None, _URL)]
    labels_url: Annotated[str | None, option(None, "In place of `labels`.")]
    boxes_url: Annotated[str | None, option(None, "In place of `boxes`.")]
    holdout_url: Annotated[str | None, option(None, "In place of `holdout`.")]
    holdout_labels_url: Annotated[str | None, option(None, "In place of `holdout_labels`.")]


@dataclass(frozen=True)
class BatchUrls:
    """Those of one batch. Whatever they lead to is checked against `prefixes` before it is read."""

    prefixes: Sequence[str] = ()
    images: str | None = None
    labels: str | None = None
    boxes: str | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], prefixes: Sequence[str], start: str = "") -> Self:
        """Check the fields whose names begin with `start`. This makes no connection."""
        fields = (f"{start}{name}" for name in ("url", "labels_url", "boxes_url"))
        urls = [as_named(given[name], prefixes) if given.get(name) else None for name in fields]
        for url in filter(None, urls):
            require_allowed(url, prefixes)
            if redacted(url) != url:
                raise UserError(
                    "The URL has a password or a query, which would be stored; leave that out. "
                    "The service reads with its own credentials."
                )
        return cls(prefixes, *urls)

    def annotations(self, uploaded: Annotations) -> Annotations:
        if (self.labels and uploaded.labels) or (self.boxes and uploaded.boxes):
            raise UserError("Give labels, and boxes, either as an upload or by URL, not both ways.")
        named = Annotations.at(self.labels, self.boxes, permit=self._permit)
        return replace(
            uploaded, labels=uploaded.labels or named.labels, boxes=uploaded.boxes or named.boxes
        )

    def listing(
        self,
        given: Annotations,
        limits: BatchLimits,
        classes: Labels | None,
        inputs: Mapping[str, FurtherInput],
    ) -> tuple[Listing, list[Remark]]:
        assert self.images is not None
        of_inputs = {k: v for k, v in given.columns.items() if k.startswith(INPUT_ROLE)}
        options = ListingOptions(limits, columns=of_inputs, permit=self._permit, inputs=inputs)
        if not given.labels:  # They would replace the images' own.
            options = replace(options, classes=classes, columns=given.columns)
        return list_location(self.images, options)

    def _permit(self, url: str) -> None:
        require_allowed(url, self.prefixes)
