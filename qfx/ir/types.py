"""The few things that have no static type. Nothing else in qfx is `Any`, and mypy holds that."""

from collections.abc import Callable
from typing import Any, TypeAlias

Runtime: TypeAlias = Any  # type: ignore[explicit-any]
"""What an ATen op takes or returns: a tensor, a number, a node or a list, as its schema says."""

Handle: TypeAlias = Any  # type: ignore[explicit-any]
"""An object of a library without type hints, such as an engine's tensor or a SymPy expression."""

Anything: TypeAlias = Any  # type: ignore[explicit-any]
"""A value of the user's that qfx only passes on or takes apart: a batch, or a model's result."""

Function: TypeAlias = Callable[..., Runtime]  # type: ignore[explicit-any]
"""An op, a converter or a rewrite: its arguments are those of some op's schema."""
