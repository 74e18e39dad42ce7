"""Choosing each token on one thread.

PyTorch's OpenMP workers spin for milliseconds after a parallel op, such as an argmax over a
vocabulary, on the cores that the engine needs for the next token.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import LibController, ThreadpoolController
from torch import Tensor

_MOST_SCORES = 2**18  # More are worth the workers.
_held = threading.local()


@functools.cache
def _openmp() -> list[LibController]:
    """Unlike `torch.set_num_threads`, their limits hold for the calling thread alone."""
    return ThreadpoolController().select(user_api="openmp").lib_controllers


def hold(scores: Tensor) -> None:
    """Go on with one thread, if these are few."""
    if scores.is_cpu and scores.numel() <= _MOST_SCORES:
        _held.counts = [(library, library.get_num_threads()) for library in _openmp()]
        for library in _openmp():
            library.set_num_threads(1)


def release() -> None:
    for library, count in vars(_held).pop("counts", ()):
        library.set_num_threads(count)


@contextlib.contextmanager
def released_after() -> Iterator[None]:
    try:
        yield
    finally:
        release()
