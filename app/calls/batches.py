"""From a call's images and keywords to a run on a backend.

What needs torch is imported where it is used, for the sake of `Client`'s start.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradsight.app.calls.arguments import files_named, read_options
from gradsight.app.calls.backend import Backend, Observer, RunRequest
from gradsight.app.calls.listing import left_to_server, listed
from gradsight.app.datasets import AnnotationFile, Annotations, Item, Listing, without_masks
from gradsight.app.datasets.files import MAX_TOTAL_BYTES
from gradsight.app.datasets.volumes.labelling import volumes_among
from gradsight.app.errors import UserError
from gradsight.app.maps.index import MapRow, question_cells
from gradsight.app.maps.saving import save_maps, unpacked
from gradsight.app.options.analyses import AUTO, MapsOptions, Question, ScoresOptions
from gradsight.app.options.calls import BatchKeywords, ExplainManyKeywords, HoldoutKeywords
from gradsight.app.options.checking import checked, given_of, part_of
from gradsight.app.options.fields import joined
from gradsight.app.runs.output import OutputFolder
from gradsight.app.runs.signals import clean_stop
from gradsight.app.runs.stored_output import output_folder

if TYPE_CHECKING:
    from gradsight.app.datasets.in_memory import Images
    from gradsight.app.runs.analysis import Analysis

# The registry imports torch, which a client that only saves a server's maps does without.
_MAPS = "maps"


def declaration_of(analysis: str) -> type:
    """An analysis that only a server's plugin has is sent the options of `scores`."""
    if analysis == _MAPS:
        return MapsOptions
    kind = _registered(analysis)
    return kind.Options if kind else ScoresOptions


def _takes_holdout(analysis: str) -> bool:
    kind = None if analysis == _MAPS else _registered(analysis)
    return kind is not None and kind.takes_holdout


def _registered(analysis: str) -> "type[Analysis] | None":
    from gradsight.app.analyses import ANALYSES

    return ANALYSES[analysis].cls if analysis in ANALYSES else None


@contextmanager
def requested(
    backend: Backend,
    analysis: str,
    images: "Images | Listing",
    keywords: Mapping[str, Any],
    keep_in: Path | None = None,
    reads: Sequence[Path] = (),
    against: Backend | None = None,
    *,
    lists_here: bool = False,
) -> Iterator[RunRequest]:
    """Check a call's keywords, and list its images, which can be read until the block ends.

    An interrupted run waits in `keep_in`, or else in `out`. No result replaces a file that the
    keywords name, or one of `reads`. A URL that a server allows is left to that server, unless
    the caller needs the listing and so `lists_here`.
    """
    declaration = declaration_of(analysis)
    more = (BatchKeywords, HoldoutKeywords) if _takes_holdout(analysis) else (BatchKeywords,)
    given = read_options(joined(analysis, declaration, *more), keywords)
    if "holdout_labels" in given and "holdout" not in given:
        raise UserError("--holdout-labels is for the images of --holdout; give those too.")
    urls = {} if lists_here else left_to_server(backend, given | {"images": images})
    given = {name: value for name, value in given.items() if name not in urls}
    if "images" in urls:
        images = Listing([])
    if "holdout" in urls:
        given["holdout"] = Listing([])
    annotations = Annotations.at(given.get("labels"), given.get("boxes"), given.get("columns"))
    if "inputs" in given:
        annotations = replace(
            annotations, inputs=[AnnotationFile("inputs", given["inputs"], MAX_TOTAL_BYTES)]
        )
    out = None
    if given.get("out"):
        reads = [*reads, *files_named(declaration, keywords)]
        out = output_folder(given["out"], given.get("overwrite", False), reads)
    with clean_stop(), ExitStack() as stack:
        listing, annotations, warnings = stack.enter_context(
            listed(backend, images, annotations, against, tiles=bool(given.get("tiles")))
        )
        holdout = None
        if "holdout" in given:
            of_held = Annotations.at(given.get("holdout_labels"), None, given.get("columns"))
            held, of_held, about_held = stack.enter_context(
                listed(backend, given["holdout"], of_held, against)
            )
            holdout = held, of_held
            warnings = [*warnings, *about_held]
        yield RunRequest(
            analysis=analysis,
            declaration=declaration,
            options=given_of(declaration, given),
            images=listing,
            annotations=annotations,
            out=out,
            keep_in=keep_in or (out.path if out else None),
            warnings=warnings,
            name=given.get("name"),
            against=against,
            holdout=holdout,
            urls=urls,
        )


def draw_maps(
    backend: Backend,
    images: "Images | Listing",
    keywords: Mapping[str, Any],
    folder: Path,
    on_map: Callable[[MapRow, list[Path]], object],
    observer: Observer,
    *,
    annotate: bool = True,
) -> tuple[Path, list[str], list[str]]:
    """Save each image's map in `folder`. Gives their index, and the run's warnings and notes."""
    checked(ExplainManyKeywords, {k: v for k, v in keywords.items() if v is not None})
    with requested(backend, _MAPS, images, _by_one_method(keywords)) as request:
        out = replace(request.out, path=folder) if request.out else OutputFolder(folder)
        question = part_of(Question, {**request.options, "params": keywords.get("params")})
        request = replace(request, out=None, stays_on_server=False)
        items: list[Item] = []
        if not annotate:
            request = replace(request, annotations=None)
        listing = None if request.urls else request.images
        if isinstance(listing, Listing) and backend.takes_volumes():
            most = backend.limits().max_image_bytes
            items = volumes_among(listing.images, backend.true_classes(), most)[0]
            request = replace(request, images=replace(listing, images=items))
        elif isinstance(listing, Listing):
            items = (without_masks(listing, backend.true_classes()) if annotate else listing).images
        with backend.run(request, observer) as results:
            index = save_maps(unpacked(results), out, items, question_cells(question), on_map)
            return index, results.warnings(), results.notes()


def _by_one_method(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the `method` and `params` of a question into the options of `maps`."""
    options = dict(keywords)
    method, params = options.pop("method", None), options.pop("params", None)
    if method is not None:  # Otherwise a resumed run keeps its own.
        options["methods"] = [method]
    if params:
        options["params"] = {method or AUTO: params}
    return options
