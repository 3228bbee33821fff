"""A batch on this machine's own disk. HTTP never comes here: a request names no path."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gradsight.app.datasets import BatchLimits, Item, read_folder, unpack
from gradsight.app.errors import UserError
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import Settings


def evaluation_limits(settings: Settings) -> BatchLimits:
    hint = "split it, or raise GRADSIGHT_MAX_EVALUATION_IMAGES"
    return BatchLimits(
        settings.max_evaluation_images, settings.max_image_bytes, settings.max_unpacked_bytes, hint
    )


@contextmanager
def local_batch(
    served: ServedModel, source: Path, labels: Path | None = None, boxes: Path | None = None
) -> Iterator[tuple[list[Item], list[str]]]:
    """The images of a folder or an archive with their labels and boxes, and any warnings."""
    limits = evaluation_limits(served.settings)
    tables = _read(labels), _read(boxes)
    with TemporaryDirectory(prefix="gradsight-") as scratch:
        if source.is_file():
            items = unpack(source, Path(scratch), limits=limits)
        else:
            items = read_folder(source, max_images=limits.max_images)
        yield served.annotated(items, *tables)


def _read(path: Path | None) -> bytes | None:
    try:
        return None if path is None else path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
