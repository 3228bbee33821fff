"""Dividing a folder into the images that train, choose and judge."""

import hashlib
import io
import random

import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from gradsight.app import UserError
from gradsight.app.analyses.repair.splits import ImageFacts, Splits
from support import bars
from support.marks import as_tensor, crops


def facts_of(samples):
    found = {}
    for position, (picture, group) in enumerate(samples):
        digest = hashlib.sha256(picture.tobytes()).hexdigest()
        found[position] = ImageFacts.of(
            digest, as_tensor([picture])[0], torch.zeros(2), (group,), False
        )
    return found


def recompressed(picture):
    picture.resize((40, 40)).save(file := io.BytesIO(), "JPEG", quality=60)
    return Image.open(file)


@pytest.fixture(scope="module")
def photos():
    return [(photo, n % 2) for n, photo in enumerate(crops(80, (64, 64), random.Random(0)))]


@pytest.mark.parametrize(
    "copy",
    [
        Image.Image.copy,
        ImageOps.mirror,
        ImageOps.flip,
        lambda p: p.rotate(90),
        recompressed,
        lambda p: ImageEnhance.Brightness(p).enhance(0.8),
    ],
)
def test_copies_never_cross(photos, copy):
    facts = facts_of([*photos, *((copy(photo), group) for photo, group in photos)])

    splits = Splits.of(facts, seed=0)

    train, choose, judge = ({n % 80 for n in part} for part in vars(splits).values())
    assert not train & choose
    assert not train & judge
    assert not choose & judge
    assert len(splits.judge) == len(judge)


def test_images_that_are_all_alike_are_not_taken_for_copies():
    splits = Splits.of(facts_of(bars.pictures(200, (), contrast=0)), seed=0)

    assert [len(part) for part in vars(splits).values()] == [140, 30, 30]
    assert sum(position % 2 for position in splits.judge) == 15


def test_the_split_follows_the_content_and_the_seed_but_not_the_order(photos):
    judged = Splits.of(facts_of(photos), seed=0).judge

    assert [79 - n for n in Splits.of(facts_of(photos[::-1]), seed=0).judge] == judged
    assert set(Splits.of(facts_of(photos), seed=1).judge) != set(judged)


def test_a_holdout_judges_and_its_copies_train_nothing(photos):
    splits = Splits.of(facts_of([*photos, *photos[:10]]), seed=0, holdout=range(80, 90))

    assert sorted(splits.judge) == list(range(80, 90))
    assert min(*splits.train, *splits.choose) >= 10


def test_equal_files_in_a_holdout_count_once(photos):
    facts = facts_of([*photos, *photos[:6] * 3])

    assert sorted(Splits.of(facts, seed=0, holdout=range(80, 98)).judge) == list(range(80, 86))


def test_classes_of_one_image_are_divided_together(photos):
    splits = Splits.of(facts_of([(photo, n) for n, (photo, _) in enumerate(photos)]), seed=0)

    assert len(splits.choose) >= 10


@pytest.mark.parametrize("count", [0, 12])
def test_too_few_images_are_refused(photos, count):
    with pytest.raises(UserError, match="different images leave"):
        Splits.of(facts_of(photos[:count] * 5), seed=0)
