"""The record of a finding. Fields may be added, with a default, but never renamed or changed."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

Verdict = Literal["relied_on", "no_effect", "unconfirmed"]
#: Rounded, because the last digits depend on how images were batched.
Figure = Annotated[float, AfterValidator(lambda value: round(value, 3))]


class OfAClass(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    label: str = Field(validation_alias="class", serialization_alias="class")
    class_index: int = Field(description="Among the model's outputs, whose labels may repeat.")


class Accuracies(BaseModel):
    """On the labelled images as they are, under the matched control, and under the change."""

    before: Figure
    control: Figure
    after: Figure


class ClassResult(OfAClass):
    """The images of one class. An image with no label is of the class that was predicted."""

    images: int
    before: Figure | None = Field(
        description="The accuracy on them as they are. The next two are under the control and "
        "under the change. All three need labels."
    )
    control: Figure | None
    after: Figure | None
    flips: int


class Pull(OfAClass):
    """How far the change raises a class's margin, which is its log-odds, above its control."""

    effect: Figure
    ci95: tuple[Figure, Figure] | None


class Flip(BaseModel):
    """An image whose answer the change alters, where its control does not.

    With sigmoid outputs, the answers are the labels that cross 0.5, such as `not dog` and `dog`.
    """

    name: str
    before: str
    after: str


class Finding(BaseModel):
    """One change to the images, set against its control.

    Its verdict is `relied_on` if the change moves the model beyond the control, `no_effect` if its
    effect is shown to be small, and `unconfirmed` if these images cannot tell. The copies of a file
    count once.
    """

    id: str = Field(
        description="As c0-1 for a cue, a probe's name, `background`, or `change` for a what-if. "
        "It keeps its meaning in a recheck."
    )
    verdict: Verdict
    sentence: str = ""
    reason: str = Field(default="", description="The figures behind the verdict.")
    tested: int = Field(default=0, description="How many images were changed.")
    flips: int = Field(default=0, description="How many of them are in `flipped`.")
    accuracy: Accuracies | None = Field(default=None, description="Only with labels.")
    classes: list[ClassResult] = []
    pulled_toward: list[Pull] = Field(
        default=[], description="The most favoured classes, strongest first."
    )
    flipped: list[Flip] = []
    change: dict[str, Any] | None = Field(
        default=None, description="What it takes to apply it again."
    )
