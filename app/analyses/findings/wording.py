"""A finding as one plain sentence."""

from collections import Counter
from dataclasses import dataclass

from gradsight.app.analyses.findings.record import Accuracies, Finding, Verdict

OPENINGS: dict[Verdict, str] = {
    "relied_on": "The model relies on",
    "no_effect": "The model does not rely on",
    "unconfirmed": "These images cannot tell whether the model relies on",
}


@dataclass(frozen=True)
class Wording:
    subject: str  #: What the model may rely on, such as "the image's border".
    condition: str  #: The change, such as "with another class's border".
    control: str  #: Its control, such as "with a border from its own class".


def sentence(finding: Finding, wording: Wording, figures: str | None = None) -> str:
    """State the verdict, and then `figures`, which by default are the accuracy and the flips."""
    opening = OPENINGS[finding.verdict]
    if not finding.tested:
        return f"{opening} {wording.subject}: none of them could be tested."
    return f"{opening} {wording.subject}: {wording.condition}, {figures or cost(finding, wording)}."


def cost(finding: Finding, wording: Wording) -> str:
    """Say what the change does to the accuracy, and how many images it flips."""
    flips = _flips(finding)
    if finding.accuracy is None:
        return flips
    accuracy = finding.accuracy
    before, control, after = (
        f"{each:.0%}" for each in (accuracy.before, accuracy.control, accuracy.after)
    )
    direction = "falls" if accuracy.after < accuracy.before else "rises"
    if finding.verdict == "no_effect":
        direction = "goes"
    moves = f"stays at {before}" if before == after else f"{direction} from {before} to {after}"
    aside = "" if control == before else f" ({control} {wording.control})"
    return f"its accuracy {moves}{aside}, and {flips}"


def cost_against(now: Finding, flips: int, tested: int, accuracy: Accuracies | None) -> str:
    """Say what the change does to a model's answers, beside these figures of an earlier model."""
    figures = (
        f"{now.flips:,} of {now.tested:,} images flip{'s' if now.flips == 1 else ''}, "
        f"where {flips:,} of {tested:,} did before"
    )
    if now.accuracy and accuracy:
        figures += (
            f", and its accuracy is {now.accuracy.after:.0%}, where it was {accuracy.after:.0%}"
        )
    return figures


def _flips(finding: Finding) -> str:
    images = "image" if finding.tested == 1 else "images"
    if not finding.flips:
        return f"none of the {finding.tested:,} {images} flips"
    text = f"{finding.flips:,} of {finding.tested:,} {images} flip"
    answers = Counter(flip.after for flip in finding.flipped)
    for label, count in answers.most_common(1):
        if finding.flips == 1:
            return f"{text}s, to “{label}”"
        if count == finding.flips:
            return f"{text}, all to “{label}”"
        if count > max(1, finding.flips / 4):
            return f"{text}, {count:,} of them to “{label}”"
    return text
