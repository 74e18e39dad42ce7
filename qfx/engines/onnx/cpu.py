"""What the CPU engines have in common."""

import abc
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qfx.converters import Network, Window, build
from qfx.engines.base import Engine, EngineFailure, Runner
from qfx.engines.onnx.cpu_builder import CpuBuilder
from qfx.errors import Error
from qfx.ir import qdq
from qfx.ir.edit import nodes_in, value_of
from qfx.ir.grid import Grid
from qfx.ir.roles import WEIGHTED, role_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class CpuEngine(Engine):
    """An engine that runs ONNX on the CPU.

    Attributes:
        threads: How many threads one call uses. By default, as many as PyTorch's.
        verify: Whether each program's first result is compared with the graph's.
    """

    threads: int | None = None
    verify: bool = True

    static_shapes = 4

    def __post_init__(self) -> None:
        if self.threads is not None and not (isinstance(self.threads, int) and self.threads > 0):
            raise Error(f"`threads` must be a positive number, not {self.threads!r}.")

    @abc.abstractmethod
    def load(self, model: bytes) -> Runner:
        """Compile a serialized ONNX model, or raise `EngineFailure`."""

    @abc.abstractmethod
    def int8_kernels(self, model: bytes) -> Iterable[str]:
        """For each int8 kernel that it would run, text with the names of the nodes behind it."""

    def compile(self, part: GraphModule) -> Runner:
        return self._load_part(build(part, self.builder()).SerializeToString())

    def _load_part(self, model: bytes) -> Runner:
        try:
            return self.load(model)
        except EngineFailure:
            self._check_options()
            raise

    def _check_options(self) -> None:
        """If a model that does nothing fails to compile, the options are at fault."""
        net = Network(self.builder())
        try:
            self.load(net.builder.finish([net.input("x", (1,), torch.float32)]).SerializeToString())
        except EngineFailure as failure:
            raise Error(f"{failure}. Check the engine's options, such as `config`.") from failure

    def slow_layers(self, graph: GraphModule) -> dict[Node, str]:
        return {node: why for node in quantized_layers(graph) if (why := self.why_in_float(node))}

    def why_in_float(self, layer: Node) -> str | None:
        """Why a layer whose operands are both quantized gets no int8 kernel, if that is known."""
        integers = [x.args[0] for x in nodes_in(layer.args[:2])]
        wide = any(value_of(x).dtype.itemsize > 1 for x in integers)
        return "there are no kernels for 16-bit integers" if wide else None

    def int8_multiply_adds(self, part: GraphModule) -> int | None:
        builder: Any = self.builder()
        kernels = self.int8_kernels(build(part, builder).SerializeToString())
        return sum(product.multiply_adds for product in builder.products_in(kernels))


def quantized_layers(graph: GraphModule) -> list[Node]:
    layers = [node for node in graph.graph.nodes if role_of(node) in (*WEIGHTED, "matmul")]
    return [node for node in layers if all(map(qdq.is_dequantize, node.args[:2]))]


@functools.cache
def saturates(engine: type[CpuEngine]) -> bool:
    """Try the engine's kernels on the largest operands.

    The CPU's flags would not do: an engine may not use them, or may have been told not to.
    """
    builder = CpuBuilder(engine.name, saturates=False)
    net = Network(builder)

    def grid(scale: float, dtype: torch.dtype) -> Grid:
        info = torch.iinfo(dtype)
        return Grid(torch.tensor(scale), torch.tensor(0), None, info.min, info.max, dtype)

    def rounded(x: Any, scale: float) -> Any:
        to = grid(scale, torch.uint8)
        return net.dequantize(net.quantize(x, to), to, torch.float32)

    x = rounded(net.input("x", (1, 16, 4, 4), torch.float32), 1 / 255)
    integers = net.constant(torch.full((16, 16, 1, 1), 127, dtype=torch.int8))
    weight = net.dequantize(integers, grid(1 / 127, torch.int8), torch.float32)
    window = Window((1, 1), (1, 1), (0, 0), (0, 0), (1, 1))
    conv = rounded(net.emit(builder.conv, x.shape, x, weight, None, window, 1), 1 / 8)
    outputs = [torch.empty(1, 16, 4, 4, dtype=torch.float32, device="cpu")]
    run = engine(threads=1).load(builder.finish([conv]).SerializeToString())
    run([torch.ones_like(outputs[0])], outputs)
    return bool((outputs[0] - 16).abs().max() > 1)
