"""A retry that meets another model is told which evaluation its first try made."""

import pytest

from support.jobs import photos, post, submit
from support.networks import tiny_cnn
from support.service import tiny_model


@pytest.mark.parametrize("labels", [["cat", "dog", "3", "4"], ["a", "b", "c", "d"]])
def test_the_refusal_points_to_the_first_evaluation(serve, labels):
    url = submit(serve(), photos(1), key="once", target="dog")
    replaced = serve(tiny_model(tiny_cnn(seed=5), labels))
    answer = post(replaced, photos(1), key="once", target="dog")
    assert answer.status_code == 422
    assert answer.headers["Location"] == url


def test_another_refusal_points_nowhere(serve):
    answer = post(serve(), photos(1), key="new", target="no such class")
    assert answer.status_code == 422
    assert "Location" not in answer.headers
