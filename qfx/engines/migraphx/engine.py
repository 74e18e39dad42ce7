"""MIGraphX, on an AMD GPU or on its reference target."""

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import ClassVar

import torch
from torch.fx import GraphModule, Node

from qfx.converters import build
from qfx.engines import precisions, wrappers
from qfx.engines.base import Engine, Traits
from qfx.engines.cache import cached, fingerprint
from qfx.engines.migraphx import binding as migraphx_c
from qfx.engines.migraphx.binding import Program
from qfx.engines.migraphx.builder import MIGraphXBuilder
from qfx.engines.migraphx.runner import Runner
from qfx.engines.wrappers.bound import Bound
from qfx.engines.wrappers.raced import Raced
from qfx.errors import EngineFailure, Error, warn
from qfx.formats.atomic import PathLike
from qfx.ir.edit import nodes_in, value_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import slow_layers
from qfx.ir.roles import role_of

_FLOAT8 = {
    torch.float8_e4m3fnuz: ("gfx94",),
    torch.float8_e4m3fn: ("gfx94", "gfx95", "gfx12"),
    torch.float8_e5m2: ("gfx95", "gfx12"),
}
"""The GPUs that multiply each. For gfx94, MIGraphX recodes the second as the first."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options:
    precision: str | None = None

    def __post_init__(self) -> None:
        precisions.check_name("migraphx", self.precision)
        migraphx_c.library()

    def builder(self) -> MIGraphXBuilder:
        return MIGraphXBuilder(precisions.narrowed(self.precision))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MxrFile(_Options):
    """Writes the uncompiled program, for the example's shapes."""

    dynamic: ClassVar[bool] = False

    def write(self, graph: GraphModule, path: Path) -> None:
        build(graph, self.builder()).save(path)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MIGraphX(_Options, Engine):
    """Options of MIGraphX.

    Attributes:
        precision: "float16" or "bfloat16" runs all work that is not in int8 in that type. With
            "float32", each tensor keeps the type that it has in the graph. By default, float16 on
            a GPU if the check finds it harmless.
        target: "gpu", or "ref", which is MIGraphX's slow reference on the CPU. By default "gpu" if
            there is one, and otherwise "ref" with a warning.
        gpu: The GPU's index. By default, PyTorch's current one.
        exhaustive_tune: Whether to try every kernel, which takes far longer to compile.
        cache_dir: A folder that keeps compiled programs between processes.
        verify: Whether each program's first result is compared with the graph's.
    """

    target: str | None = None
    gpu: int | None = None
    exhaustive_tune: bool = False
    cache_dir: PathLike | None = None
    verify: bool = True

    name = "migraphx"

    @property
    def traits(self) -> Traits:
        """On a GPU it holds int64 as float32."""
        return Traits(inexact_integers=(torch.int64,) if self._on_gpu() else ())

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target not in (None, "gpu", "ref"):
            raise Error(f"migraphx's target is 'gpu' or 'ref', not {self.target!r}.")

    def builder(self) -> MIGraphXBuilder:
        builder = super().builder()
        builder.for_ref = not self._on_gpu()
        return builder

    def _on_gpu(self) -> bool:
        return self.target != "ref" and bool(torch.version.hip) and torch.cuda.is_available()

    def device(self) -> torch.device:
        return self._device

    @functools.cached_property
    def _device(self) -> torch.device:
        if self._on_gpu():
            gpu = torch.cuda.current_device() if self.gpu is None else self.gpu
            if gpu not in range(torch.cuda.device_count()):
                raise Error(f"`gpu` is from 0 to {torch.cuda.device_count() - 1}, not {gpu!r}.")
            migraphx_c.check_gpu_target()
            return torch.device("cuda", gpu)
        if self.target != "ref" and (self.target or self.gpu is not None):
            raise Error(
                "PyTorch sees no AMD GPU. Install PyTorch's build for ROCm, or use `target='ref'` "
                "to check results on the CPU."
            )
        if self.target is None:
            _warn_of_ref()
        return torch.device("cpu")

    def narrower(self, part: GraphModule) -> list[str]:
        return ["float16"] if self._on_gpu() else []

    def program(self, part: GraphModule) -> wrappers.Program:
        program = precisions.checked(self, part, lambda own: Bound(part, own))
        races = self._on_gpu() and self.verify
        return Raced(program, part, self.name, lambda other: other) if races else program

    def slow_layers(self, graph: GraphModule) -> dict[Node, str]:
        return slow_layers(graph, self._why_in_float, self._lacks_kernel)

    def _why_in_float(self, layer: Node) -> str | None:
        """These are the cases that `simplify_qdq` leaves alone."""
        role, operands = role_of(layer), nodes_in(layer.args[:2])
        if role == "conv_transpose":
            return "MIGraphX has no int8 transposed convolution"
        formats = [qdq.format_in(x) for x in operands]
        if any(number.bits > 8 for number in formats):
            return "MIGraphX has integer kernels for 8 bits only"
        if len({number.integer or number.dtype for number in formats}) > 1:
            return "MIGraphX's FP8 kernels take both operands in one format"
        if self._on_gpu() and (why := why_not_in_float8(formats[0].dtype, _gfx(self.device()))):
            return why
        x, weight = (grid and grid.axis for grid in map(Grid.of, operands))
        output_axis = value_of(operands[1]).ndim - 1 if role == "matmul" else 0
        if x is not None or weight not in (None, output_axis):
            return "its int8 kernels take per-channel scales only for a weight's output channels"
        return None

    def _lacks_kernel(self, layer: Node, grid: Grid) -> str | None:
        if not grid.format.integer and grid.format.packed:
            return "FP4"
        if not grid.format.packed:
            return f"a weight in {grid.format.name} and an input in float"
        return "a 4-bit weight of odd width" if value_of(layer.args[1]).shape[-1] % 2 else None

    def compile(self, part: GraphModule) -> Runner:
        device = self.device()
        target = "gpu" if device.type == "cuda" else "ref"

        def make() -> Program:
            program = build(part, self.builder())
            try:
                program.compile(target, self.exhaustive_tune)
            except Error as error:
                raise EngineFailure(f"the part that holds it does not compile. {error}") from error
            return program

        def entry() -> tuple[Program, bytes]:
            return (program := make()), program.to_bytes()

        names = [node.name for node in part.graph.find_nodes(op="placeholder")]
        # A program belongs to the GPU that is current when it is made.
        with torch.cuda.device(device) if target == "gpu" else contextlib.nullcontext():
            if self.cache_dir is None:
                return Runner(make(), names, device)
            options = self.precision, self.exhaustive_tune, target, names
            key = fingerprint(part, self.name, options, _platform(device))
            return Runner(cached(self.cache_dir, key, entry, Program.from_bytes), names, device)


def why_not_in_float8(dtype: torch.dtype, gfx: str) -> str | None:
    if dtype not in _FLOAT8 or gfx.startswith(_FLOAT8[dtype]):
        return None
    other = "migraphx-fp8" if gfx.startswith(_FLOAT8[torch.float8_e4m3fn]) else "migraphx"
    return f"this GPU ({gfx}) does not multiply {dtype}. Quantize with target={other!r}"


def _gfx(device: torch.device) -> str:
    return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]


@functools.cache
def _warn_of_ref() -> None:
    warn(
        "PyTorch sees no AMD GPU, so MIGraphX runs on its `ref` target, which is for checking "
        "results and not for speed. `target='ref'` chooses that without this warning."
    )


def _platform(device: torch.device) -> list[object]:
    """What else a compiled program depends on. An empty program records the library's version."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("MIGRAPHX_"))
    facts: list[object] = [Program().to_bytes(), settings]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts += [torch.version.hip, gpu.name, gpu.gcnArchName, gpu.multi_processor_count]
    return facts
