"""The user's own transform as the preprocessing, against the transform and a planted spot."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn
from torchvision import transforms as v1
from torchvision.models.video import R3D_18_Weights
from torchvision.transforms import v2

from gradsight.app import explain, predict
from gradsight.app.analyses.audit.replay import recorded_model
from gradsight.app.errors import UserError
from gradsight.app.samples import SAMPLES
from gradsight.app.service.identity import ModelIdentity
from gradsight.explain.geometry import Region
from gradsight.models import InputSpec, Model, ModelError, load_model
from gradsight.models.inputs.preprocessing import preprocess
from gradsight.models.inputs.transforms import as_stated, observe
from gradsight.models.inputs.transforms.stating import SIZES
from support.saveable import UNet
from support.transforms import (
    MEAN,
    NORMALISE,
    STATABLE,
    STD,
    UNSTATABLE,
    albumentations,
    result_of,
)

CAT = Image.open(SAMPLES["cat"]).convert("RGB")
SQUASHED = v1.Compose([v1.Resize((48, 48)), NORMALISE])
MIRRORED = v1.Compose([ImageOps.mirror, v1.Resize(56), v1.CenterCrop(48), NORMALISE])
SPOT = (188, 122)  # Off the centre on both axes, and within every crop.


class Change(nn.Module):
    """Its output is how far an input is from `ground`, so its gradient lies where they differ."""

    def __init__(self, ground):
        super().__init__()
        self.ground = nn.Parameter(ground)

    def forward(self, images):
        if images.shape[1:] != self.ground.shape:
            return images.mean((1, 2, 3))[:, None]
        return (images - self.ground).pow(4).sum((1, 2, 3))[:, None]


def spotted(size=(333, 287)):
    """A plain photo with a dark corner, without and with a bright spot."""
    y, x = np.mgrid[: size[1], : size[0]] + 0.5
    ground = np.where((x > 200) & (y > 170), 20, 90)
    spot = 160 * np.exp(-((x - SPOT[0]) ** 2 + (y - SPOT[1]) ** 2) / 60)
    return [
        Image.fromarray(each.astype(np.uint8)).convert("RGB") for each in (ground, ground + spot)
    ]


def centre_of(values):
    weights = np.nan_to_num(values)
    weights = np.where(weights > weights.max() / 2, weights, 0)
    y, x = np.mgrid[: weights.shape[0], : weights.shape[1]] + 0.5
    return np.array([(weights * x).sum(), (weights * y).sum()]) / weights.sum()


def classifier(channels=3):
    torch.manual_seed(0)
    layers = nn.Conv2d(channels, 4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, 2)).eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*STATABLE, *UNSTATABLE])
def test_the_input_is_the_transforms_own_and_a_spots_map_lies_on_the_spot(name):
    transform = (STATABLE | UNSTATABLE)[name]()
    ground, photo = spotted()
    model = Model(Change(result_of(transform, ground)), task="regression", transform=transform)
    assert torch.equal(model.preprocess(CAT)[0], result_of(transform, CAT))

    found = explain(photo, model, method="gradient", sign="absolute")
    pixel = np.abs([found.region.width, found.region.height]) / found.map.shape[::-1]
    assert (np.abs(centre_of(found.aligned) - SPOT) / pixel).max() < 1
    assert (np.abs(centre_of(np.asarray(found.heatmap, float)) - SPOT) / pixel).max() < 1

    assert (model.input.unstated is None) == (name in STATABLE)
    if name in STATABLE:
        stated = InputSpec(**model.input.plain().stored())
        torch.testing.assert_close(
            preprocess(CAT, stated)[0], result_of(transform, CAT), rtol=1e-5, atol=1e-3
        )


def test_seeded_crops_pads_and_flips_are_located_at_any_size():
    draws = random.Random(0)
    for _ in range(3):
        shares = [draws.uniform(-0.2, 0.2) + edge for edge in (0, 0, 1, 1)]
        side, mirrored = draws.randint(24, 96), draws.random() < 0.5

        def box(size, shares=shares):
            return [round(share * n) for share, n in zip(shares, size * 2, strict=True)]

        def transform(image, side=side, mirrored=mirrored, box=box):
            values = NORMALISE(image.crop(box(image.size)).resize((side, side)))
            return values.flip(2) if mirrored else values

        spec = observe(transform, {})
        for size in [(draws.randint(60, 900), draws.randint(60, 900)) for _ in range(4)]:
            region = preprocess(CAT.resize(size), spec)[1]
            left, top, right, bottom = box(size)
            across = (right, left - right) if mirrored else (left, right - left)
            assert (region.left, region.width) == pytest.approx(across, abs=(right - left) / side)
            down = (top, bottom - top)
            assert (region.top, region.height) == pytest.approx(down, abs=(bottom - top) / side)


@pytest.mark.parametrize(
    ("transform", "named"),
    [
        (lambda: v1.Compose([v1.RandomResizedCrop(32), NORMALISE]), "RandomResizedCrop"),
        (lambda: v1.Compose([v1.RandomHorizontalFlip(0.001), SQUASHED]), "RandomHorizontalFlip"),
        (lambda: lambda x: SQUASHED(v2.ColorJitter(0.2)(x)), "ColorJitter"),
        (lambda: albumentations(("RandomCrop", [32, 32], {})), "RandomCrop"),
        (lambda: lambda x: SQUASHED(x) * (1 + (random.random() < 0.05)), "<lambda> is random"),
    ],
)
def test_a_random_transform_is_refused_and_named(transform, named):
    random.seed(0)
    with pytest.raises(ModelError, match="is random") as caught:
        Model(classifier(), transform=transform())
    assert named in str(caught.value)


def test_observing_leaves_the_random_generators_as_they_were():
    before = torch.get_rng_state()
    observe(v1.Compose([v1.Resize((24, 24)), v1.RandomVerticalFlip(1), NORMALISE]), {})
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x: x.rotate(6), "turns"),
        (lambda x: x.transpose(Image.Transpose.TRANSPOSE), "turns"),
        (lambda x: Image.fromarray(np.roll(x, x.width // 3, 1)), "rearranges|content"),
        (lambda x: x.crop(x.getbbox()), "depends on the image's content"),
    ],
)
def test_a_geometry_that_a_region_cannot_say_is_refused(step, cause):
    with pytest.raises(ModelError, match=cause):
        Model(classifier(), transform=lambda image: SQUASHED(step(image)))


def test_a_crop_that_only_some_photos_get_is_refused_on_those():
    def transform(image):
        is_marked = image.getpixel((0, 0)) == (1, 2, 3)
        return SQUASHED(image.crop((120, 60, 400, 280)) if is_marked else image)

    model, marked = Model(classifier(), transform=transform), CAT.copy()
    marked.putpixel((0, 0), (1, 2, 3))
    with pytest.raises(ModelError, match="depends on the image's content"):
        explain(marked, model)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"transform": v1.Resize(32)}, "returns a Image"),
        ({"transform": lambda x: torch.stack(v1.FiveCrop(32)(NORMALISE(x)))}, "one view"),
        ({"transform": lambda x: x.shape}, "failed on a .* image .AttributeError"),
        ({"transform": "net.py:transform"}, "The transform is a str"),
        ({"transform": SQUASHED, "input": {"mean": 0.5}}, "mean would be ignored"),
        ({"transform": v1.Compose([v1.Resize(32), NORMALISE])}, "one size"),
    ],
)
def test_what_is_no_transform_for_the_model_is_refused(keywords, message):
    with pytest.raises(ModelError, match=message):
        Model(classifier(), **keywords)


def test_the_mean_and_std_are_found_and_erasing_paints_with_that_mean():
    model, painted = Model(classifier(), transform=MIRRORED), CAT.copy()
    painted.paste((124, 116, 104), (100, 50, 220, 200))
    assert model.input.mean == pytest.approx(MEAN, abs=1e-6)
    assert model.input.std == pytest.approx(STD, abs=1e-6)
    logits = model.network(MIRRORED(painted)[None])[0]
    erased = explain(CAT, model, method="gradient", target=0, erase=[[100, 50, 220, 200]])
    assert erased.target.value == pytest.approx(logits[0].item(), abs=1e-5)


def test_a_one_channel_network_gets_gray_pictures():
    transform = v1.Compose([v1.Resize((28, 28)), v1.ToTensor(), v1.Normalize((0.13,), (0.31,))])
    model = Model(classifier(channels=1), transform=transform)
    assert torch.equal(model.preprocess(CAT)[0], transform(CAT.convert("L")))


class Bright(nn.Module):
    """Segments or detects what is bright."""

    def __init__(self, detects):
        super().__init__()
        self.gain, self.detects = nn.Parameter(torch.tensor(5.0)), detects

    def forward(self, images):
        logits = self.gain * (images.mean(1, keepdim=True) - 1)
        return [self.detected(each[0]) for each in logits] if self.detects else logits

    def detected(self, logits):
        rows, columns = torch.where(logits >= min(logits.max().item(), 0))
        box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        scores = logits.max().sigmoid()[None]
        return {"boxes": box[None].float(), "scores": scores, "labels": torch.zeros(1).long()}


def test_boxes_and_masks_lie_on_the_photo_under_a_flip():
    photo = Image.new("RGB", (300, 200))
    photo.paste("white", (90, 40, 130, 100))
    detector = Model(Bright(detects=True), task="detection", transform=MIRRORED)
    segmenter = Model(Bright(detects=False), task="segmentation", transform=MIRRORED)
    assert explain(photo, detector).target.box == pytest.approx((90, 40, 130, 100), abs=4)
    assert centre_of(predict(photo, segmenter).mask == 1) == pytest.approx((110, 70), abs=3)


def test_the_transform_is_part_of_the_models_identity():
    def digest(gamma):
        model = Model(
            classifier(), transform=lambda image: v1.ToTensor()(image.resize((24, 24))) ** gamma
        )
        return ModelIdentity.of(model, "").digest

    assert digest(2.0) == digest(2.0)
    assert digest(2.0) != digest(2.001)


def test_a_manifest_or_an_argument_names_a_transform(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "from torchvision import transforms as T\n"
        "transform = T.Compose([T.Resize((6, 8)), T.ToTensor()])\n"
        "def negative(image): return 1 - transform(image)\n"
        "def build(): return nn.Sequential(nn.Flatten(), nn.Linear(144, 2))\n"
    )
    torch.save(nn.Sequential(nn.Flatten(), nn.Linear(144, 2)).state_dict(), tmp_path / "w.pt")
    lines = 'checkpoint = "w.pt"\narch = "net.py:build"\ntransform = "net.py:transform"\n'
    (tmp_path / "m.toml").write_text(lines)
    expected = v1.ToTensor()(CAT.resize((8, 6), Image.Resampling.BILINEAR))
    assert torch.equal(load_model(tmp_path / "m.toml").preprocess(CAT)[0], expected)
    monkeypatch.chdir(tmp_path)
    overridden = load_model("m.toml", transform="net.py:negative")
    assert torch.equal(overridden.preprocess(CAT)[0], 1 - expected)


def test_a_rule_that_holds_only_at_the_observed_sizes_is_not_saved():
    spec = observe(lambda image: SQUASHED(image) + (image.size == SIZES[-1]), {})
    with pytest.raises(ModelError, match=r"treats a \d+ by \d+ image in a way of its own"):
        as_stated(spec)


def test_a_video_preset_prepares_a_clip_and_can_be_saved(tmp_path):
    preset = R3D_18_Weights.DEFAULT.transforms(crop_size=(16, 16), resize_size=(18, 24))
    layers = nn.Conv3d(3, 2, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten()
    clip = np.random.default_rng(0).integers(0, 256, (4, 45, 60, 3), np.uint8)
    expected = preset(torch.from_numpy(clip).permute(0, 3, 1, 2).contiguous())
    model = Model(nn.Sequential(*layers), transform=preset, input={"size": (4, 16, 16)})
    assert torch.equal(model.preprocess(clip)[0], expected)
    assert explain(clip, model, method="gradient").region == Region.of((10, 2.5, 0), (40, 40, 4))
    torch.testing.assert_close(load_model(model.save(tmp_path)).preprocess(clip)[0], expected)
    with pytest.raises(ModelError, match="how many frames"):
        Model(nn.Sequential(*layers), transform=preset)
    with pytest.raises(ModelError, match="gives frames of 16 by 16"):
        Model(nn.Sequential(*layers), transform=preset, input={"size": (4, 32, 32)})


def test_a_u_nets_stride_is_found_and_padded_to():
    spec = InputSpec((32, 64), mean=0.5, std=0.25, resize="fit")
    model = Model(UNet().eval(), input=spec, task="segmentation")
    found = explain(CAT.resize((90, 64)), model, method="gradient", target=0, box=(0, 0, 90, 64))
    assert found.map.shape == (32, 48)
    assert np.isfinite(found.aligned).all()


def test_a_transform_that_misses_a_u_nets_stride_is_told_so():
    transform = v1.Compose([v1.Resize(32), NORMALISE])
    model = Model(UNet().eval(), transform=transform, task="segmentation")
    with pytest.raises(ModelError, match="45 by 32, and the network takes only multiples of 8"):
        explain(CAT.resize((90, 64)), model)


def test_a_replayed_audit_does_not_choose_a_transform_to_run(tmp_path):
    (tmp_path / "model.toml").write_text('checkpoint = "w.pt"\ntransform = "net.py:transform"\n')
    record = SimpleNamespace(source=str(tmp_path), task="classification", preprocessing={})
    with pytest.raises(UserError, match=r"the code in net\.py:transform"):
        recorded_model(record, None)
