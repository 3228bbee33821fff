"""Options as Python's values and as text."""

import numpy as np
import pytest
import torch

from gradsight import app
from gradsight.app.options.analyses import DiscoverOptions, PredictOptions, ScoresOptions
from gradsight.app.options.checking import checked
from gradsight.app.options.fields import fields_of
from gradsight.app.options.text import from_text, to_text
from gradsight.explain import Gradient
from support.service import photo, tiny_model


@pytest.mark.parametrize(
    "methods", ["rise", ("rise",), {"rise"}, np.array(["rise"]), {"rise": 1}.keys(), iter(["rise"])]
)
def test_any_collection_is_a_list(methods):
    assert checked(ScoresOptions, {"methods": methods})["methods"] == ["rise"]


def test_a_tensor_of_classes_is_a_list():
    assert checked(PredictOptions, {"include": torch.tensor([2, 0])})["include"] == [2, 0]


@pytest.mark.parametrize("name", ["null", "[1]", "7", 'a "b"'])
def test_a_typed_class_keeps_its_name(name):
    assert from_text("only", fields_of(DiscoverOptions)["only"], name) == [name]


def test_a_list_of_classes_survives_as_text():
    field = fields_of(DiscoverOptions)["only"]
    text = to_text("only", field, ["none", "cat, tabby", "7", 7])
    assert from_text("only", field, text) == ["none", "cat, tabby", "7", "index:7"]


@pytest.mark.parametrize(
    ("call", "keywords", "words"),
    [
        (app.discover, {"only": []}, r"^only is \[\]"),
        (app.evaluate, {"targt": None}, "Unknown option targt"),
        (app.evaluate, {"erase": "[[0,0,9,9]"}, "erase is neither JSON nor"),
        (app.audit, {"replay": "nowhere.json"}, "Cannot read nowhere.json"),
        (app.audit, {"require": []}, "names no method"),
    ],
)
def test_a_mistake_is_named(call, keywords, words):
    with pytest.raises(app.UserError, match=words):
        call([photo()], tiny_model(), **keywords)


def test_a_custom_explainer_can_be_required():
    model = tiny_model()
    custom = {"mine": Gradient(model.network)}
    found = app.audit(
        [photo()], model, methods="gradient", benchmarks=[], custom=custom, require="mine"
    )
    assert found.gate.reasons == ["mine is required, but its verdict is inconclusive"]


def test_help_describes_each_keyword():
    assert "    versus: Explain the target minus this class." in app.explain.__doc__
