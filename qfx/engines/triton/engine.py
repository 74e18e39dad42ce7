"""The triton engine: its options, and the wrappers that make its programs."""

import dataclasses

import torch
import triton
from torch.fx import GraphModule, Node

from qfx.engines import fixed_cache, precisions
from qfx.engines.base import Engine, Kernels, Traits
from qfx.engines.triton import ops
from qfx.engines.triton.gpu import Gpu
from qfx.engines.triton.programs import Compiler, fused_graph
from qfx.engines.wrappers import Program
from qfx.engines.wrappers.by_shape import ByShape
from qfx.engines.wrappers.replayed import Replayed
from qfx.engines.wrappers.writing import Writing, writes_of
from qfx.errors import Error
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import operand, value_of
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.numbers.formats import FLOAT8
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import quantized_layers, slow_layers
from qfx.passes.fuse.fuse_layers import why_unfused


@dataclasses.dataclass(frozen=True, kw_only=True)
class Triton(Engine):
    """Options of the engine for GPUs.

    Attributes:
        precision: "float16", "bfloat16" or "float32", for the float work of a float32 graph. By
            default, the first of them that the check finds harmless.
        gpu: The GPU's index. By default, that of the graph, or else PyTorch's current one.
        replay: Whether a shape that recurs is replayed as a CUDA graph.
        verify: Whether each program's first results are compared with the graph's.
        tune: Whether the first call times other tiles for each kernel.
        inductor: Whether Inductor compiles what lies between the kernels, or PyTorch runs that op
            by op. By default it does, except on Triton's interpreter.
    """

    precision: str | None = None
    gpu: int | None = None
    replay: bool = True
    verify: bool = True
    tune: bool = False
    inductor: bool | None = None

    name = "triton"
    static_shapes = 0
    traits = Traits(has_safeguards=True, races_float16=True)

    def __post_init__(self) -> None:
        precisions.check_name(self.name, self.precision)
        if self.gpu is None and torch.cuda.is_available():
            object.__setattr__(self, "gpu", torch.cuda.current_device())

    def device(self) -> torch.device:
        if triton.knobs.runtime.interpret:
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise Error(
                "The triton engine needs a GPU, and PyTorch sees none. Run on the CPU with "
                '`engine="openvino"`, or set TRITON_INTERPRET=1 to test its kernels there.'
            )
        if self.gpu is None or self.gpu not in range(torch.cuda.device_count()):
            raise Error(f"`gpu` is from 0 to {torch.cuda.device_count() - 1}, not {self.gpu!r}.")
        return torch.device("cuda", self.gpu)

    def check(self, graph: Module) -> None:
        gpu = Gpu.of(self.device())
        if gpu.nvidia and gpu.capability < 80:
            raise Error(
                f"The triton engine needs sm_80 or later, and this GPU is {gpu.architecture}. "
                'Use `engine="tensorrt"`.'
            )
        for layer in quantized_layers(graph):
            dtype = qdq.format_in(operand(layer)).dtype
            recoded = dtype == torch.float8_e4m3fn and torch.float8_e4m3fnuz in gpu.formats
            if dtype in FLOAT8 and dtype not in gpu.formats and not recoded:
                other = "gpu-fp8" if len(gpu.formats) > 1 else "gpu"
                raise Error(
                    f"{describe(layer)} is in {dtype}, which this GPU ({gpu.architecture}) cannot "
                    f"multiply. Quantize the model with `target={other!r}`."
                )

    def unsupported(self, graph: GraphModule) -> tuple[dict[Node, str], set[Node]]:
        return {}, set(graph.graph.find_nodes(op="get_attr"))

    def program(self, part: GraphModule) -> Program:
        if writes_of(part):
            return Writing(part, self.program)
        return precisions.checked(self, part, lambda own: own._unchecked(part), everywhere=False)

    def stateful(self, part: Module, count: int) -> Program | None:
        return fixed_cache.for_decoder(part, count, self)

    def narrower(self, part: GraphModule) -> list[str]:
        """The interpreter's casts to bfloat16 do not round."""
        return ["float16"] if Gpu.of(self.device()).interpreted else ["float16", "bfloat16"]

    def _unchecked(self, part: GraphModule) -> Program:
        precision = precisions.DTYPES[self.precision or "float32"]
        device = self.device()
        inductor = device.type == "cuda" if self.inductor is None else self.inductor
        program = ByShape(Compiler(part, device, precision, inductor, self.tune))
        return Replayed(program, device) if self.replay and device.type == "cuda" else program

    def slow_layers(self, graph: GraphModule) -> dict[Node, str]:
        def lacking(layer: Node, _: Grid) -> str | None:
            return (why := why_unfused(layer)) and f"such a layer: {why}"

        return slow_layers(graph, why_unfused, lacking)

    def multiply_adds(self, part: GraphModule, kernels: Kernels) -> int:
        """Of the layers that become kernels, by the type of their inputs."""
        nodes = fused_graph(part, Gpu.of(self.device()), torch.float32).graph.nodes
        layers = (x for x in nodes if x.target in (ops.PRODUCT, ops.DEPTHWISE, ops.EXPERTS))
        own = (x for x in layers if _kind(value_of(x.args[0]).dtype) == kernels)
        return sum(node.meta.get("multiply_adds", 0) for node in own)


def _kind(operand: torch.dtype) -> Kernels:
    return "compressed" if operand.itemsize > 1 else "float8" if operand in FLOAT8 else "int8"
