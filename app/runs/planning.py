"""From a planned analysis and its batch to the record that a run starts with."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic_core import to_jsonable_python

from gradsight.app.datasets import Item
from gradsight.app.options.checking import as_stored
from gradsight.app.runs.analysis import Analysis
from gradsight.app.runs.places import urls_of
from gradsight.app.runs.records import Layout, RunRecord
from gradsight.app.runs.registry import ANALYSES
from gradsight.app.service.identity import digest
from gradsight.explain import BENCHMARKS, METHODS
from gradsight.explain.registry import Registration, Registry
from gradsight.models.code_digest import UserCode, described, is_users, syntax_of
from gradsight.models.remarks import Remark, texts


def record_for(
    analysis: Analysis, items: Sequence[Item], remarks: Sequence[Remark] = ()
) -> RunRecord:
    served, options = analysis.served, as_stored(analysis.Options, analysis.options)
    plan = to_jsonable_python(options, serialize_unknown=True)
    name = next(name for name in ANALYSES if ANALYSES[name].cls is type(analysis))
    named = {name, *_texts_in(plan)}
    return RunRecord(
        release=version("gradsight"),
        model=served.identity,
        against=analysis.against.identity if analysis.against else None,
        precision=served.settings.precision,
        analysis=name,
        plan=plan,
        layout=Layout(
            columns=analysis.Row.columns()
            + (analysis.Row.input_columns() if served.model.inputs else []),
            rows_per_image=analysis.rows_per_image,
            artefacts=analysis.Artefact is not None,
            attachments=analysis.has_attachments,
            stages=list(analysis.stages),
            files=list(analysis.files),
            optional_files=list(analysis.optional_files),
            in_rounds=analysis.schedule.next_round is not None,
        ),
        extensions={k: code for k, code in extensions().items() if k.partition(" ")[2] in named},
        max_image_bytes=served.settings.max_image_bytes,
        max_image_pixels=served.settings.max_image_pixels,
        total=len(items),
        warnings=[*texts(remarks, "warning"), *analysis.warnings],
        notes=texts(remarks, "note"),
    )


def extensions(*, read_anew: bool = False) -> dict[str, str]:
    """What plugins have registered in this process, as "method NAME", with its code's digest.

    The first digest is kept, since a file may be edited while this process still runs the old code.
    """
    registries: dict[str, Registry[Any]] = {
        "method": METHODS,
        "benchmark": BENCHMARKS,
        "analysis": ANALYSES,
    }
    code_of = _code_of if read_anew else _first_code_of
    return {
        f"{kind} {name}": code_of(registry[name])
        for kind, registry in registries.items()
        for name in registry
        if not registry[name].module.startswith("gradsight.")
    }


def _code_of(entry: Registration[Any]) -> str:
    """Whole files count, since any line of one may set a value that the class uses."""
    code = UserCode([entry.cls, *entry.preset.values()])
    modules = {entry.module}
    if is_users(entry.cls):
        modules.add(entry.cls.__module__)
    own = (getattr(sys.modules.get(module), "__file__", None) for module in modules)
    texts = sorted({syntax_of(file) for file in (*code.files, *own) if file})
    return digest([entry.cls.__qualname__, described(entry.preset), code.digest(), texts])[:16]


_first_code_of = cache(_code_of)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)


def images_digest(items: Iterable[Item], *, with_versions: bool = True) -> str:
    """Digest the images' names, annotations and contents. It reads every local file.

    For an image in a store, its version stands for its content, and may be left out.
    """
    whole = hashlib.sha256()
    for item in items:
        boxes = list(item.boxes)
        whole.update(digest([item.name, item.truth, boxes, item.drawn_on, item.error]).encode())
        if item.mask or item.other_truths:
            whole.update(digest([item.mask, item.other_truths]).encode())
        if item.inputs:
            whole.update(digest(dict(item.inputs)).encode())
        if item.label_volume:
            whole.update(digest(item.label_volume).encode())
        if item.held_out:
            whole.update(b"held out")
        if with_versions or not _is_stored(item):
            whole.update(_contents(item))
    return whole.hexdigest()


def stored_versions(items: Sequence[Item]) -> dict[int, str]:
    """Digest the version of each image that is in a store, by its position."""
    return {n: _contents(item).hex() for n, item in enumerate(items) if _is_stored(item)}


def _is_stored(item: Item) -> bool:
    return any(urls_of([item]))


def _contents(item: Item) -> bytes:
    digests = b""
    if item.error is None:
        with suppress(OSError):  # The image's row will say why.
            for source in (item.source, *item.views.values()):
                digests += source.digest()
    return digests
