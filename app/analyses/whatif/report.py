"""A what-if's report: its sentence, examples of the change, and then the figures."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from PIL import Image

from gradsight.app.analyses.drawing import input_picture, spread
from gradsight.app.analyses.examples import CaptionedPicture, ImageVersions
from gradsight.app.analyses.findings.applying import Changer
from gradsight.app.analyses.pages import templates
from gradsight.app.analyses.whatif.record import WhatIfRecord, WhatIfRow
from gradsight.app.errors import UserError
from gradsight.app.runs.analysis import StageInput
from gradsight.models import InputSpec

_EXAMPLES = 4
_SIDE = 256
_MOST_LINES = 12  # Of a table.


@dataclass(frozen=True)
class ShownImage:
    row: WhatIfRow
    pictures: list[Image.Image]  #: Before, control and after, as the model sees them.

    def captioned(self) -> ImageVersions:
        row, captions = self.row, ("As it is", "Control", "Changed")
        answers = row.predicted_label, row.control_label, row.after_label
        pictures = map(CaptionedPicture.of, captions, self.pictures, answers)
        return ImageVersions(name=row.name, pictures=list(pictures))


def render(record: WhatIfRecord, changer: Changer, examples: Sequence[ShownImage]) -> str:
    template = templates("gradsight.app.analyses.whatif").get_template("report.html")
    classes = sorted(record.classes, key=lambda each: (-each.flips, -each.images))
    return template.render(
        record=record,
        wording=changer.change.wording,
        examples=examples,
        classes=classes,
        most=_MOST_LINES,
    )


def shown_images(
    record: WhatIfRecord, run: StageInput, changer: Changer, spec: InputSpec
) -> Iterator[ShownImage]:
    """Change a few images again, flipped ones if any are, from the most moved to the least."""
    moves = {
        row.position: abs(row.after - row.control)
        for row in run.rows()
        if row.status == "ok" and (row.flipped or not record.flips)
    }
    shown = spread(sorted(moves, key=lambda position: -moves[position]), _EXAMPLES)
    rows = {row.position: row for row in run.rows() if row.position in shown}
    for position in shown:
        with suppress(UserError):  # The file has gone since it was measured.
            made = changer.versions(run.items[position])
            if made.control and made.after and made.sha256 == record.images[position].sha256:
                arms = (made.before, made.control, made.after)
                yield ShownImage(
                    rows[position], [input_picture(a.tensor, spec, _SIDE) for a in arms]
                )
