"""A quick audit's rounds: which images come next, and what is measured on them."""

from collections.abc import Sequence

from gradsight.app.analyses.audit.options import GAIN, RANDOMISATION
from gradsight.app.analyses.audit.tally import Tally
from gradsight.app.analyses.scorer import USABLE, Scorer
from gradsight.app.datasets import Item
from gradsight.app.runs.analysis import StageInput
from gradsight.app.runs.records import Round
from gradsight.app.service.identity import digest
from gradsight.explain.benchmarks.sequential import Standing, judge_in_looks
from gradsight.explain.benchmarks.verdicts import BEATS_CONTROLS, DEPENDS_ON_MODEL, USABLE_MAPS
from gradsight.explain.methods.controls import CONTROLS

_BENCHMARK_OF = {USABLE_MAPS: USABLE, DEPENDS_ON_MODEL: RANDOMISATION, BEATS_CONTROLS: GAIN}


def next_round(scorer: Scorer, seed: int, min_lead: float, run: StageInput) -> Round:
    """Choose the images that the next look lacks. Another makes up for one that was left out."""
    tally, found = standing(scorer, min_lead, run)
    order = shuffled(run.items, seed)[len(tally.order) :]
    needs = {name: [_BENCHMARK_OF[g] for g in gates] for name, gates in found.open_gates.items()}
    return Round(positions=order[: found.more_images], needs=needs)


def standing(scorer: Scorer, min_lead: float, run: StageInput) -> tuple[Tally, Standing]:
    """What the rounds so far show. It follows from their rows alone."""
    taken = [position for each in run.folder.rounds() for position in each.positions]
    tally, total = Tally(run, taken), len(run.items)
    scores = tally.gate_inputs(scorer.explainers)
    found = judge_in_looks(scores, list(CONTROLS), min_lead, total=total, left=total - len(taken))
    return tally, found


def shuffled(items: Sequence[Item], seed: int) -> list[int]:
    """The positions in a random order, because a folder's first images are often of one class.

    The order follows the images' names, so it is the same however they were listed or uploaded.
    """
    return sorted(range(len(items)), key=lambda position: digest([seed, items[position].name]))
