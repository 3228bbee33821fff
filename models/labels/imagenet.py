"""Readable names for ImageNet's classes, from the WordNet tables that timm ships."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from gradsight.models.labels import Labels, fold

if TYPE_CHECKING:
    from timm.data.imagenet_info import ImageNetInfo

CLASSES = 1000

_SYNSET = re.compile(r"(n[0-9]{8})(?:[\s,;].*)?")
# Qualifiers for the ImageNet-1k classes that share a name. Other classes with the same name show
# their synset id.
_QUALIFIERS = {
    "n02012849": "bird",
    "n03126707": "machine",
    "n02113186": "dog",
    "n02963159": "sweater",
    "n03710637": "tights",
    "n03710721": "tank suit",
}


@cache
def imagenet_labels(subset: str = "imagenet-1k") -> Labels:
    """The classes of ImageNet-1k, or of one of the larger sets that timm knows."""
    return _from_synsets(_tables(subset).label_names())


def readable_labels(names: Sequence[str]) -> Labels:
    """`names` as labels. ImageNet's synset ids and lists of synonyms become short names."""
    given = Labels(names)
    synsets = [match[1] for name in given if (match := _SYNSET.fullmatch(name))]
    if len(synsets) == len(given) > 0:
        try:
            return _from_synsets(synsets, given)
        except KeyError:
            return given
    if len(given) == CLASSES and list(given) == _tables().label_descriptions():
        return imagenet_labels()
    return given


@cache
def _tables(subset: str = "imagenet-1k") -> "ImageNetInfo":
    from timm.data.imagenet_info import ImageNetInfo

    return ImageNetInfo(subset)


def _from_synsets(synsets: Sequence[str], spellings: Sequence[str] = ()) -> Labels:
    lemmas = [_tables().label_name_to_description(synset) for synset in synsets]
    short = [lemma.split(",")[0] for lemma in lemmas]
    uses = Counter(map(fold, short))
    names = [
        name if uses[fold(name)] == 1 else f"{name} ({_QUALIFIERS.get(synset, synset)})"
        for name, synset in zip(short, synsets, strict=True)
    ]
    aliases = [
        [synset, spelling, lemma, *lemma.split(",")]
        for synset, spelling, lemma in zip(synsets, spellings or synsets, lemmas, strict=True)
    ]
    return Labels(names, aliases)
