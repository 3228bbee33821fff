"""The control of an erasure, a map's brightest part, matched detections and the cosine."""

import numpy as np
import pytest

from gradsight.app import Client, explain, predict
from gradsight.app.errors import UserError
from support.service import encoded
from support.tasks import detector, embedder, patches, scene

from .web.colours import BLUE, RED, SEEN, SIZE, colour_model, coverage, picture, serving

MODEL = colour_model("colours", ["red", "green", "blue"])
LEFT, RIGHT = ((255, 0, 0), (4, 4, 28, 28)), ((204, 0, 0), (40, 30, 70, 60))


def painted(pixels):
    values = np.array(picture())
    values[pixels > 0] = 255
    return values


@pytest.mark.parametrize("seed", range(12))
def test_a_control_paints_an_equal_area_elsewhere_in_what_the_model_sees(seed):
    corners = np.sort(np.random.default_rng(seed).uniform(-20, np.add(SIZE, 20), (2, 2, 2)), 1)
    boxes = [*corners.reshape(-1, 4).tolist(), [70.3, 20.6, 90, 30]]
    answer = predict(picture(), MODEL, erase=boxes, fill="white", control=True, seed=seed)

    seen = coverage([SEEN]) > 0
    own, other = (coverage(boxes) > 0) & seen, coverage(answer.control.boxes) > 0
    assert other.sum() == own.sum()
    assert not other[~seen].any()
    assert answer.control.overlap == pytest.approx((own & other).sum() / own.sum())
    assert answer.control.overlap <= own.sum() / seen.sum()  # No more than by chance.
    assert answer == predict(painted(other), MODEL)


def test_a_small_part_stays_whole_and_its_place_follows_the_seed():
    first, again, second = (
        predict(picture(), MODEL, erase=[RED], control=True, seed=seed).control
        for seed in (0, 0, 1)
    )
    assert len(first.boxes) == 1
    assert first.overlap == 0
    assert again == first
    assert second != first


def test_a_mask_has_the_control_of_its_boxes():
    options = {"fill": "white", "control": True, "seed": 3}
    boxes = [(0, 5, 130, 50), BLUE]
    by_mask = predict(picture(), MODEL, erase=coverage(boxes) > 0, **options)
    assert by_mask == predict(picture(), MODEL, erase=boxes, **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"control": True}, "needs erase"),
        ({"control": True, "erase": [[0, 0, 50, 100]]}, "sees none of the erased part"),
        ({"match": []}, "match does not apply"),
        ({"reference": [1.0, 2.0]}, "reference does not apply"),
    ],
)
def test_what_has_no_answer_is_refused(options, reason):
    with pytest.raises(UserError, match=reason):
        predict(picture(), MODEL, **options)


def test_the_brightest_part_is_the_planted_patch():
    red = explain(picture(), MODEL, method="input_x_gradient", target="red")
    tenth = red.brightest()
    assert coverage(tenth).sum() == (coverage(tenth) * coverage([RED])).sum() == 1000
    rest = coverage(red.brightest(0.005, without=tenth))
    assert np.array_equal(coverage(tenth) + rest, coverage([RED]))


def test_a_flat_map_has_no_brightest_part():
    with pytest.raises(UserError, match="no bright part"):
        explain(picture(), MODEL, method="input_x_gradient", target="green").brightest()


def test_a_detection_is_matched_with_its_own_object():
    model = detector()
    before = predict(patches(LEFT, RIGHT), model)
    assert predict(
        patches(LEFT, RIGHT), model, erase=[LEFT[1]], fill="black", match=before
    ).matches == [1]
    assert predict(patches(LEFT, RIGHT), model, match=before[1:]).matches == [None, 0]
    assert predict(patches(LEFT), model, match=[]).matches == [None]


@pytest.mark.parametrize(
    ("label", "width", "place"), [("red", 1.9, 0), ("red", 2.1, None), ("blue", 1, None)]
)
def test_the_same_object_has_its_label_and_half_of_the_union(label, width, place):
    model = detector()
    left, top, right, bottom = predict(patches(LEFT), model)[0].box
    known = {"label": label, "box": [left, top, left + width * (right - left), bottom]}
    assert predict(patches(LEFT), model, match=[known]).matches == [place]


def test_a_reference_gives_the_cosine():
    model = embedder()
    one, other = (np.array(predict(scene(seed), model).vector) for seed in (0, 1))
    [likeness] = predict(scene(0), model, reference=scene(1))
    cosine = one @ other / np.linalg.norm(one) / np.linalg.norm(other)
    assert likeness.value == pytest.approx(cosine, abs=1e-6)


def test_a_server_gives_the_same(tmp_path):
    image, finder, likener = encoded(patches(LEFT, RIGHT)), detector(), embedder()
    moved = {"erase": [LEFT[1]], "control": True, "seed": 5, "match": predict(image, finder)[::-1]}
    question = {"method": "input_x_gradient", "target": "red"}
    with (
        serving(MODEL, finder, likener, folder=tmp_path) as http,
        Client(str(http.base_url)) as client,
    ):
        for model, options in [(finder, moved), (likener, {"reference": scene(1)})]:
            here, there = (
                predict(image, model, **options),
                client.predict(image, model.name, **options),
            )
            assert there.to_dict() == here.to_dict()
        fields = {
            "model": MODEL.name,
            "format": "brightest",
            "share": 0.02,
            "without": str([[60, 10, 70, 40]]),
        }
        boxes = http.post(
            "/v1/saliency", params=question | fields, content=encoded(picture())
        ).json()
    expected = explain(picture(), MODEL, **question).brightest(0.02, [[60, 10, 70, 40]])
    assert list(map(tuple, boxes)) == expected
