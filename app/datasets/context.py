"""What every reader of labels and boxes is given, and how it reports."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from gradsight.app.datasets.matching import NameIndex
from gradsight.app.datasets.roles import Columns
from gradsight.app.errors import TooLargeError, UnsupportedFormatError, UserError
from gradsight.models.inputs.further import FurtherInput
from gradsight.models.labels import Labels
from gradsight.models.remarks import Remark
from gradsight.models.tables import NotTextError, TableError, TooLongError


class IndexNote(Remark):
    """The note of labels that are only numbers, and so rely on the model's order of classes."""


@dataclass(frozen=True)
class Context:
    index: NameIndex
    classes: Labels
    columns: Columns
    remarks: list[Remark]
    inputs: Mapping[str, FurtherInput] = field(default_factory=dict)  #: The model's further ones.

    def note(self, text: str) -> None:
        self.remarks.append(Remark.note(text))

    def warn(self, text: str) -> None:
        self.remarks.append(Remark.warning(text))


@contextmanager
def reporting_on(title: str) -> Iterator[None]:
    """Turn the table reader's errors into the application's, about the file that `title` names."""
    try:
        yield
    except TableError as error:
        kinds = {NotTextError: UnsupportedFormatError, TooLongError: TooLargeError}
        subject = f"Line {error.line} of the {title}:" if error.line else f"The {title}"
        raise kinds.get(type(error), UserError)(f"{subject} {error}.") from None
