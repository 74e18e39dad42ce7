"""What engines share. Each wrapper is a program that is made of other programs."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Program(Protocol):
    """From a part's inputs to new tensors that hold its results, on the engine's device.

    Several threads may call it at once. It raises `EngineFailure` if it cannot compute them.
    """

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]: ...


def remarks_of(program: Program) -> list[str]:
    """Why it is slower than it might be, if it has `remarks` on that for `qfx.inspect`."""
    return list(getattr(program, "remarks", ()))
