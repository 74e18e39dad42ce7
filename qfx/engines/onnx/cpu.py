"""What the CPU engines have in common."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import onnx
import torch
from torch.fx import GraphModule, Node

from qfx.converters import Network, build
from qfx.engines.base import Engine, Kernels, Traits
from qfx.engines.onnx.builder import OnnxBuilder
from qfx.engines.onnx.cpu_builder import CpuBuilder
from qfx.engines.wrappers import Program
from qfx.engines.wrappers.bound import Bound, Runner
from qfx.engines.wrappers.tuned import Tuned
from qfx.errors import EngineFailure, Error
from qfx.formats.atomic import PathLike
from qfx.ir.edit import literal, operand, value_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import slow_layers, why_scores_in_float
from qfx.ir.roles import role_of
from qfx.ir.types import Anything, Function

Weights = Mapping[str, torch.Tensor]
"""The constants that a model leaves out, by name. Programs read them in place, and never write."""

_Program = TypeVar("_Program", bound=Runner)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CpuEngine(Engine, Generic[_Program]):
    """An engine that runs ONNX on the CPU.

    Attributes:
        threads: How many threads one call uses. By default, as many as PyTorch's.
        verify: Whether each program's first result is compared with the graph's.
        tune: Whether each program's first call times its equivalent forms, and keeps the fastest.
        rivals: Other engines on the CPU, which `tune` times too.
    """

    threads: int | None = None
    verify: bool = True
    tune: bool = False
    rivals: Sequence["CpuEngine[Anything]"] = ()

    static_shapes = 4

    @property
    def traits(self) -> Traits:
        return Traits(takes_empty=True)

    def __post_init__(self) -> None:
        if self.threads is not None and not (isinstance(self.threads, int) and self.threads > 0):
            raise Error(f"`threads` must be a positive number, not {self.threads!r}.")
        if not isinstance(self.tune, bool):
            raise Error(f"`tune` is True or False, not {self.tune!r}.")
        rivals = self.rivals if isinstance(self.rivals, Sequence) else [self.rivals]
        if rivals is not self.rivals or not all(isinstance(x, CpuEngine) for x in rivals):
            raise Error(f"`rivals` is a list of CPU engines, such as `fast.engine`, not {rivals}.")

    @abc.abstractmethod
    def builder(self) -> OnnxBuilder: ...

    @abc.abstractmethod
    def load(self, model: onnx.ModelProto, weights: Weights) -> _Program:
        """Compile a model, which this may edit, or raise `EngineFailure`."""

    @abc.abstractmethod
    def int8_kernels(self, model: onnx.ModelProto, weights: Weights) -> Iterable[str]:
        """For each int8 kernel of a model, text with the names of the ONNX nodes behind it."""

    def program(self, part: GraphModule) -> Program:
        if not self.tune:
            return self._untuned(part)
        first = dataclasses.replace(self, tune=False, rivals=())
        return Tuned(part, first, functools.partial(self._changes, part))

    def _untuned(self, part: GraphModule) -> Program:
        return super().program(part)

    def trial(self, part: GraphModule) -> Program:
        return Bound(part, self)

    def cache_entry(self, part: GraphModule) -> tuple[PathLike, str] | None:
        """The folder and the key under which what is made of a part on this machine is kept."""
        return None

    def forms(self, part: GraphModule, exact: bool) -> Mapping[str, Mapping[str, object]]:
        """Changes of options that may be faster here, by name. If `exact`, none rounds more."""
        return {}

    def _changes(self, part: GraphModule, exact: bool) -> dict[str, Function]:
        forms = self.forms(part, exact).items()
        changes: dict[str, Function] = {
            name: functools.partial(dataclasses.replace, **options) for name, options in forms
        }
        for rival in self.rivals:
            whole = not rival.unsupported(part)[0]
            if whole and rival.slow_layers(part).keys() <= self.slow_layers(part).keys():
                plain = dataclasses.replace(rival, tune=False, rivals=())
                changes[repr(rival)] = lambda _, plain=plain: plain
        return changes

    def compile(self, part: GraphModule) -> _Program:
        return self._compile(part, self.builder())

    def _compile(self, part: GraphModule, builder: OnnxBuilder) -> _Program:
        try:
            return self.load(*self._build(part, builder))
        except EngineFailure:
            self._check_options()
            raise

    def _build(self, part: GraphModule, builder: OnnxBuilder) -> tuple[onnx.ModelProto, Weights]:
        builder.shares_weights = self._shares_weights()
        return build(part, builder), builder.weights

    def _shares_weights(self) -> bool:
        return True

    def _check_options(self) -> None:
        """If a model that does nothing fails to compile, the options are at fault."""
        builder = self.builder()
        try:
            self.load(builder.finish([Network(builder).input("x", (1,), torch.float32)]), {})
        except EngineFailure as failure:
            raise Error(f"{failure}. Check the engine's options, such as `config`.") from failure

    def slow_layers(self, graph: GraphModule) -> dict[Node, str]:
        return slow_layers(graph, self.why_in_float, self.lacks_kernel, self._why_scores_in_float)

    def why_in_float(self, layer: Node) -> str | None:
        formats = [qdq.format_in(operand(layer, i)) for i in (0, 1)]
        if not all(number.integer for number in formats):
            return "there are no FP8 kernels for the CPU"
        wide = any(number.bits > 8 for number in formats)
        return "there are no kernels for 16-bit integers" if wide else None

    def _why_scores_in_float(self, attention: Node) -> str | None:
        if operand(operand(attention, 1)).target is not qdq.Q:
            return "its key is a constant, or has more than one scale"
        return why_scores_in_float(attention) or self.why_in_float(attention)

    def lacks_kernel(self, layer: Node, grid: Grid) -> str | None:
        if role_of(layer) == "experts" and value_of(layer).shape[1] < literal(layer, 3):
            return "experts, and computes all of them for each token"
        if (
            role_of(layer) not in ("linear", "matmul", "experts")
            or value_of(layer.args[1]).ndim != 2
        ):
            return "a compressed weight that is not a matrix"
        return why_not_plain(grid)

    def multiply_adds(self, part: GraphModule, kernels: Kernels) -> int | None:
        return self._multiply_adds(part, self.int8_kernels) if kernels == "int8" else None

    def _multiply_adds(
        self, part: GraphModule, kernels: Callable[[onnx.ModelProto, Weights], Iterable[str]]
    ) -> int | None:
        if not isinstance(builder := self.builder(), CpuBuilder):
            return None
        found = builder.products_in(kernels(*self._build(part, builder)))
        return sum(product.multiply_adds for product in found)


def why_not_plain(grid: Grid) -> str | None:
    plain = grid.format.integer and grid.format.bits <= 8
    return None if plain else f"a weight in {grid.format.name}"
