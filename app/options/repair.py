"""What may be asked of a repair."""

from collections.abc import Sequence
from typing import Annotated, Any

from typing_extensions import TypedDict

from gradsight.app.options.analyses import MOST_RECORD_BYTES, Seed
from gradsight.app.options.fields import REPEATED, File, option


class RepairOptions(TypedDict, total=False):
    findings: Annotated[
        Any, File(MOST_RECORD_BYTES), option(None, "A discovery.json or a whatif.json.")
    ]
    remove: Annotated[
        Sequence[str], REPEATED, option((), "The ids of the findings that the model is to ignore.")
    ]
    seed: Seed
