"""What lets a graph stand in for a library's model, without the compiler knowing the library."""

import abc
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from torch import nn

from qfx.ir.calls.cache import Cache
from qfx.ir.types import Anything


class Padding(NamedTuple):
    """Zeros on this axis of an input, and on all that have its size, change no other result."""

    input: str
    axis: int
    before: bool = False


class Interface(abc.ABC):
    """Translates between the calls that the library makes and the one that was captured.

    Attributes:
        name: The model's class, by which the library may recognise it.
        plain: The graph's inputs that a batch of data had.
        has_state: Whether it gives the graph a `Cache`, and takes the new one from it.
        start_empty: The inputs beside the state that have no tokens in a first call.
        padding: How an engine may round sizes up, so that a few programs serve them all.
    """

    name: str
    plain: tuple[str, ...]
    has_state: ClassVar[bool] = False
    start_empty: ClassVar[tuple[str, ...]] = ()
    padding: tuple[Padding, ...] = ()

    @abc.abstractmethod
    def arguments(self, given: dict[str, Anything], signature: Anything) -> dict[str, object]:
        """The graph's arguments for the caller's, by name. It changes none of them."""

    @abc.abstractmethod
    def result(self, own: Anything, cache: Cache | None, given: Mapping[str, Anything]) -> object:
        """The caller's result, from the graph's and its new state."""

    @abc.abstractmethod
    def attribute(self, module: nn.Module, name: str) -> Anything:
        """One of the model's attributes, for a graph or a lowered module. Or AttributeError."""

    def longest(self, name: str) -> int | None:
        """The limit on an input's length, which padding must keep to."""
        return None

    @abc.abstractmethod
    def assign(self, name: str, value: object) -> bool:
        """Set one of the model's settings, and return whether there is such a one."""

    @abc.abstractmethod
    def noted(self, notes: Mapping[str, Anything]) -> Mapping[str, object]:
        """A graph's notes, with those settings as they are now."""

    @abc.abstractmethod
    def __deepcopy__(self, memo: object) -> "Interface":
        """With its own copy of the settings."""
