"""Which images a repair needs, so that it can be trained and its verdict means something."""

from collections.abc import Mapping, Sequence

from gradsight.app.analyses.findings.change import Change
from gradsight.app.analyses.repair.pairs import ANY_CLASS, favoured_by
from gradsight.app.analyses.repair.splits import FEWEST_HELD_OUT, FEWEST_TO_TRAIN, ImageFacts
from gradsight.app.datasets import Item
from gradsight.app.errors import UserError
from gradsight.app.service.served import ServedModel
from gradsight.models.errors import some


def check_counts(items: Sequence[Item]) -> None:
    """Refuse too few images, and a holdout that lacks the labels which the others have."""
    own, held = ([item for item in items if item.held_out == kind] for kind in (False, True))
    fewest = FEWEST_TO_TRAIN + FEWEST_HELD_OUT * (1 if held else 2)
    if len(own) < fewest:
        raise UserError(
            f"A repair needs at least {fewest} images, or about 35 if its classes are small, and "
            f"has {len(own)}; give more."
        )
    if 0 < len(held) < FEWEST_HELD_OUT:
        raise UserError(
            f"A holdout needs at least {FEWEST_HELD_OUT} images, and has {len(held)}; give more."
        )
    if held and any(item.truths for item in own) and not any(item.truths for item in held):
        raise UserError(
            "The holdout has no labels, so it could not show the accuracy; give its labels too, "
            "or name its folders after the model's classes."
        )


def unjudged_classes(items: Sequence[Item], served: ServedModel) -> list[str]:
    """Name the trained classes that a holdout lacks. With one class left, it could show nothing."""
    own, held = (
        {each for item in items if item.held_out == kind for each in item.truths}
        for kind in (False, True)
    )
    if not held or own <= held:
        return []
    lacking = some(f"“{served.labels[each]}”" for each in sorted(own - held))
    if len(held) == 1:
        raise UserError(
            f"The holdout has no image of {lacking}, so a model that gives one answer to every "
            "image would pass; add some."
        )
    return [f"The holdout has no image of {lacking}, so the repair is not judged there."]


def check_judges(
    served: ServedModel,
    changes: Mapping[str, Change],
    judges: Mapping[int, ImageFacts],
    items: Sequence[Item],
) -> None:
    """Refuse held-out images on which a model would pass though it had lost a class."""
    labelled = [facts for n, facts in judges.items() if items[n].truths]
    # An image with none of a multi-label model's labels is an example of their absence.
    counted = labelled if labelled and served.model.activation != "sigmoid" else judges.values()
    answers = {frozenset(each.classes) for each in counted}
    judged = frozenset[int]().union(*answers)
    advice = "add some" if labelled else "add some, or give the images' labels"
    for name, change in changes.items():
        if (favoured := favoured_by(change, served)) not in (ANY_CLASS, *judged):
            raise UserError(
                f"{name} is a cue of “{served.labels[favoured]}”, and too few images are of that "
                f"class to show that the model still knows it without the cue; {advice}."
            )
    if len(answers) == 1:
        raise UserError(
            "Too few images are of a second class to hold any out, so a model that gives one "
            f"answer to every image would pass; {advice}."
        )
