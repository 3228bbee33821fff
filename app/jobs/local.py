"""An evaluation in the calling thread, with no queue, that resumes where an earlier run stopped."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from gradsight.app.datasets import Item
from gradsight.app.jobs.fitting import fitted
from gradsight.app.jobs.folder import EvaluationFolder
from gradsight.app.jobs.measuring import Measurer
from gradsight.app.jobs.records import Record
from gradsight.app.jobs.spans import cut
from gradsight.app.jobs.versions import VERSION
from gradsight.app.service.identity import digest
from gradsight.app.service.served import ServedModel


def resumable_folder(parent: Path, record: Record) -> EvaluationFolder:
    """Named after the request, so that any change of model, images or options starts afresh."""
    limits = [record.max_image_bytes, record.max_image_pixels]
    name = digest([VERSION, record.request_sha256, record.precision, limits])[:16]
    folder = EvaluationFolder(parent / f".unfinished-{name}")
    folder.create(record)
    return folder


def run(folder: EvaluationFolder, served: ServedModel, items: Sequence[Item]) -> Iterator[int]:
    """Measure the images that have no rows yet, and after each chunk say how many are done."""
    measurer = Measurer(folder, fitted(served, folder, polite=False), threading.Event())
    while folder.unfinished and (missing := folder.missing()):
        chunk = cut(missing, measurer.chunk_size())[0]
        measurer.measure(chunk, items[chunk.start : chunk.stop])
        yield folder.done()
    measurer.finish()
