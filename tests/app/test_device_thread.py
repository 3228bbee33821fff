import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from gradsight.app.errors import AbandonedError, BusyError
from gradsight.app.service import device_thread
from gradsight.app.service.device_thread import DeviceCall, DeviceThread, Priority
from gradsight.explain.state import allow_interrupt
from support.service import wait_for


class Rig:
    """A device thread that is held up by a first task until `release`."""

    def __init__(self, pool):
        self.thread, self.pool = DeviceThread(torch.device("cpu"), max_queue=5), pool
        started, self.gate = threading.Event(), threading.Event()
        pool.submit(
            self.thread.run, DeviceCall(lambda _: [started.set() or self.gate.wait()], None)
        )
        started.wait()

    def queue(self, *arguments, **keywords):
        waiting = len(self.thread._waiting)
        future = self.pool.submit(self.thread.run, DeviceCall(*arguments, **keywords))
        wait_for(lambda: len(self.thread._waiting) > waiting)
        return future


@pytest.fixture
def rig():
    with ThreadPoolExecutor(10) as pool:
        made = Rig(pool)
        yield made
        made.gate.set()
        made.thread.close()


def test_waiting_tasks_of_a_group_run_together(rig):
    calls = []

    def double(items):
        calls.append(items)
        return [2 * item for item in items]

    futures = [rig.queue(double, i, group=group, group_size=3) for i, group in enumerate("abaaa")]
    rig.gate.set()
    assert [future.result() for future in futures] == [0, 2, 4, 6, 8]
    assert calls == [[0, 2, 3], [1], [4]]


def test_one_item_s_fault_does_not_fail_its_group(rig):
    futures = [
        rig.queue(lambda items: [1 / i for i in items], i, group=1, group_size=9) for i in (2, 0, 4)
    ]
    rig.gate.set()
    assert futures[0].result() == 0.5
    assert futures[2].result() == 0.25
    assert isinstance(futures[1].exception(), ZeroDivisionError)


def test_urgent_tasks_go_between_the_passes_of_a_long_one(rig, monkeypatch):
    monkeypatch.setattr(device_thread, "_LONGEST_BACKGROUND_PAUSE_SECONDS", 600)
    order = []

    def passes(names):
        for _ in range(2):
            allow_interrupt()
            order.append(names[0])
        return names

    futures = [rig.queue(passes, priority.name, priority) for priority in reversed(Priority)]
    rig.gate.set()
    futures[0].result()
    assert order == ["QUICK"] * 2 + ["LONG"] * 2 + ["BACKGROUND"] * 2


def test_abandoned_work_stops_at_its_next_pass(rig):
    abandoned, done = threading.Event(), []

    def endless(_):
        while True:
            allow_interrupt()
            done.append(abandoned.set())

    futures = [rig.queue(endless, None, abandoned=abandoned) for _ in range(2)]
    rig.gate.set()
    assert all(isinstance(future.exception(), AbandonedError) for future in futures)
    assert len(done) == 1


def test_a_full_queue_refuses_all_but_background_work(rig):
    for _ in range(5):
        rig.queue(list, 1)
    with pytest.raises(BusyError, match="GRADSIGHT_MAX_QUEUE"):
        rig.thread.run(DeviceCall(list, 1))
    background = rig.queue(list, 7, Priority.BACKGROUND)
    rig.gate.set()
    assert background.result() == 7


def endless_task(rig, priority, progress, stop, **keywords):
    def endless(_):
        while True:
            allow_interrupt()
            progress.append(time.sleep(0.002))

    return rig.queue(endless, None, priority, stop, **keywords)


def few_passes(names):
    for _ in range(5):
        allow_interrupt()
    return names


@pytest.mark.parametrize("first", [Priority.LONG, Priority.BACKGROUND])
@pytest.mark.parametrize("second", [Priority.LONG, Priority.BACKGROUND])
def test_an_endless_task_holds_up_no_other(rig, monkeypatch, first, second):
    monkeypatch.setattr(device_thread, "_LONGEST_BACKGROUND_PAUSE_SECONDS", 0.01)
    stop, progress = threading.Event(), []
    endless = endless_task(rig, first, progress, stop)
    rig.gate.set()
    wait_for(lambda: progress)
    assert (
        rig.pool.submit(rig.thread.run, DeviceCall(few_passes, "done", second)).result(120)
        == "done"
    )
    stop.set()
    assert isinstance(endless.exception(), AbandonedError)


def test_turns_go_by_time_and_not_by_passes(rig, monkeypatch):
    """On a clock that only the tasks move, one's passes take ten times as long as the other's."""
    clock, order = [0.0], []
    monkeypatch.setattr(device_thread, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def passes(items):
        ((name, seconds, count),) = items
        for _ in range(count):
            allow_interrupt()
            clock[0] += seconds
            order.append(name)
        return items

    futures = [
        rig.queue(passes, item, Priority.LONG) for item in (("slow", 10, 5), ("fast", 1, 50))
    ]
    rig.gate.set()
    [future.result() for future in futures]
    assert order[:22].count("slow") == 2


def test_a_paused_task_keeps_its_own_grad_mode(rig):
    def modes(wanted):
        with torch.set_grad_enabled(wanted[0]):
            return [{allow_interrupt() or torch.is_grad_enabled() for _ in range(3)}]

    futures = [rig.queue(modes, mode, Priority.LONG) for mode in (False, True, False)]
    rig.gate.set()
    assert [future.result() for future in futures] == [{False}, {True}, {False}]
    assert rig.thread.run(DeviceCall(lambda _: [torch.is_grad_enabled()], None))
