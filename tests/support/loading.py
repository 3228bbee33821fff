"""Loading for tests that are not about the preprocessing, of sources that do not tell theirs."""

from functools import partial

from gradsight.models import load_model

SIZELESS = {"mean": 0.5, "std": 0.25, "resize": "squash"}
load_stated = partial(load_model, input={"size": 32, **SIZELESS})
load_sized = partial(load_model, input=SIZELESS)  # For a source that tells only its size.
