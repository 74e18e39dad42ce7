"""Running an engine's calls on a stream of their own."""

import contextlib
import weakref
from collections.abc import Iterator

import torch


class OwnStream:
    """The stream on which one program's calls take turns.

    On the default stream, TensorRT waits for each call, and MIGraphX does not wait for its inputs.
    On two streams, either would use its one working memory for two calls at once.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        weakref.finalize(self, self._stream.synchronize).atexit = False

    @contextlib.contextmanager
    def after_the_callers(self) -> Iterator[torch.cuda.Stream]:
        """The caller's stream then waits for it, so a tensor can be freed as after any other op."""
        caller = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                yield self._stream
        finally:
            caller.wait_stream(self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()
