"""The transform for a user's own training loop."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, PILToTensor

from gradsight.app import UserError
from gradsight.app.analyses.findings.changes import Hide, Transform
from gradsight.app.analyses.findings.swap import Swap
from gradsight.app.analyses.repair.augmenting import RandomChanges
from support import bars
from support.networks import seeded

FINDINGS = {
    "background": {"id": "background", "change": Swap(regions="border").stored()},
    "cues": [bars.tag_finding(), {"id": "corner", "change": Hide(box=(0, 0, 0.3, 0.3)).stored()}],
    "probes": [{"id": "noise", "change": Transform(name="noise", amount=0.05).stored()}],
    "model": {"preprocessing": {"size": [12, 12], "mean": [0.5] * 3, "std": [0.25] * 3}},
}


@pytest.mark.slow
def test_a_model_that_is_trained_through_it_ignores_the_tag():
    changes = RandomChanges(bars.tag_finding(), "tag")
    with seeded():
        samples = [(changes(picture), group) for picture, group in bars.pictures(96, [0]) * 4]

    network = bars.trained(bars.network(), samples, epochs=2)

    assert bars.group_accuracies(bars.planted().network).min() < 0.5
    assert bars.group_accuracies(network).min() > 0.9


@pytest.mark.parametrize("mode", ["RGB", "L", "P"])
def test_all_kinds_of_finding_keep_the_size_and_survive_pickling(tmp_path, mode):
    (file := tmp_path / "discovery.json").write_text(json.dumps(FINDINGS))
    ids = ["tag", "noise", "corner", "background"]
    changes = RandomChanges(file, ids, backgrounds=bars.pictures(8, []), p=1)
    image = bars.pictures(1, [])[0][0].resize((50, 31)).convert(mode)

    with seeded():
        changed = changes(image)
    with seeded():
        again = pickle.loads(pickle.dumps(changes))(image)

    assert changed.size == image.size
    assert changed.mode == ("L" if mode == "L" else "RGB")
    assert changed.tobytes() == again.tobytes()
    assert changed.tobytes() != image.convert(changed.mode).tobytes()


def test_backgrounds_come_from_every_class_of_a_folder(tmp_path):
    for number in range(8):
        (folder := tmp_path / ("blue", "red")[number % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (20, 20 + number), folder.name).save(folder / f"{number}.png")
    changes = RandomChanges(FINDINGS, "background", backgrounds=tmp_path, p=1)

    with seeded():
        corners = [changes(Image.new("RGB", (20, 20), "red")).getpixel((0, 0)) for _ in range(60)]

    assert 0.3 < np.mean([blue > red for red, _, blue in corners]) < 0.7


@pytest.mark.process
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_each_worker_of_a_loader_draws_anew(tmp_path, start):
    (tmp_path / "upright").mkdir()
    for number in range(4):
        bars.pictures(1, [])[0][0].save(tmp_path / "upright" / f"{number}.png")
    changes = RandomChanges(FINDINGS, ["tag", "noise", "corner"], p=1)
    dataset = ImageFolder(tmp_path, Compose([changes, PILToTensor()]))
    generator = torch.Generator().manual_seed(0)

    loader = DataLoader(
        dataset, 2, num_workers=2, multiprocessing_context=start, generator=generator
    )
    first, second = (batch for batch, _ in loader)

    assert not torch.equal(first, second)


def test_bad_input_says_what_to_do():
    with pytest.raises(UserError, match="give backgrounds="):
        RandomChanges(FINDINGS, "background")
    with pytest.raises(UserError, match="no finding 'c9'"):
        RandomChanges(FINDINGS, "c9")
    with pytest.raises(TypeError, match="put it first"):
        RandomChanges(FINDINGS, "tag")(torch.zeros(3, 8, 8))
