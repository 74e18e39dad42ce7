"""What an engine is, and what an exporter is."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

import torch
from torch.fx import GraphModule, Node

from qfx.converters import Builder
from qfx.converters.table import dry_run
from qfx.engines import precisions
from qfx.engines.wrappers import Program
from qfx.engines.wrappers.bound import Bound, Runner
from qfx.engines.wrappers.checked import Attempt, Checked
from qfx.errors import EngineFailure, Error
from qfx.formats.atomic import PathLike
from qfx.ir.grid import Grid
from qfx.ir.layers import compressed_layers, has_quantized_scores, quantized_layers
from qfx.ir.module import Module


class Request(Protocol):
    """One copy of a program's state, on the engine's side. One thread at a time uses it."""

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """From the inputs that are not state to the outputs that are not."""

    def write(self, state: Sequence[torch.Tensor]) -> None: ...

    def read(self) -> list[torch.Tensor]: ...

    def reorder(self, rows: torch.Tensor) -> None: ...


Stateful = Callable[[], Request]
"""A program that keeps state. It makes a request for each sequence of calls."""


class Engine:
    """Says on which `device` it runs, what is `unsupported`, and what the `program` for a part is.

    An engine with a `builder` and `compile` needs neither of the last two. Subclasses are frozen
    dataclasses of options.

    Attributes:
        name: For reports.
        static_shapes: How many input shapes get a program of their own before one with dynamic
            shapes serves the rest. None if the engine has no dynamic shapes.
        takes_empty: Whether a program with dynamic shapes takes a cache that is still empty.
        keeps_state: Whether it has `compile_stateful`.
        inexact_integers: The types of which it rounds or cuts values past 2²⁴.
        has_safeguards: Whether its programs themselves keep NaN, and refuse bad indices.
        narrows_everything: Whether a `precision` holds for all float ops, and not only products.
        precision: The name of the type of its float work, if the user has chosen one.
        verify: Whether each program's first result is compared with the graph's.
        tune: Whether each program's first call times its `forms`, and then its `rivals`.
    """

    name: ClassVar[str]
    static_shapes: ClassVar[int | None] = None
    takes_empty: ClassVar[bool] = False
    keeps_state: ClassVar[bool] = False
    inexact_integers: ClassVar[tuple[torch.dtype, ...]] = ()
    has_safeguards: ClassVar[bool] = False
    narrows_everything: ClassVar[bool] = True
    precision: str | None = None
    verify: bool = False
    tune: bool = False
    rivals: Sequence["Engine"] = ()

    def device(self) -> torch.device:
        """Where the engine runs. It raises an Error if it cannot run on this machine."""
        return torch.device("cpu")

    def unsupported(self, graph: GraphModule) -> tuple[dict[Node, str], set[Node]]:
        """The nodes that it cannot run, with the reasons, and those that it takes as constants."""
        return dry_run(graph, self.builder())

    def program(self, part: GraphModule) -> Program:
        """What runs a graph of flat tensors. It compiles when it is first called."""
        make = functools.partial(self._in, part)
        if not self.verify:
            return make(None)
        if self.precision:
            rounding = precisions.as_chosen(self.precision)
            return Checked(part, self.name, [Attempt(make(None), rounding)])
        found = precisions.attempts(part, self.narrower(part), make, self.narrows_everything)
        return Checked(part, self.name, found)

    def narrower(self, part: GraphModule) -> Sequence[str]:
        """The precisions that are faster than float32, to be tried in turn if none was chosen."""
        return ()

    def _in(self, part: GraphModule, precision: str | None) -> Program:
        own = dataclasses.replace(self, precision=precision) if precision else self  # type: ignore[type-var]
        return own._unchecked(part)

    def _unchecked(self, part: GraphModule) -> Program:
        return Bound(part, self.builder(), self.compile, self.device())

    def builder(self) -> Builder:
        """A new, empty builder."""
        raise Error(f"{type(self).__name__} has no builder. Give it `builder` and `compile`.")

    def compile(self, part: GraphModule) -> Runner:
        """Compile a graph of flat tensors, starting from `build(part, self.builder())`."""
        raise Error(f"{type(self).__name__} cannot compile. Give it `builder` and `compile`.")

    def compile_stateful(self, graph: GraphModule, state: Sequence[tuple[int, int]]) -> Stateful:
        """Compile a graph whose last inputs are replaced by its last outputs, in these pairs."""
        raise EngineFailure(f"{self.name} keeps no state")

    def forms(self, part: GraphModule, exact: bool) -> Mapping[str, Mapping[str, object]]:
        """Changes of options that may be faster here, by name. If `exact`, none rounds more."""
        return {}

    def cache_entry(self, part: GraphModule) -> tuple[PathLike, str] | None:
        """The folder and the key under which what is made of a part on this machine is kept."""
        return None

    def for_callers(self, count: int) -> "Engine | None":
        """Options that suit so many calls at once, if these would make them wait for each other."""
        return None

    def pays_to_pad(self) -> bool:
        """Whether dynamic shapes cost it more than a few further tokens would."""
        return False

    def check(self, graph: Module) -> None:
        """Raise an Error if the options do not fit this graph."""
        return

    def slow_layers(self, graph: GraphModule) -> dict[Node, str]:
        """The quantized layers that the engine must compute in float here, each with the reason."""
        found = {node: self.why_in_float(node) for node in quantized_layers(graph)}
        for node, grid in compressed_layers(graph).items():
            lacking = self.lacks_kernel(node, grid)
            found[node] = lacking and f"it has no kernel for {lacking}"
        for node in filter(has_quantized_scores, graph.graph.nodes):
            found[node] = self._why_scores_in_float(node)
        return {node: why for node, why in found.items() if why}

    def _why_scores_in_float(self, attention: Node) -> str | None:
        return "it has no kernel for attention with a quantized query and key"

    def why_in_float(self, layer: Node) -> str | None:
        """Why a layer whose operands are both quantized gets no such kernel, if that is known."""
        return None

    def lacks_kernel(self, layer: Node, grid: Grid) -> str | None:
        """What sort of weight a layer has, if the engine cannot keep it compressed."""
        return None

    def int8_multiply_adds(self, part: GraphModule) -> int | None:
        """How many of a part's multiply-adds its kernels do in int8, if the engine can tell."""
        return None

    def compressed_multiply_adds(self, part: GraphModule) -> int | None:
        """Likewise, how many are in kernels that take float inputs and compressed weights."""
        return None

    def float8_multiply_adds(self, part: GraphModule) -> int | None:
        """Likewise, how many are in FP8."""
        return None


class Exporter(Protocol):
    """Writes one kind of engine file, with dynamic shapes if `dynamic` is set."""

    dynamic: ClassVar[bool]

    def builder(self) -> Builder: ...

    def write(self, graph: Module, path: Path) -> None: ...
