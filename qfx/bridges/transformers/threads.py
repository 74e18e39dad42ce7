"""Choosing each token on one thread.

PyTorch's OpenMP workers spin for milliseconds after a parallel op, such as an argmax over a
vocabulary, on the cores that the engine needs for the next token.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_MOST_SCORES = 2**18  # More are worth the workers.
_held = threading.local()


@functools.cache
def _openmp() -> ThreadpoolController:
    """Unlike `torch.set_num_threads`, its limit holds for the calling thread alone."""
    return ThreadpoolController().select(user_api="openmp")


def hold(output: object) -> None:
    """Go on with one thread, if a step's output has the scores of a few single tokens."""
    scores = getattr(output, "logits", None)
    if scores is not None and scores.shape[1] == 1 and scores.numel() <= _MOST_SCORES:
        _held.limit = _openmp().limit(limits=1)


def release() -> None:
    if limit := vars(_held).pop("limit", None):
        limit.restore_original_limits()


@contextlib.contextmanager
def released_after() -> Iterator[None]:
    try:
        yield
    finally:
        release()
