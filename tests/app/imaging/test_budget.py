"""The limit on the memory of the pictures being decoded."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from gradsight.app.errors import UserError
from gradsight.app.imaging import budget
from gradsight.app.imaging.budget import Budget, decoding, reserve
from gradsight.app.imaging.decode import decode
from gradsight.app.imaging.erase import Erasure
from gradsight.app.service.served import ServedModel
from gradsight.app.settings import Settings
from support.service import encoded, photo, tiny_model, wait_for

BYTES = 800


@pytest.fixture(autouse=True)
def own_budget(monkeypatch):
    monkeypatch.setattr(budget, "_BUDGET", own := Budget(most_in_a_lane=4))
    return own


@pytest.fixture
def start(own_budget):
    """Starts a decode that lasts until it is told to `end`, and waits until it is in or queued."""
    started = []

    class Decode(threading.Thread):
        def __init__(self, size):
            super().__init__()
            self.size, self.inside, self.done = size, threading.Event(), threading.Event()
            queued = len(own_budget._waiting)
            started.append(self)
            self.start()
            wait_for(lambda: self.inside.is_set() or len(own_budget._waiting) > queued)

        def run(self):
            with decoding(BYTES):
                reserve(self.size, 1)
                self.inside.set()
                self.done.wait()

        def end(self):
            self.done.set()
            self.join()

    yield Decode
    for each in started:
        each.done.set()


def test_a_small_picture_passes_large_ones_but_a_middling_one_waits_its_turn(start):
    first, second, middling, small = start(500), start(500), start(150), start(100)
    assert small.inside.wait(60)
    assert first.inside.is_set()
    assert not second.inside.is_set()
    assert not middling.inside.is_set(), "it would fit, but could then starve the large one"
    first.end()
    assert second.inside.wait(60)
    assert middling.inside.wait(60)


def test_a_picture_past_the_budget_is_decoded_alone(start):
    first, huge, last = start(200), start(5000), start(200)
    assert not huge.inside.is_set()
    first.end()
    assert huge.inside.wait(60)
    assert not last.inside.is_set()
    huge.end()
    assert last.inside.wait(60)


def test_no_mix_of_sizes_and_failures_passes_the_budget_or_hangs():
    inside, peaks, lock = [], [], threading.Lock()

    def one(size):
        with suppress(KeyError), decoding(BYTES):
            reserve(size, 1)
            with lock:
                inside.append(size)
                peaks.append(sum(inside))
            time.sleep(0.001)
            with lock:
                inside.remove(size)
            if size % 3 == 0:
                raise KeyError

    sizes = random.Random(0).choices([5, 30, 99, 100, 101, 350, 699], k=200)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(one, sizes))
    assert len(peaks) == 200
    assert max(peaks) <= BYTES


def test_a_request_claims_by_its_pixels_and_gives_back_even_if_it_fails(own_budget, monkeypatch):
    claims, take = [], own_budget.take
    monkeypatch.setattr(own_budget, "take", lambda claim: (claims.append(claim), take(claim)))
    served = ServedModel(tiny_model(), Settings(max_decoding_bytes=1))
    served.reader.prepare(photo(size=(60, 40)))
    served.reader.preview(encoded(Image.new("RGB", (600, 400)), "JPEG"))
    served.reader.prepare(encoded(Image.new("I;16", (60, 40))))
    served.reader.prepare(photo(size=(60, 40)), erasure=Erasure.of([[0, 0, 9, 9]], None))
    with pytest.raises(UserError):
        served.reader.prepare(encoded(Image.effect_noise((99, 99), 50), "JPEG")[:2000])
    plain, larger, deep, erased, _ = (claim.size for claim in claims)
    assert 4 * 60 * 40 <= plain == larger / 100
    assert min(deep, erased) > 2 * plain
    assert not own_budget._main.claims


def test_laying_over_white_in_place_gives_pillows_composite_for_every_level_and_alpha():
    level, alpha = np.indices((256, 256), np.uint8)
    image = Image.fromarray(np.dstack([level, level, 255 - level, alpha]))
    white = Image.new("RGB", image.size, "white")
    expected = Image.composite(image.convert("RGB"), white, image.getchannel("A"))
    assert np.array_equal(decode(encoded(image)).image, expected)
