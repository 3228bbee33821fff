"""Going on with the preprocessing that a run or an audit of an earlier release had."""

import copy

from gradsight.app.service.earlier_inputs import Keys, is_earlier_input
from gradsight.app.service.served import ServedModel
from gradsight.models import InputSpec


def with_earlier_input(served: ServedModel, stored: Keys | None) -> ServedModel:
    """Give the model with the `stored` input, if that is an earlier release's reading of it."""
    today = served.model.input.stored()
    if stored is None or not is_earlier_input(stored, today, served.model.arch):
        return served
    model = copy.copy(served.model)
    model.input = InputSpec(**stored)
    return ServedModel(model, served.settings, served.network, served.run)
