"""The one thread that runs a device's models, and the queue in front of it."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from greenlet import getcurrent, greenlet

from gradsight.app.errors import USER_ERRORS, AbandonedError, BusyError
from gradsight.explain.state import interruptible, recording

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_RECHECK_SECONDS = 5
_GPU_CHECK_SECONDS = 60  # Unlike a CPU, a GPU can fail while nothing runs on it.
_STUCK_SECONDS = 600
_MOST_LONG_TASKS = 8  # Each started task holds its tensors, so further requests wait to start.
_LONGEST_BACKGROUND_PAUSE_SECONDS = 2
_MOST_CREDIT_SECONDS = 1
STOPPED = "The thread that runs the models has stopped; try again once the service has restarted."


class Priority(IntEnum):
    QUICK = 0  # A prediction, or a map of a few passes.
    LONG = 1  # A request of many passes, whose client expects to wait.
    BACKGROUND = 2  # An evaluation's work.


@dataclass(eq=False)
class DeviceTime:
    """How much of the device some tasks have had. They run one at a time, and count as one."""

    seconds: float | None = None


@dataclass(eq=False)
class DeviceCall(Generic[_In, _Out]):
    """`work` turns a list of items into their results.

    Waiting tasks with the same `group` go to one call of `work`, up to `group_size` of them.
    """

    work: Callable[[Sequence[_In]], Sequence[_Out]]
    item: _In
    priority: Priority = Priority.QUICK
    abandoned: threading.Event | None = None
    group: Hashable | None = None
    group_size: int = 1
    time: DeviceTime = field(default_factory=DeviceTime)
    future: Future[_Out] = field(default_factory=Future)

    @property
    def wanted(self) -> bool:
        return self.abandoned is None or not self.abandoned.is_set()


class DeviceThread:
    """Works in rounds: all the quick tasks that are waiting, then one pass of a slower task.

    That pass goes to whichever slow task has had the least of the device's time, with long requests
    ahead of background work. So a quick request waits for one pass at most, and no slow task waits
    for another to end. A slow task runs as a greenlet, which can pause between two passes. Threads
    could pause too, but each would get its own OpenMP team, and that slows every pass.

    `check` runs on this thread and says whether the device works. It is called after a task has
    failed unexpectedly, and then every few seconds until it says yes.
    """

    def __init__(
        self, device: torch.device, max_queue: int, check: Callable[[], bool] = lambda: True
    ) -> None:
        self.device = device
        self.on_batch: Callable[[int], None] = lambda size: None
        self._max_queue, self._check = max_queue, check
        self._next_check = 0.0 if device.type == "cuda" else math.inf
        self._pass_began = math.inf
        self._waiting: list[DeviceCall[Any, Any]] = []
        self._started: dict[DeviceCall[Any, Any], greenlet] = {}
        self._least_seconds = dict.fromkeys(Priority, 0.0)  # A new task starts level with this.
        self._background_due = 0.0
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name=f"gradsight {device}", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self._closed

    @property
    def stuck(self) -> bool:
        """Whether one pass has taken so long that it will hardly end."""
        return time.monotonic() - self._pass_began > _STUCK_SECONDS

    @property
    def depth(self) -> int:
        return len(self._waiting)

    def run(self, task: DeviceCall[_In, _Out]) -> _Out:
        """Wait for the task's result. Background work is never refused."""
        with self._changed:
            if not self.alive:
                raise BusyError(STOPPED)
            if len(self._waiting) >= self._max_queue and task.priority < Priority.BACKGROUND:
                raise BusyError("The model's queue is full (GRADSIGHT_MAX_QUEUE); try again soon.")
            self._waiting.append(task)
            self._changed.notify()
        try:
            return task.future.result()
        finally:
            del task  # A failure's traceback would hold the task, and so itself, in a cycle.

    def close(self, *, wait: bool = True) -> None:
        """Abandon all work at its next pass."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if wait:
            self._thread.join()

    def _serve(self) -> None:
        try:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            while self._has_work() or not self._closed:
                with self._changed:
                    pause = min(self._next_check - time.monotonic(), threading.TIMEOUT_MAX)
                    self._changed.wait_for(lambda: self._has_work() or self._closed, pause)
                if time.monotonic() >= self._next_check:
                    self._check_device()
                self._run_quick_tasks()
                self._start_slow_tasks()
                if self._started:
                    self._give_a_pass(self._next_in_turn())
                self._pass_began = math.inf
        finally:  # If this thread dies, nobody may be left waiting for it.
            self.close(wait=False)
            for task in (*self._waiting, *self._started):
                if not task.future.done():
                    task.future.set_exception(BusyError(STOPPED))

    def _has_work(self) -> bool:
        return bool(self._waiting or self._started)

    def _run_quick_tasks(self) -> None:
        for task in [task for task in self._waiting if task.priority == Priority.QUICK]:
            if not task.future.done():  # Otherwise it has run in an earlier task's group.
                self._execute(self._take(task))

    def _start_slow_tasks(self) -> None:
        for task in [task for task in self._waiting if task.priority > Priority.QUICK]:
            peers = [other for other in self._started if other.priority == task.priority]
            full = task.priority == Priority.LONG and len(peers) >= _MOST_LONG_TASKS
            if task.wanted and (full or any(other.time is task.time for other in peers)):
                continue
            # An evaluation keeps a little credit from one task to the next, but cannot save it up.
            least, had = self._least_seconds[task.priority], task.time.seconds
            task.time.seconds = least if had is None else max(had, least - _MOST_CREDIT_SECONDS)
            self._started[task] = greenlet(partial(self._execute, self._take(task)))

    def _next_in_turn(self) -> DeviceCall[Any, Any]:
        present = {task.priority for task in self._started}
        priority = max(present) if time.monotonic() >= self._background_due else min(present)
        tasks = (task for task in self._started if task.priority == priority)
        return min(tasks, key=lambda task: task.time.seconds or 0)

    def _give_a_pass(self, task: DeviceCall[Any, Any]) -> None:
        before, began = task.time.seconds or 0, time.monotonic()
        self._pass_began = began
        self._started[task].switch()
        now = time.monotonic()
        task.time.seconds = before + now - began
        if ended := self._started[task].dead:
            del self._started[task]
        # Counting an ended task's last pass keeps a stream of new tasks from starving an old one.
        reached = task.time.seconds if ended else before
        self._least_seconds[task.priority] = max(self._least_seconds[task.priority], reached)
        if task.priority == Priority.BACKGROUND:
            self._background_due = now + _LONGEST_BACKGROUND_PAUSE_SECONDS

    def _check_device(self) -> None:
        self._pass_began = time.monotonic()
        with interruptible(None):
            works = self._check()
        usual = _GPU_CHECK_SECONDS if self.device.type == "cuda" else math.inf
        self._next_check = time.monotonic() + (usual if works else _RECHECK_SECONDS)

    def _take(self, first: DeviceCall[Any, Any]) -> list[DeviceCall[Any, Any]]:
        """`first` and the tasks that go with it. Only this thread ever removes from the queue."""
        with self._changed:
            alike = [t for t in self._waiting if first.group is not None and t.group == first.group]
            tasks = alike[: first.group_size] or [first]
            self._waiting = [task for task in self._waiting if task not in tasks]
        if first.group is not None:
            self.on_batch(len(tasks))
        return tasks

    def _execute(self, tasks: list[DeviceCall[Any, Any]]) -> None:
        self._pass_began = time.monotonic()
        try:
            self._stop_if_abandoned(tasks)
            with interruptible(partial(self._before_pass, tasks)):
                results = tasks[0].work([task.item for task in tasks])
            if len(results) != len(tasks):
                raise RuntimeError(f"{len(tasks)} tasks gave {len(results)} results")
        except BaseException as error:
            if len(tasks) == 1:
                if not isinstance(error, (*USER_ERRORS, AbandonedError)):
                    self._check_device()  # First, so that whoever sees the error finds it known.
                tasks.pop().future.set_exception(error)
        else:
            for result in reversed(results):
                tasks.pop().future.set_result(result)
        while tasks:  # A group failed, and one request's fault must not fail the others.
            self._execute([tasks.pop(0)])

    def _before_pass(self, running: list[DeviceCall[Any, Any]]) -> None:
        self._pass_began = time.monotonic()
        self._stop_if_abandoned(running)
        if (scheduler := getcurrent().parent) is not None:  # A quick task has no greenlet.
            with recording():  # The thread's other tasks must not inherit this one's `no_grad`.
                scheduler.switch()
            self._stop_if_abandoned(running)

    def _stop_if_abandoned(self, tasks: list[DeviceCall[Any, Any]]) -> None:
        if self._closed or not any(task.wanted for task in tasks):
            raise AbandonedError


def run_here(task: DeviceCall[_In, _Out]) -> _Out:
    """In place of a `DeviceThread`, for a caller who has the model to itself."""
    return task.work([task.item])[0]
