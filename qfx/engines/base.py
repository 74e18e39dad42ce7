"""What an engine is, and what an exporter is."""

import dataclasses
from pathlib import Path
from typing import ClassVar, Literal, Protocol

import torch
from torch.fx import GraphModule, Node

from qfx.converters import Builder
from qfx.converters.table import dry_run
from qfx.engines.wrappers import Program
from qfx.engines.wrappers.bound import Bound, Runner
from qfx.engines.wrappers.checked import Attempt, Checked
from qfx.errors import Error
from qfx.ir.module import Module
from qfx.ir.numbers.layers import slow_layers

Kernels = Literal["int8", "float8", "compressed"]


@dataclasses.dataclass(frozen=True)
class Traits:
    """What qfx must do for an engine's programs.

    Attributes:
        takes_empty: Whether one with dynamic shapes takes an empty cache. If not, that is padded.
        pads: Whether an encoder's frequent lengths are worth padding to programs of their own.
        inexact_integers: The types of which it rounds or cuts values past 2²⁴.
        has_safeguards: Whether they keep NaN, and refuse bad indices, themselves.
        races_float16: Whether `compare` times them against the model in float16, on this engine.
    """

    takes_empty: bool = False
    pads: bool = False
    inexact_integers: tuple[torch.dtype, ...] = ()
    has_safeguards: bool = False
    races_float16: bool = False


class Engine:
    """Says on which `device` it runs, what is `unsupported`, and what the `program` for a part is.

    With a `builder` and `compile`, it inherits the last two. Subclasses are frozen dataclasses of
    options.

    Attributes:
        name: For reports.
        static_shapes: How many input shapes get a program of their own, beside the one with
            dynamic shapes. None if the engine has no dynamic shapes.
        verify: Whether each program's first results are compared with the graph's.
    """

    name: ClassVar[str]
    static_shapes: ClassVar[int | None] = None
    verify: bool = False

    @property
    def traits(self) -> Traits:
        return Traits()

    def device(self) -> torch.device:
        """Where the engine runs. It raises an Error if it cannot run on this machine."""
        return torch.device("cpu")

    def unsupported(self, graph: GraphModule) -> tuple[dict[Node, str], set[Node]]:
        """The nodes that it cannot run, with the reasons, and those that it takes as constants."""
        return dry_run(graph, self.builder())

    def program(self, part: GraphModule) -> Program:
        """What runs a graph of flat tensors. It compiles when it is first called."""
        program = Bound(part, self)
        return Checked(part, self.name, [Attempt(program)]) if self.verify else program

    def stateful(self, part: Module, count: int) -> Program | None:
        """A program that holds the last `count` inputs and outputs, if the engine can.

        If it has a method `takes(inputs)`, it gets only the calls for which that is true.
        """
        return None

    def builder(self) -> Builder:
        """A new, empty builder."""
        raise Error(f"{type(self).__name__} has no builder. Give it `builder` and `compile`.")

    def compile(self, part: GraphModule) -> Runner:
        """Compile a graph of flat tensors, starting from `build(part, self.builder())`."""
        raise Error(f"{type(self).__name__} cannot compile. Give it `builder` and `compile`.")

    def check(self, graph: Module) -> None:
        """Raise an Error if the options do not fit this graph."""
        return

    def slow_layers(self, graph: GraphModule) -> dict[Node, str]:
        """The quantized layers that the engine must compute in float here, each with the reason."""
        return slow_layers(graph)

    def multiply_adds(self, part: GraphModule, kernels: Kernels) -> int | None:
        """How many of a part's multiply-adds are in such kernels, if the engine can tell."""
        return None


class Exporter(Protocol):
    """Writes one kind of engine file, with dynamic shapes if `dynamic` is set."""

    dynamic: ClassVar[bool]

    def builder(self) -> Builder: ...

    def write(self, graph: Module, path: Path) -> None: ...
