"""Looking in a trained model for cues that may have taken the place of those that it lost."""

import json
from collections import defaultdict
from collections.abc import Sequence

from gradsight.app.analyses.discover.analysis import MOST_CLASSES, SUSPECTS, Discover
from gradsight.app.analyses.whatif.stored import StoredFinding
from gradsight.app.datasets import Item
from gradsight.app.options.analyses import DiscoverOptions
from gradsight.app.options.checking import checked
from gradsight.app.runs.analysis import StageInput
from gradsight.app.runs.local import run_within
from gradsight.app.service.served import ServedModel

_IMAGES_A_CLASS = 32
#: About what the search costs for two classes, in passes of the model.
SEARCH_PASSES = 600


def new_suspects(
    run: StageInput, trained: ServedModel, items: Sequence[Item], seed: int
) -> list[StoredFinding]:
    """Search some of these images, and leave the test of what is found to others.

    A shortcut that a stronger one hid is in no findings file. The held-out images are too few to
    form it from, so it is formed from those that trained the model.
    """
    classes = defaultdict(list)
    for item in {item.name: item for item in items}.values():
        classes[item.truth].append(item)
    largest = sorted(classes.values(), key=len, reverse=True)[:MOST_CLASSES]
    most = _IMAGES_A_CLASS * (2 if len(largest) == 1 else 1)
    sample = [item for members in largest for item in members[:most]]
    discovery = Discover.plan(trained, checked(DiscoverOptions, {"seed": seed}), sample)
    discovery.stop_at_suspects()
    with run_within(run, "search", discovery, sample) as inner:
        found = json.loads(inner.folder.file(SUSPECTS).read_bytes())
    return [StoredFinding(id=each["id"], change=each["change"]) for each in found if each["change"]]
