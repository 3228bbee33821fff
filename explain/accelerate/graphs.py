"""CUDA graphs. A small batch spends its time launching kernels, and a graph is one launch."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from gradsight.explain.accelerate.engines import Engine, Pull
from gradsight.explain.accelerate.known_gradients import RejectedPlanError

Replay = Callable[[], None]

_STREAMS = 32  # torch hands out this many for a device, in turn.
_CHOOSING_A_STREAM = threading.Lock()
_RECORDERS: WeakSet["CudaRecorder"] = WeakSet()
# A graph keeps its recorder alive, and so its stream taken.
_RECORDER_OF: WeakKeyDictionary[torch.cuda.CUDAGraph, "CudaRecorder"] = WeakKeyDictionary()


class CudaRecorder:
    """Captures on one stream, which no other recorder's graphs use while any of this one's lives.

    Graphs of one stream share cuBLAS's workspace, and destroying any of them frees it
    (https://github.com/pytorch/pytorch/issues/193402). So a plan that loses its race, or a model
    that is replaced, would break another plan's graphs if they had a stream in common.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with _CHOOSING_A_STREAM:
            taken = [recorder._stream for recorder in _RECORDERS]
            offered = (torch.cuda.Stream(device) for _ in range(_STREAMS))
            if (stream := next((each for each in offered if each not in taken), None)) is None:
                raise RejectedPlanError("other plans' CUDA graphs are using every stream")
            self._stream: torch.cuda.Stream = stream
            _RECORDERS.add(self)

    def warm_up(self, work: Callable[[], object]) -> None:
        """Let cuDNN and cuBLAS set themselves up, which a capture does not allow.

        The graphs captured from now until the next warm-up may read each other's tensors.
        """
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            work()
            work()
            with _raising_on_sync():
                work()
        torch.cuda.synchronize(self._device)

    def capture(self, work: Callable[[], None]) -> Replay:
        """A replay runs `work`'s kernels again on the same memory, and none of its Python."""
        with (
            _without_collection(),
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),  # After a failed capture, torch leaves its stream set.
            torch.cuda.graph(
                graph := torch.cuda.CUDAGraph(),
                pool=self._pool,
                stream=self._stream,
                capture_error_mode="thread_local",
            ),
        ):
            _RECORDER_OF[graph] = self
            work()
        return graph.replay


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the collector, since a graph that it destroyed would invalidate a capture in progress.

    See https://github.com/pytorch/pytorch/pull/161037.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _raising_on_sync() -> Iterator[None]:
    """Raise on any operation that waits for the device.

    Such an operation cannot be captured, and trying to capture it would corrupt torch's state.
    The mode applies to every thread, which is why only the device's thread may touch its tensors.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


class Graphed:
    """Pads a batch to the next captured size. A larger batch is left to `engine`."""

    def __init__(self, engine: Engine, samples: Tensor, sizes: Iterable[int]) -> None:
        self._engine, shared = engine, CudaRecorder(samples.device)
        self._captures = {
            size: _Capture(engine, samples[:1].repeat(size, 1, 1, 1), shared)
            for size in sorted(sizes)
        }

    def logits(self, images: Tensor) -> Tensor:
        return self._engine_for(len(images)).logits(images)

    def record(self, images: Tensor) -> tuple[Tensor, Pull]:
        return self._engine_for(len(images)).record(images)

    def _engine_for(self, count: int) -> Engine:
        return next((c for size, c in self._captures.items() if size >= count), self._engine)


class _Capture:
    """A forward and a backward graph for one batch size.

    The graphs hold the activations of the latest pass only. To get the gradient of an earlier pass,
    its forward graph is run again first.
    """

    def __init__(self, engine: Engine, images: Tensor, recorder: CudaRecorder) -> None:
        def both_passes() -> Tensor:
            logits, pull = engine.record(images)
            return pull(torch.ones_like(logits))

        def forward() -> None:
            self._logits, self._pull = engine.record(images)

        def backward() -> None:
            self._gradient = self._pull(self._cotangent)

        self._images = images
        self._last_recording: object = None
        self._lock = threading.Lock()
        recorder.warm_up(both_passes)
        self._forward = recorder.capture(forward)
        self._cotangent = torch.zeros_like(self._logits)
        self._backward = recorder.capture(backward)

    def logits(self, images: Tensor) -> Tensor:
        return self.record(images)[0]

    def record(self, images: Tensor) -> tuple[Tensor, Pull]:
        count, recording = len(images), object()

        def pull(cotangent: Tensor) -> Tensor:
            with self._lock:
                if self._last_recording is not recording:
                    self._run_forward(images, recording)
                _fill(self._cotangent, cotangent)
                self._backward()
                return self._gradient[:count].clone()

        with self._lock:
            self._run_forward(images, recording)
            return self._logits[:count].clone(), pull

    def _run_forward(self, images: Tensor, recording: object) -> None:
        self._last_recording = None
        _fill(self._images, images)
        self._forward()
        self._last_recording = recording


def _fill(buffer: Tensor, rows: Tensor) -> None:
    buffer[: len(rows)].copy_(rows.detach())
    if len(rows) < len(buffer):
        buffer[len(rows) :].zero_()
