"""Whether a cue's effect is shown to be small, on made-up trials."""

import numpy as np
import pytest

from gradsight.app.analyses.discover.ruling import Intervention, no_effect
from gradsight.explain.cues.evidence import MeanEffect
from gradsight.explain.cues.interventions import TrialOutcome

GAP = 10


def trials(name, without, effects):
    pairs = np.broadcast(without, effects)
    outcomes = [TrialOutcome(low + by, low, low + by > 0, low > 0) for low, by in pairs]
    return Intervention(name, MeanEffect.of(enumerate(o.effect for o in outcomes)), outcomes)


SLIGHT = np.tile([0.2, -0.1], 18)
PASTE, REMOVAL = trials("Pasting it", -5, SLIGHT), trials("Removing it", 5, SLIGHT)


@pytest.mark.parametrize(
    ("paste", "removal", "reason"),
    [
        (trials("Pasting it", -5, SLIGHT + 8), REMOVAL, "decides 36 of 36"),
        (PASTE, trials("Removing it", -3, SLIGHT + 8), "Removing it has an effect of 8.05"),
        (trials("Pasting it", -5, SLIGHT + 3), REMOVAL, "between -3.33 and 1.00"),
        (trials("Pasting it", -5, SLIGHT - 8), REMOVAL, "Pasting it has an effect of -7.95"),
        (PASTE, trials("Removing it", 9, SLIGHT - 4), "Removing it has an effect of -3.95"),
        (trials("Pasting it", -9, np.tile([6, -6], 18)), REMOVAL, "between -3.33 and 1.00"),
        (trials("Pasting it", -0.1, SLIGHT), REMOVAL, "decides 18 of 36"),
        (trials("Pasting it", -5, SLIGHT[:4]), REMOVAL, "tested with 4 images"),
        (PASTE, trials("Removing it", 5, []), "tested with 0 images"),
        (trials("Pasting it", 5, SLIGHT), REMOVAL, "with the control too"),
    ],
    ids=[
        *("paste", "removal", "no flips", "reversed paste", "reversed removal"),
        *("noisy", "flips", "few", "none", "masked"),
    ],
)
def test_an_effect_that_is_not_shown_to_be_small_fails(paste, removal, reason):
    check = no_effect(paste, removal, GAP)
    assert not check.passed
    assert reason in check.reason


def test_a_small_effect_passes():
    assert no_effect(PASTE, REMOVAL, GAP).passed


def test_a_cue_may_do_somewhat_less_than_its_control():
    check = no_effect(PASTE, trials("Removing it", 5, SLIGHT - 2), GAP)
    assert check.passed
    assert check.reason.endswith("Both intervals lie between -3.33 and 1.00.")


def test_flips_that_go_both_ways_are_not_the_cues():
    paste = trials("Pasting it", np.tile([-0.05, 0.05], 18), SLIGHT)
    assert no_effect(paste, REMOVAL, GAP).passed
