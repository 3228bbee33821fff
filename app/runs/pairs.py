"""Two models in one run, and how the classes of one are found in the other."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from gradsight.app.datasets import Annotations, Item, Listing
from gradsight.app.errors import UserError
from gradsight.app.service.served import ServedModel
from gradsight.models import Labels
from gradsight.models.errors import some
from gradsight.models.labels import fold
from gradsight.models.remarks import Remark

_REORDERED = (
    "The models have their classes in different orders, and those are matched by name. An index, "
    "as a label or a target, is the new model's."
)


@dataclass(frozen=True)
class JointClasses:
    """The classes of two models, matched by name. An image's label may be any of them."""

    #: The new model's classes in their own order, followed by those that only the old one has.
    labels: Labels
    of_new: Sequence[int]  #: For each of that model's outputs, its place in `labels`.
    of_old: Sequence[int]

    @classmethod
    def of(cls, new: Labels, old: Labels) -> Self:
        if new == old and old.aliases in ((), new.aliases):  # Indexing 1,000 names takes a while.
            return cls(new, range(len(new)), range(len(new)))
        matches = dict(_matches(new, old))
        names, aliases = list(new), [list(_aliases_of(new, n)) for n in range(len(new))]
        of_old = []
        for index, name in enumerate(old):
            if index not in matches:
                matches[index] = len(names)
                names.append(name)
                aliases.append([])
            of_old.append(matches[index])
            aliases[matches[index]] += [name, *_aliases_of(old, index)]
        return cls(Labels(names, aliases), range(len(new)), of_old)

    @property
    def only_old(self) -> list[str]:
        return list(self.labels[len(self.of_new) :])

    @property
    def only_new(self) -> list[str]:
        shared = set(self.of_old)
        return [self.labels[index] for index in self.of_new if index not in shared]

    @property
    def is_reordered(self) -> bool:
        return any(index != place < len(self.of_new) for index, place in enumerate(self.of_old))


@dataclass(frozen=True)
class PairedModel:
    """One of a pair, with the place of each of its classes among those of both."""

    served: ServedModel
    places: Sequence[int]

    @cached_property
    def _indices(self) -> dict[int, int]:
        return {place: index for index, place in enumerate(self.places)}

    def own_class(self, place: int) -> int | None:
        """Find one of the pair's classes among this model's outputs."""
        return self._indices.get(place)

    def own_classes(self, places: Sequence[int]) -> tuple[int, ...]:
        """Find those of these classes that this model has."""
        return tuple(self._indices[place] for place in places if place in self._indices)

    def own_item(self, item: Item) -> Item:
        """Label an image by this model's indices."""
        truths = self.own_classes(item.truths)
        return replace(item, truth=next(iter(truths), None), other_truths=truths[1:])


class ModelPair:
    """A new model and the old one that it is set against. They share a device's thread."""

    def __init__(self, new: ServedModel, old: ServedModel) -> None:
        if new.model.input.is_volume != old.model.input.is_volume:
            raise UserError(
                "One model takes volumes or clips, and the other flat images; compare two models "
                "that take the same files."
            )
        if new.model.task != old.model.task:
            raise UserError(
                f"The new model's task is {new.model.task}, and the old one's is {old.model.task}; "
                "compare two models of one task."
            )
        is_one_output = len(new.labels) == len(old.labels) == 1  # Its name then tells nothing.
        classes = JointClasses.of(new.labels, new.labels if is_one_output else old.labels)
        if new.true_classes and len(classes.only_old) == len(old.labels):
            raise UserError(
                "Classes are matched by name, and the models share none: the new one has "
                f"{some(map(repr, new.labels), 3)}, and the old one has "
                f"{some(map(repr, old.labels), 3)}. Name them alike, in their manifests or "
                "their lists of classes."
            )
        self.new, self.old = PairedModel(new, classes.of_new), PairedModel(old, classes.of_old)
        self.classes, self.labels = classes, classes.labels
        self.inputs = old.inputs | new.inputs  #: The further inputs of either.
        self.true_classes = self.labels if new.true_classes else None

    @property
    def remarks(self) -> list[Remark]:
        """Each model's warnings, and a note if their classes are in different orders."""
        new, old = self.new.served.warnings, self.old.served.warnings
        warnings = [text if text in old else f"The new model: {text}" for text in new]
        warnings += [f"The old model: {text}" for text in old if text not in new]
        notes = [_REORDERED] if self.classes.is_reordered else []
        return [*map(Remark.warning, warnings), *map(Remark.note, notes)]

    def annotated(self, listing: Listing, given: Annotations) -> tuple[list[Item], list[Remark]]:
        """Do as a model's `annotated` does, with the classes of both."""
        labelled = bool(self.new.served.true_classes)
        found, remarks = self.new.served.annotator(
            listing, given, self.labels, labelled=labelled, inputs=self.inputs
        )
        return found, [*self.remarks, *remarks]


def _matches(new: Labels, old: Labels) -> Iterator[tuple[int, int]]:
    """Pair old indices with new ones: by exact names, by folded ones, and then by aliases.

    Classes that share a name, as ImageNet's two cranes do, are paired in their order.
    """
    old_left, new_left = dict(enumerate(old)), dict(enumerate(new))
    for key in (str, fold):
        named = defaultdict(list)
        for index, name in new_left.items():
            named[key(name)].append(index)
        for index, name in list(old_left.items()):
            if candidates := named[key(name)]:
                match = candidates.pop(0)
                del old_left[index], new_left[match]
                yield index, match
    old_names = {index: _names_of(old, index) for index in old_left}
    new_names = {index: _names_of(new, index) for index in new_left}
    for index, names in old_names.items():
        # One's displayed name has to be among the other's, since classes may share an alias.
        alike = [
            other for other, others in new_names.items() if others[0] in names or names[0] in others
        ]
        if len(alike) == 1:
            del new_names[alike[0]]
            yield index, alike[0]


def _names_of(labels: Labels, index: int) -> list[str]:
    return [fold(name) for name in (labels[index], *_aliases_of(labels, index))]


def _aliases_of(labels: Labels, index: int) -> Sequence[str]:
    return labels.aliases[index] if labels.aliases else ()
