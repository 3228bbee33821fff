"""Maps on networks that were trained on drawn shapes, and benchmarks on a number's own scale."""

from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import distance_transform_edt

from gradsight import app
from gradsight.explain import (
    Auto,
    Faithfulness,
    Gradient,
    GuidedBackprop,
    Randomisation,
    Robustness,
)
from gradsight.explain.benchmarks.correlation import rings_around
from gradsight.explain.benchmarks.randomisation import similarity
from gradsight.explain.benchmarks.verdicts import MAX_SIMILARITY
from gradsight.explain.methods.controls import EdgeControl
from gradsight.models import InputSpec, Model, load_model
from support.tasks import RAW, TASKS, UNet, pooled_cnn, regressor, scene, seeded, two_shapes

SPEC = InputSpec((32, 32), **RAW)
REMOVALS = ["robustness", "deletion", "insertion", "relevance_gain", "faithfulness", "infidelity"]


def sample(rng):
    """A green disc, and a square that is red or blue. Also the two masks, and which colour."""
    image, disc, square = two_shapes(rng)
    is_blue = int(rng.integers(2))
    image[1] += disc
    image[2 * is_blue] += square
    return image, disc, square, is_blue


def trained(network, loss, steps):
    rng, optimiser = np.random.default_rng(0), torch.optim.Adam(network.parameters(), 0.01)
    network.train()
    for _ in range(steps):
        images, discs, squares, blue = zip(*(sample(rng) for _ in range(18)), strict=True)
        images, squares, colours = torch.stack(images), torch.stack(squares), 1 + torch.tensor(blue)
        images[::3] *= ~squares[::3, None]  # Every third picture has no square, and the colour 0.
        colours[::3] = 0
        optimiser.zero_grad()
        loss(network(images), torch.stack(discs), colours).backward()
        optimiser.step()
    return network.eval()


@cache
def disc_meter():
    """Gives minus the disc's area, so the shape that decides makes the output lower."""

    def loss(answer, discs, colours):
        return F.mse_loss(answer[:, 0], -discs.sum((1, 2)) / 50)

    return Model(trained(seeded(lambda: pooled_cnn(1)), loss, 200), input=SPEC, task="regression")


@cache
def disc_painter():
    """Marks the disc as class 1 or 2, by the colour of the square, and not at all without one."""

    def loss(logits, discs, colours):
        return F.cross_entropy(logits, discs * colours[:, None, None], torch.tensor([0.1, 1, 1]))

    network = seeded(lambda: UNet(norm=torch.nn.BatchNorm2d), seed=2)
    return Model(trained(network, loss, 120), input=SPEC, task="segmentation")


def held_out(count):
    rng = np.random.default_rng(1)
    return [sample(rng) for _ in range(count)]


def density(found, mask):
    return np.abs(found.map)[mask.numpy()].mean()


def test_a_regressors_map_is_on_the_shape_that_decides():
    for image, disc, square, _ in held_out(20):
        found = app.explain(image, disc_meter(), method="auto")
        assert found.target.value == pytest.approx(-int(disc.sum()) / 50, abs=0.3)
        assert density(found, disc) > 3 * max(density(found, square), density(found, ~disc))
        assert found.map[disc.numpy()].mean() < 0


def test_a_segmenters_map_shows_the_shape_that_decides_even_outside_the_region():
    on_the_square = []
    for image, disc, square, is_blue in held_out(20):
        found = app.explain(image, disc_painter(), method="auto")
        ground = density(found, ~disc & ~square)
        assert found.target.index == 1 + is_blue
        assert density(found, disc) > 2 * ground
        on_the_square.append(density(found, square) / ground)
    # A square may also work by turning units off, which activations times gradients cannot show.
    assert np.median(on_the_square) > 2


def test_a_segmenters_map_is_the_same_once_it_is_saved_or_exported(tmp_path):
    network, (image, *_) = seeded(UNet).eval(), held_out(1)[0]
    keys = {"input": SPEC, "task": "segmentation"}
    model = Model(network, **keys)
    torch.export.save(torch.export.export(network, (image[None],)), tmp_path / "unet.pt2")
    wanted = app.explain(image, model, method="auto").map
    for other in (
        load_model(model.save(tmp_path / "a")),
        load_model(tmp_path / "unet.pt2", **keys),
    ):
        np.testing.assert_allclose(app.explain(image, other, method="auto").map, wanted, atol=1e-6)


@pytest.mark.parametrize("model", [disc_meter, disc_painter])
def test_the_audit_passes_auto_and_no_control(model):
    images = [image for image, *_ in held_out(16)]
    audit = app.audit(images, model(), methods=["auto"], benchmarks=[])
    assert audit.verdicts["auto"].gates["beats_controls"].verdict == "pass"
    assert audit.verdicts["auto"].gates["depends_on_model"].verdict != "fail"
    assert audit.verdicts["control_edge"].verdict == "fail"
    assert "Misclassified" not in audit.html


def test_a_map_that_fades_from_the_asked_pixels_may_still_depend_on_the_model():
    def closest(method, image):
        network = disc_painter().ask(image).network
        (score,) = Randomisation().measure(method(network), image[None])
        return max(score.details["similarity"])

    images = [image for image, *_ in held_out(6)]
    assert np.mean([closest(Gradient, image) for image in images]) < 0.55
    assert np.mean([closest(GuidedBackprop, image) for image in images]) > MAX_SIMILARITY
    assert closest(EdgeControl, images[0]) == 1


@pytest.mark.parametrize("size", [(48, 40), (20, 24, 16)])
def test_fading_alone_makes_no_two_maps_similar(size):
    place = torch.zeros(size, dtype=torch.bool)
    place[(slice(4, 12),) * len(size)] = True
    rings, fading = rings_around(place), torch.from_numpy(np.exp(-distance_transform_edt(~place)))
    a, b = fading * (1 + torch.rand(2, *size, generator=torch.Generator().manual_seed(0)))
    assert similarity(a, b) > 0.95
    assert abs(similarity(a, b, rings)) < 0.25
    assert similarity(a, -3 * a, rings) == pytest.approx(1)
    # A map that only repeats the question is the same on any network, whatever faint noise it has.
    assert similarity(place + a * ~place / 1e4, place + b * ~place / 1e4, rings) > 0.9


def test_a_detectors_audit_has_a_number_on_random_weights():
    model, question = TASKS["detection"]
    audit = app.audit([scene(seed) for seed in range(3)], model(), methods=["auto"], **question)
    assert audit.verdicts["auto"].scores["relevance_gain"].mean > 0.4
    assert audit.verdicts["auto"].similarity[0].count == 3


@pytest.mark.parametrize(("scale", "offset"), [(1000, 0), (0.001, 0), (1, 100), (-1, 0)])
def test_scores_do_not_depend_on_a_regressions_unit_zero_or_direction(scale, offset):
    def scores(model, benchmarks=REMOVALS[:-1]):
        found = app.evaluate([scene(0), scene(1)], model, benchmarks=benchmarks, target="depth")
        return [row.score for row in found.rows], [r.details.get("accepted") for r in found.rows]

    (wanted, accepted), got = scores(regressor()), scores(regressor(scale, offset))
    assert got == (pytest.approx(wanted, abs=0.01), accepted)


@pytest.mark.parametrize("task", TASKS)
def test_scores_keep_to_their_range(task):
    model, question = TASKS[task]
    found = app.evaluate([scene(2)], model(), methods=["auto"], benchmarks=REMOVALS, **question)
    for row in found.rows:
        assert (-1 if row.benchmark == "relevance_gain" else 0) <= row.score <= 1, row


def test_robustness_rejects_noise_that_moves_the_number():
    def accepted(radius):
        params = {"robustness": {"radius": radius}}
        return app.evaluate([scene(0)], regressor(0.001), params=params).rows[0].details["accepted"]

    assert accepted(0.01) == 10
    assert accepted(8) == 0


@pytest.mark.parametrize("task", TASKS)
def test_a_question_is_a_network_for_the_tensor_api(task):
    model, question = TASKS[task][0](), TASKS[task][1]
    image = model.preprocess(scene(0))[0]
    question = question | ({"box": [4, 4, 20, 24]} if "box" in question else {})
    asked, params = model.ask(image, **question), {"robustness": {"search": "adversarial"}}
    through_the_service = app.explain(image, model, method="auto", **question)
    assert asked.target.value == pytest.approx(through_the_service.target.value)
    np.testing.assert_allclose(Auto(asked.network)(image[None])[0, 0], through_the_service.map)
    plan = {"methods": ["gradient"], "benchmarks": REMOVALS[:2], "params": params}
    wanted = app.evaluate([image], model, **plan, **question).rows
    benchmarks = (
        Robustness(1, asked.activation_fn, search="adversarial"),
        Faithfulness(1, asked.activation_fn, "DeletionAUC"),
    )
    for benchmark, row in zip(benchmarks, wanted, strict=True):
        assert benchmark.measure(Gradient(asked.network), image[None])[0].value == row.score
