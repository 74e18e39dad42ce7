"""What engines share. Each wrapper is a program, and `current` is the one that it now calls."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor


class Program(Protocol):
    """From a part's inputs to new tensors that hold its results, on the engine's device.

    Several threads may call it at once. It raises `EngineFailure` if it cannot compute them.
    """

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]: ...


def layers_of(program: Program | None) -> Iterator[Program]:
    """The program, and each one inside it."""
    while program is not None:
        yield program
        program = getattr(program, "current", None)


def remarks_of(program: Program) -> list[str]:
    """Why it is slower than it might be, for `qfx.inspect`."""
    return [remark for layer in layers_of(program) for remark in getattr(layer, "remarks", ())]
