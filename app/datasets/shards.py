"""WebDataset's labels: `KEY.cls` holds the index of the class of `KEY.jpg`.

A file's key is its path up to the first dot of its name.
"""

from collections import defaultdict
from collections.abc import Sequence

from gradsight.app.datasets.context import Context, IndexNote, reporting_on
from gradsight.app.datasets.files import AnnotationFile
from gradsight.app.datasets.labels import Truths
from gradsight.app.datasets.names import quoted
from gradsight.app.errors import UserError
from gradsight.app.stores.sources import read_ahead
from gradsight.models.tables import decode, whole_number


def read_class_files(files: Sequence[AnnotationFile], context: Context) -> Truths:
    read_ahead(file.content for file in files)
    images = defaultdict(list)
    for position, name in context.index.names.items():
        images[key_of(name)].append(position)
    truths: Truths = {}
    matched = 0
    for file in files:
        positions = images.get(key_of(file.name)) or context.index.find(key_of(file.name))[0]
        if len({key_of(context.index.names[position]) for position in positions}) == 1:
            truths |= dict.fromkeys(positions, (_class_in(file, context),))
            matched += 1
    if not truths:
        raise UserError(f"No .cls file, such as the {files[0].title}, is named after an image.")
    context.remarks.append(
        IndexNote.note(
            f"Labels are the indices in .cls files such as {quoted(files[0].name)}: "
            f"{matched:,} of {len(files):,} files matched."
        )
    )
    return truths


def _class_in(file: AnnotationFile, context: Context) -> int:
    with reporting_on(file.title):
        text = decode(file.read()).strip()
    index = whole_number(text)
    if index is None or index >= len(context.classes):
        raise UserError(
            f"The {file.title} holds {quoted(text)}; a .cls file has a class's index, from 0 to "
            f"{len(context.classes) - 1}."
        )
    return index


def key_of(name: str) -> str:
    """Give what the files of one sample share in their names."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]
