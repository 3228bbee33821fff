"""Pairs the files of a format that has one for each image with the images."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from gradsight.app.datasets.context import Context
from gradsight.app.datasets.files import AnnotationFile
from gradsight.app.datasets.matching import NameIndex, group_by_image
from gradsight.app.datasets.names import may_be_in, quoted, some_named, splits_in
from gradsight.app.errors import UserError
from gradsight.app.imaging.formats import has_image_suffix

# `images/val/1.jpg` goes with `labels/val/1.txt`: these folders tell a file's kind, not its image.
MASK_FOLDER = re.compile(
    r"(.*[_ -])?(masks?|gt|ground[_ -]?truths?)|segmentations?|segmentationclass"
    r"|labels?|annotations?|labelsT[rs]",
    re.IGNORECASE,
)
MASK_AFFIX = re.compile(
    r"[_.-](mask([_-][0-9])?|seg|segmentation|gt|label)\Z|(?<![^/])mask[_-]", re.IGNORECASE
)
_KIND_FOLDER = re.compile(
    r"(jpeg|png|(train|val|valid|test)[_ -]?)?(images?|imgs?|photos|labels?|annotations?|masks?)"
    r"|imagesT[rs]"
    rf"|{MASK_FOLDER.pattern}",
    re.IGNORECASE,
)


def shared_folders(paths: Iterable[str]) -> list[str]:
    """Give the leading folders that all the paths have in common."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return [folders[0] for folders in takewhile(lambda folders: len(set(folders)) == 1, levels)]


def index_without_kinds(index: NameIndex) -> NameIndex:
    return NameIndex({n: _without_kinds(name) for n, name in index.names.items()})


def images_named_by(
    files: Sequence[AnnotationFile],
    index: NameIndex,
    stated: Callable[[AnnotationFile], str] = lambda file: "",
) -> dict[str, str]:
    """Give, by each file's name, its image's name as `index_without_kinds` would look it up.

    A file is named after its image. `stated` gives the image that it names inside, which counts
    only where its own name fits none: after renaming or copying, that one is often out of date.
    """
    originals = index.names
    index = index_without_kinds(index)
    paths = {
        file.name: _without_kinds(file.name[: len(file.name) - len(file.suffix)]) for file in files
    }
    shared = shared_folders(paths.values())

    def image_of(file: AnnotationFile) -> str:
        parts = paths[file.name].split("/")
        # The folders that all the files share may only wrap them.
        inner = [part for n, part in enumerate(parts) if n >= len(shared) or splits_in(part)]
        bare = [*(folder for folder in inner[:-1] if not splits_in(folder)), parts[-1]]
        names = ["/".join(each) for each in (parts, inner, bare)]
        names += [MASK_AFFIX.sub("", name) for name in names if has_image_suffix(file.name)]
        # Ids start again in each split, so `train_masks/1.png` is never about `test/1.jpg`.
        splits = splits_in(file.name.rpartition("/")[0])
        fitting = (
            name
            for name in names
            if any(may_be_in(splits, originals[n]) for n in index.find(name)[0])
        )
        return next(fitting, None) or stated(file) or names[0]

    return {file.name: image_of(file) for file in files}


def paired(
    files: Sequence[AnnotationFile],
    kind: str,
    context: Context,
    stated: Callable[[AnnotationFile], str] = lambda file: "",
    *,
    given: bool,
) -> dict[int, AnnotationFile]:
    """Give each image's file by its position. One `given` for one image needs no fitting name."""
    images = images_named_by(files, context.index, stated)
    if given and len(files) == len(context.index.names) == 1 and not stated(files[0]):
        groups = {position: list(files) for position in context.index.names}
        strays: list[AnnotationFile] = []
    else:
        groups, strays = group_by_image(
            files,
            lambda file: images[file.name],
            index_without_kinds(context.index),
            lambda file, problem: UserError(f"The {file.title} has no clear image: {problem}."),
        )
    if shared := [group for group in groups.values() if len(group) > 1]:
        first, second = shared[0][:2]
        raise UserError(
            f"Both {quoted(first.name)} and {quoted(second.name)} are about "
            f"{quoted(images[first.name])}; keep one file for each image."
        )
    pairs = {position: group[0] for position, group in groups.items()}
    example = quoted(next(iter(pairs.values())).name)
    context.note(
        f"Objects are from {kind} files such as {example}: "
        f"{len(pairs):,} of {len(files):,} files matched."
    )
    if strays:
        context.warn(f"Some {kind} files are about no image of the batch: {some_named(strays)}.")
    return pairs


def _without_kinds(path: str) -> str:
    """A folder such as `train_images` or `train_masks` leaves its split behind."""
    *folders, name = path.split("/")
    kept = (
        "".join(sorted(splits_in(each))) if _KIND_FOLDER.fullmatch(each) else each
        for each in folders
    )
    return "/".join([*filter(None, kept), name])
