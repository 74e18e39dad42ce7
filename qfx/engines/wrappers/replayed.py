"""Replaying a call as a CUDA graph, so that the host starts one thing and not each kernel."""

import collections
import contextlib
import dataclasses
import threading
import time
import warnings
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from qfx.engines import forking
from qfx.engines.wrappers import Program
from qfx.errors import summary
from qfx.ir import private

_KEPT_GRAPHS = 64
_RECENT_MISSES = 32
_QUIET = 0.25  # Seconds without a call, after which a thread is taken to have left the GPU alone.


@dataclasses.dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]


class Replayed:
    """A shape that comes a second time is recorded, and replayed from then on.

    All recordings work in one pool of memory, which is as large as the largest needs. So calls
    take turns, on the host and on the GPU, and each copies its inputs in and its results out.

    Attributes:
        current: The program that it records.
        remarks: Why the program cannot be recorded, once that is known.
    """

    def __init__(self, program: Program, device: torch.device) -> None:
        self.current, self._device, self._lock = program, device, threading.Lock()
        self._recordings = collections.OrderedDict[Hashable, _Recording]()
        self._misses = collections.deque[Hashable](maxlen=_RECENT_MISSES)
        self._callers, self._largest = _Callers(), 0
        # Few programs take streams of this priority, so nobody else's work is recorded.
        self._own_stream = torch.cuda.Stream(device, priority=-1)
        self._last_stream: torch.Stream | None = None
        self._done = torch.Event(device)
        self.remarks: list[str] = []

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if torch.accelerator.current_device_index() != self._device.index:
            with torch.cuda.device(self._device):
                return self(*inputs)
        if self.remarks or torch.cuda.is_current_stream_capturing():
            return self.current(*inputs)
        shapes, caller = tuple([x.shape for x in inputs]), threading.get_ident()
        self._callers.left[caller] = None
        with self._lock:
            try:
                if recording := self._recordings.get(shapes):
                    self._recordings.move_to_end(shapes)
                    return self._replay(recording, inputs)
                outputs = self.current(*inputs)
                due = self._callers.are_quiet() and shapes in self._misses
                due = due and any(x.numel() for x in inputs)
                # Other modules' compiles, checks and recordings hold this, and would be disturbed.
                if due and forking.compiling.acquire(blocking=False):
                    try:
                        self._record(shapes, inputs)
                    finally:
                        forking.compiling.release()
                self._misses.append(shapes)
                return outputs
            finally:
                self._callers.left[caller] = time.monotonic()

    def _replay(self, recording: _Recording, inputs: Sequence[Tensor]) -> list[Tensor]:
        stream = torch.accelerator.current_stream()
        if stream != self._last_stream:
            stream.wait_event(self._done)
            self._last_stream = stream
        for own, x in zip(recording.inputs, inputs, strict=True):
            own.copy_(x)
        recording.graph.replay()
        outputs = [y.clone() for y in recording.outputs]
        self._done.record(stream)
        return outputs

    def _record(self, shapes: Hashable, inputs: Sequence[Tensor]) -> None:
        if (size := sum(x.nbytes for x in inputs)) > self._largest:
            self._largest = size  # A pool would keep the smaller blocks beside the larger ones.
            self._forget()
        self._own_stream.wait_stream(stream := torch.cuda.current_stream())
        with torch.cuda.stream(self._own_stream), torch.inference_mode(False):
            try:
                with _refusing_to_wait(), torch.no_grad():
                    self.current(*inputs)  # Libraries make a workspace for each stream.
                    self._recordings[shapes] = self._recorded(inputs)
            except torch.OutOfMemoryError:
                self._misses.clear()
            except RuntimeError as error:
                self.remarks.append(f"not replayed as a CUDA graph, because of {summary(error)}")
        stream.wait_stream(self._own_stream)
        if len(self._recordings) > _KEPT_GRAPHS:
            self._recordings.popitem(last=False)

    def _recorded(self, like: Sequence[Tensor]) -> _Recording:
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._recordings.values()), None)
        graph.capture_begin(
            other.graph.pool() if other else None, capture_error_mode="thread_local"
        )
        try:
            inputs = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in like]
            outputs = self.current(*inputs)
        finally:
            graph.capture_end()
        return _Recording(graph, list(map(_unowned, inputs)), list(map(_unowned, outputs)))

    def _forget(self) -> None:
        if self._recordings:
            self._done.synchronize()
            self._recordings.clear()
            torch.cuda.empty_cache()


class _Callers:
    """While a graph is recorded, another thread's `torch.cuda.synchronize` or `torch.rand` fails.

    So a recording waits until each other caller stands at the lock, or has been away for a while.
    A thread that has just started counts as a caller.

    Attributes:
        left: When each thread's last call ended, or None while it is in one.
    """

    def __init__(self) -> None:
        self.left: dict[int | None, float | None] = {}
        self._met = False

    def are_quiet(self) -> bool:
        now, alive = time.monotonic(), {thread.ident for thread in threading.enumerate()}
        for ident in self.left.copy().keys() - alive:
            del self.left[ident]
        for ident in alive:
            self.left.setdefault(ident, now if self._met else now - _QUIET)
        self._met = True
        return all(at is None or now - at >= _QUIET for at in list(self.left.values()))


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """An op that waits for the GPU raises an error. In a recording, it would break the stream."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "A prototype feature".
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _unowned(x: Tensor) -> Tensor:
    """The same memory, which the pool keeps, but may lend to other recordings too."""
    storage = x.untyped_storage()
    alias = private.storage_at(storage.data_ptr(), x.device, storage.nbytes())
    return x.new_empty(0).set_(alias, x.storage_offset(), x.shape, x.stride())
