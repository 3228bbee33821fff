"""What a discovery learns apart from the subject: the background, and leaks in the files."""

from typing import Self

from pydantic import BaseModel

from gradsight.app.analyses.discover.background import Background, SwapExample, examine
from gradsight.app.analyses.discover.earlier import Earlier
from gradsight.app.analyses.discover.experiment import Experiment
from gradsight.app.analyses.discover.leaks import Leak, leaks_of
from gradsight.app.runs.folder import RunFolder

SURROUNDINGS = "surroundings.json"


class Surroundings(BaseModel):
    """The file of one stage. The page reads its examples, which `discovery.json` lacks."""

    background: Background | None
    examples: list[SwapExample]
    leaks: list[Leak]

    @classmethod
    def examined(cls, experiment: Experiment, earlier: Earlier | None) -> tuple[Self, list[str]]:
        """Also give the warnings. A recheck swaps the regions that the earlier run did."""
        regions = earlier.background.regions if earlier and earlier.background else None
        background, warnings, examples = examine(experiment, regions)
        return cls(background=background, examples=examples, leaks=leaks_of(experiment)), warnings

    @classmethod
    def stored_in(cls, folder: RunFolder) -> Self:
        return cls.model_validate_json(folder.file(SURROUNDINGS).read_bytes())
