"""WebDataset's labels: `KEY.cls` holds the index of the class of `KEY.jpg`.

Where there are no such files, `KEY.json` may have it under `label` or `cls`. A file's key is its
path up to the first dot of its name.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from gradsight.app.datasets.context import Context, IndexNote, reporting_on
from gradsight.app.datasets.files import AnnotationFile
from gradsight.app.datasets.labels import Truths
from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError
from gradsight.app.stores.sources import read_ahead
from gradsight.models.errors import LabelError
from gradsight.models.remarks import Remark
from gradsight.models.tables import decode, whole_number

_ANSWER = re.compile(r"pred|score|conf|prob|logit", re.IGNORECASE)
_NO_LABEL = -1  # As a test split's samples are marked.
_SAMPLE = 20


def read_class_files(files: Sequence[AnnotationFile], context: Context) -> Truths:
    read_ahead(file.content for file in files)
    images = _by_key(context)
    truths: Truths = {}
    matched = 0
    for file in files:
        positions = images.get(key_of(file.name)) or context.index.find(key_of(file.name))[0]
        if len({key_of(context.index.names[position]) for position in positions}) == 1:
            if (index := _class_in(file, context)) is not None:
                _assign(truths, positions, index, context)
            matched += 1
    if not matched:
        raise UserError(f"No .cls file, such as the {files[0].title}, is named after an image.")
    context.remarks.append(
        IndexNote.note(
            f"Labels are the indices in .cls files such as {quoted(files[0].name)}: "
            f"{matched:,} of {len(files):,} files matched."
        )
    )
    return truths


def read_json_labels(files: Sequence[AnnotationFile], context: Context) -> Truths:
    """Read the labels of images that have a JSON file each, unless those hold something else."""
    images = _by_key(context)
    own = [file for file in files if file.suffix == ".json" and key_of(file.name) in images]
    read_ahead(file.content for file in own[:_SAMPLE])
    if all(_label_in(file) is None for file in own[:_SAMPLE]):
        return {}
    read_ahead(file.content for file in own)
    truths: Truths = {}
    kind = Remark
    for file in own:
        if (label := _label_in(file)) is not None:
            try:
                _assign(truths, images[key_of(file.name)], context.classes.resolve(label), context)
            except LabelError as error:
                raise UserError(f"In the {file.title}: {error}") from None
            kind = IndexNote if isinstance(label, int) else kind
    context.remarks.append(kind.note(f"Labels are from files such as {quoted(own[0].name)}."))
    return truths


def _assign(truths: Truths, positions: Iterable[int], index: int, context: Context) -> None:
    for position in positions:
        if truths.setdefault(position, (index,)) != (index,):
            raise UserError(
                f"{quoted(context.index.names[position])} has two files that give different "
                "classes; give each sample a key of its own, and one label."
            )


def _label_in(file: AnnotationFile) -> int | str | None:
    """Find a sample's one label. Beside a score or a prediction, it may be a model's answer."""
    with suppress(ValueError, RecursionError):
        sample = json.loads(file.read())
        if isinstance(sample, dict) and not any(map(_ANSWER.search, sample)):
            label = sample.get("label", sample.get("cls"))
            return label if type(label) in (int, str) and label != _NO_LABEL else None
    return None


def _class_in(file: AnnotationFile, context: Context) -> int | None:
    with reporting_on(file.title):
        text = decode(file.read()).strip()
    if text == str(_NO_LABEL):
        return None
    index = whole_number(text)
    if index is None or index >= len(context.classes):
        raise UserError(
            f"The {file.title} holds {quoted(text)}; a .cls file has a class's index, from 0 to "
            f"{len(context.classes) - 1}."
        )
    return index


def _by_key(context: Context) -> dict[str, list[int]]:
    images = defaultdict(list)
    for position, name in context.index.names.items():
        images[key_of(name)].append(position)
    return images


def key_of(name: str) -> str:
    """Give what the files of one sample share in their names."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]
