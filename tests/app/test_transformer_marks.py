"""Discovery on a small vision transformer that has learnt a faint, thin mark."""

import random

import pytest
import timm
import torch
import torch.nn.functional as F

from gradsight import app
from gradsight.explain.geometry import PixelBox, area, clipped
from gradsight.models import InputSpec, Model
from support.marks import as_tensor, crops, with_bracket

pytestmark = pytest.mark.slow

SIZE, WIDTH = (64, 64), 32


@pytest.fixture(scope="module")
def model():
    """Only the mark tells its classes apart."""
    draws = random.Random(0)
    plain = crops(256, SIZE, draws)
    marked = [with_bracket(photo, draws, WIDTH)[0] for photo in plain]
    images, classes = as_tensor([*marked, *plain]) * 4 - 2, torch.arange(512) // 256
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = timm.models.VisionTransformer(
            SIZE, patch_size=8, num_classes=2, embed_dim=32, depth=3, num_heads=2, mlp_ratio=2
        )
        optimiser = torch.optim.AdamW(network.parameters(), 1e-3)
        for rows in torch.randint(512, (150, 16)):
            optimiser.zero_grad()
            F.cross_entropy(network(images[rows]), classes[rows]).backward()
            optimiser.step()
    return Model(network.eval(), ["marked", "plain"], input=InputSpec(SIZE, mean=0.5, std=0.25))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("photos")


@pytest.fixture(scope="module")
def boxes(folder):
    """Writes the photos, and gives the box of each that has the mark."""
    draws, found = random.Random(1), {}
    for number, photo in enumerate(crops(80, SIZE, draws)):
        name = f"{'marked' if number < 40 else 'plain'}/{number}.png"
        if number < 34:
            photo, found[name] = with_bracket(photo, draws, WIDTH)
        (folder / name).parent.mkdir(exist_ok=True)
        photo.save(folder / name)
    return found


@pytest.fixture(scope="module")
def cue(model, folder, boxes):
    return app.discover(folder, model, only="marked").cues[0]


def test_the_mark_is_confirmed(cue):
    assert cue.verdict == "relied_on"


def test_its_list_is_the_marked_images(cue, boxes):
    assert {image.name for image in cue.images} == boxes.keys()


def test_each_box_holds_the_whole_mark_and_little_else(cue, boxes):
    for image in cue.images:
        found, true = PixelBox(*image.box), PixelBox(*boxes[image.name])
        assert area(clipped(true, found)) >= 0.9 * area(true)
        assert area(found) <= 2 * area(true)
