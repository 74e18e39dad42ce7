"""State that lasts from one call to the next, which an engine may keep on its own side."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from qfx.ir.types import Runtime


class Held:
    """All of a graph's state, as the last input of a program or as its last output.

    This class holds tensors. An engine's subclass holds its own copy, which the next call uses up.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors

    @property
    def shape(self) -> Sequence[int]:
        """The first tensor's, from which the others' follow."""
        return self._tensors[0].shape

    def read(self) -> list[Tensor]:
        return self._tensors

    def reorder(self, rows: Tensor) -> None:
        self._tensors = [x.index_select(0, rows.to(x.device)) for x in self._tensors]


def unpacked(values: Sequence[Runtime]) -> Sequence[Runtime]:
    """A program's inputs or outputs, with the state as tensors."""
    return [*values[:-1], *values[-1].read()] if values and isinstance(values[-1], Held) else values


class Cache:
    """Stands in for a model's last argument, if that is a list whose tensors the model replaces.

    A lowered module leaves them with the engine between calls, if that can keep state. One cache
    serves one sequence of calls, and so one thread at a time.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.held = Held(list(tensors))
        self.count = len(self.held.read())
        self.checked_by: object = None

    @property
    def in_engine(self) -> bool:
        return type(self.held) is not Held

    @property
    def tensors(self) -> list[Tensor]:
        """The list itself, to read or to change. It is copied out of an engine that holds it."""
        if self.in_engine:
            self.held = Held(self.held.read())
        return self.held.read()

    @property
    def shape(self) -> Sequence[int]:
        """The first tensor's shape, which needs no copy."""
        return self.held.shape

    def take(self, outputs: Sequence[Runtime]) -> None:
        """The new state, which is the end of a program's outputs."""
        self.held = (
            outputs[-1] if isinstance(outputs[-1], Held) else Held([*outputs[-self.count :]])
        )

    def reorder(self, rows: Tensor) -> None:
        """Select these rows of each tensor, as a beam search does."""
        self.held.reorder(rows)

    def __reduce__(self) -> tuple[type["Cache"], tuple[list[Tensor]]]:
        return Cache, (self.held.read(),)
