"""What an engine is, and what an exporter is."""

import abc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

import torch
from torch.fx import GraphModule, Node

from qfx.converters import Builder
from qfx.errors import Error
from qfx.ir.module import Module

Runner = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], None]
"""Computes from the inputs into the outputs. All are contiguous, and on the engine's device.

It may be called from several threads at once, and writes to no tensor after it returns.
"""


class EngineFailure(Error):
    """An engine could not compile or run a valid part. PyTorch runs it, with a warning."""


class Engine(abc.ABC):
    """A builder and a way to run what it built. Subclasses are frozen dataclasses of options.

    Attributes:
        name: For reports.
        static_shapes: How many input shapes get a program of their own before one with dynamic
            shapes serves the rest. None if the engine has no dynamic shapes.
        verify: Whether each program's first result is compared with the graph's.
    """

    name: ClassVar[str]
    static_shapes: ClassVar[int | None] = None
    verify: bool = False

    @abc.abstractmethod
    def builder(self) -> Builder:
        """A new, empty builder."""

    @abc.abstractmethod
    def compile(self, part: GraphModule) -> Runner:
        """Compile a graph of flat tensors, starting from `build(part, self.builder())`."""

    def device(self) -> torch.device:
        """Where the engine runs. It raises an Error if it cannot run on this machine."""
        return torch.device("cpu")

    def check(self, graph: Module) -> None:
        """Raise an Error if the options do not fit this graph."""
        return

    def slow_layers(self, graph: GraphModule) -> dict[Node, str]:
        """The quantized layers that the engine must compute in float here, each with the reason."""
        return {}

    def int8_multiply_adds(self, part: GraphModule) -> int | None:
        """How many of a part's multiply-adds its kernels do in int8, if the engine can tell."""
        return None


class Exporter(Protocol):
    """Writes one kind of engine file, with dynamic shapes if `dynamic` is set."""

    dynamic: ClassVar[bool]

    def builder(self) -> Builder: ...

    def write(self, graph: Module, path: Path) -> None: ...
