"""TensorRT: building engines, running them, and writing them to files."""

import bisect
import dataclasses
import functools
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import ClassVar

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from qfx.converters import build
from qfx.converters.builder import output_names
from qfx.engines import fixed_cache, precisions, wrappers
from qfx.engines.base import Engine
from qfx.engines.cache import cached, fingerprint
from qfx.engines.tensorrt import binding as library
from qfx.engines.tensorrt import profile as profiles
from qfx.engines.tensorrt.builder import TensorRTBuilder, has_kernel
from qfx.engines.tensorrt.profile import Profile, Request
from qfx.engines.tensorrt.runner import Context, check_not_capturing
from qfx.engines.wrappers.bound import Bound
from qfx.engines.wrappers.raced import Raced
from qfx.engines.wrappers.replayed import Replayed
from qfx.errors import EngineFailure, Error, warn
from qfx.formats.atomic import PathLike
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import operand, results_of, value_of
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import quantized_layers, slow_layers
from qfx.ir.roles import is_product, role_of
from qfx.ir.types import Handle

_INSTEAD = "Use `engine='triton'`, or the package `tensorrt`."
_UNUSED_PROFILE = (
    "`profile` has no effect, and each shape gets an engine of its own: the graph's sizes are "
    "fixed, or TensorRT cannot run all of it when they vary. `qfx.export` names the ops at fault."
)
_log = logging.getLogger("qfx.tensorrt")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Options:
    """How an engine is built.

    Attributes:
        precision: "float16" or "bfloat16" runs all work that is not in int8 in that type. With
            "float32", each tensor keeps the type that it has in the graph. So it does by default
            in a file. Otherwise the check chooses.
        profile: The least, the usual and the greatest batch size, or a dict from an input's name
            to those three shapes.
        optimization_level: From 0, the quickest build, to 5, the widest search for kernels.
        package: "tensorrt" or "tensorrt-rtx". By default, the one that is installed.
    """

    precision: str | None = None
    profile: Request | None = None
    optimization_level: int = 3
    package: str | None = None

    def __post_init__(self) -> None:
        precisions.check_name("tensorrt", self.precision)
        if type(self.optimization_level) is not int or not 0 <= self.optimization_level <= 5:
            raise Error(f"`optimization_level` is from 0 to 5, not {self.optimization_level!r}.")
        library.load(self.package)

    @property
    def trt(self) -> ModuleType:
        return library.load(self.package)

    def builder(self) -> TensorRTBuilder:
        return TensorRTBuilder(self.trt, precisions.narrowed(self.precision))

    def check(self, graph: Module) -> None:
        profiles.check(graph, graph.signature, self.profile)
        if not library.is_early_rtx(self.trt):
            return
        convs = (x for x in quantized_layers(graph) if str(role_of(x)).startswith("conv"))
        if conv := next((x for x in convs if qdq.format_in(operand(x)).integer), None):
            raise Error(
                f"tensorrt-rtx before 1.7 has no int8 conv, as {describe(conv)} is. {_INSTEAD}"
            )
        narrows = self.precision is None and any(map(qdq.is_qdq, graph.graph.nodes))
        products = (x for x in graph.graph.nodes if is_product(x))
        wide = any(value_of(x).dtype == torch.float32 for x in products)
        if wide and not (narrows or precisions.narrowed(self.precision)):
            warn(f"tensorrt-rtx before 1.7 multiplies float32 as TF32, in 11 bits. {_INSTEAD}")

    def configure(self, config: Handle) -> None:
        config.builder_optimization_level = self.optimization_level
        config.clear_flag(self.trt.BuilderFlag.TF32)  # It would round float32 to 11 bits.

    def serialize(self, built: TensorRTBuilder, profile: Profile) -> bytes:
        """Build the engine for a finished network."""
        network, builder = built.network, built.network.builder
        config, shapes = builder.create_builder_config(), builder.create_optimization_profile()
        self.configure(config)
        for name, points in profile.ranges.items():
            shapes.set_shape(name, *points)
        config.add_optimization_profile(shapes)
        with library.errors() as errors:
            serialized = builder.build_serialized_network(network, config)
        if serialized is None:
            raise EngineFailure(
                f"TensorRT cannot build {_failing_node(network, config, errors)}: {errors}. "
                "Check `profile`, keep that layer in float with `exclude=`, or rewrite it."
            )
        return bytes(serialized)


def _failing_node(network: Handle, config: Handle, errors: Sequence[str]) -> str:
    """The node of the layer that an error names, or else of the first that does not build."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]

    def fails(last: int) -> bool:
        for tensor in [network.get_output(index) for index in range(network.num_outputs)]:
            network.unmark_output(tensor)
        head = layers[: last + 1]
        operands = (layer.get_input(i) for layer in head for i in range(layer.num_inputs))
        read = {x.name for x in operands if x is not None}
        for tensor in (layer.get_output(0) for layer in head):
            if tensor.name not in read:
                network.mark_output(tensor)
        return network.builder.build_serialized_network(network, config) is None

    named = [layer for layer in layers if any(layer.name in error for error in errors)]
    if len(named) != 1:  # Two are the ends of a stretch that TensorRT compiles as a whole.
        config.builder_optimization_level = 0
        named = [layers[bisect.bisect_left(range(len(layers) - 1), True, key=fails)]]
    return named[0].name.rpartition(" [")[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineFile(_Options):
    """Writes a serialized engine. With `tensorrt-rtx` that needs no GPU."""

    dynamic: ClassVar[bool] = True

    def write(self, graph: Module, path: Path) -> None:
        self.check(graph)
        shapes = [x.shape for x in graph.signature.inputs]
        profile = profiles.choose(graph, self.profile, shapes, signature=graph.signature)
        if self.profile is not None and not profile.fixed:
            raise Error("`profile` names no size that varies in this graph. Leave it out.")
        path.write_bytes(self.serialize(build(graph, self.builder()), profile))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorRT(_Options, Engine):
    """Options of TensorRT, beyond those of how an engine is built.

    Attributes:
        gpu: The GPU's index. By default, PyTorch's current one.
        cache_dir: A folder that keeps built engines for other processes.
        replay: Whether an engine for one shape is replayed as a CUDA graph.
        verify: Whether each program's first results are compared with the graph's.
    """

    gpu: int | None = None
    cache_dir: PathLike | None = None
    replay: bool = True
    verify: bool = True

    name = "tensorrt"

    @property
    def static_shapes(self) -> int:  # type: ignore[override]
        """An engine for one shape is the fastest, but each has its own copy of the weights."""
        return 2 if self.profile is None else 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpu is None and library.has_gpu():
            object.__setattr__(self, "gpu", torch.cuda.current_device())

    def device(self) -> torch.device:
        if not library.has_gpu():
            raise Error(
                "TensorRT runs only on an NVIDIA GPU, and PyTorch sees none. Write the engine for "
                'another machine with `qfx.export(q, "model.engine")`, or run on the CPU with '
                '`engine="openvino"`.'
            )
        if self.gpu is None or self.gpu not in range(torch.cuda.device_count()):
            raise Error(f"`gpu` is from 0 to {torch.cuda.device_count() - 1}, not {self.gpu!r}.")
        return torch.device("cuda", self.gpu)

    def check(self, graph: Module) -> None:
        if library.refuses(self.trt, self.device()):
            raise Error(f"tensorrt-rtx does not run on an H100 since 1.7. {_INSTEAD}")
        super().check(graph)

    def narrower(self, part: GraphModule) -> list[str]:
        return ["float16"] if self.device().type == "cuda" else []

    def program(self, part: GraphModule) -> wrappers.Program:
        program = precisions.checked(self, part, lambda own: self._replayed(part, Bound(part, own)))
        if self.device().type != "cuda" or not self.verify:
            return program
        return Raced(program, part, self.name, functools.partial(self._replayed, part))

    def stateful(self, part: Module, count: int) -> wrappers.Program | None:
        """A profile names the graph's own inputs, which a step does not have."""
        return None if self.profile else fixed_cache.for_decoder(part, count, self)

    def _replayed(self, part: GraphModule, program: wrappers.Program) -> wrappers.Program:
        """Each recording needs working memory of its own, so one shape is all that it may have."""
        varies = any(has_free_symbols(value_of(x)) for x in part.graph.find_nodes(op="placeholder"))
        if varies or not self.replay or self.device().type != "cuda":
            return program
        return Replayed(program, self.device())

    def slow_layers(self, graph: GraphModule) -> dict[Node, str]:
        return slow_layers(graph, self._why_in_float, self._lacks_kernel)

    def _why_in_float(self, layer: Node) -> str | None:
        """Integers that it does not take are an error of the builder's."""
        formats = [qdq.format_in(operand(layer, i)) for i in (0, 1)]
        if all(x.integer for x in formats) or {x.dtype for x in formats} == {torch.float8_e4m3fn}:
            return None
        return "its FP8 kernels take both operands in float8_e4m3fn"

    def _lacks_kernel(self, layer: Node, grid: Grid) -> str | None:
        shape = value_of(layer.args[1]).shape
        return None if has_kernel(grid, shape) else "a weight that is not a matrix of 4-bit blocks"

    def compile(self, part: GraphModule) -> "Program":
        return Program(part, self)

    def configure(self, config: Handle) -> None:
        super().configure(config)
        if self.device().type == "cuda" and hasattr(config, "set_compute_capability"):
            config.num_compute_capabilities = 1
            config.set_compute_capability(self.trt.ComputeCapability.CURRENT, 0)

    def load(self, part: GraphModule, serialized: bytes) -> Context:
        """What runs a part's engine."""
        return Context(self.trt, serialized, self.device())


class Program:
    """A part's engine. The first call builds it, and so does a shape that it does not take."""

    def __init__(self, part: GraphModule, engine: TensorRT) -> None:
        self._part, self._engine = part, engine
        self._lock = threading.Lock()
        self._context: Context | None = None
        self._closed: list[Context] = []  # A CUDA graph may still replay an earlier engine.
        self.profile: Profile | None = None
        self._inputs = [node.name for node in part.graph.find_nodes(op="placeholder")]
        self._outputs = output_names(self._inputs, len(results_of(part)))

    def __call__(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        shapes = [x.shape for x in inputs]
        with self._lock:
            if self.profile is None or not self.profile.takes(shapes):
                self._prepare(shapes)
            assert self._context is not None
            self._context(
                dict(zip(self._inputs, inputs, strict=True)),
                dict(zip(self._outputs, outputs, strict=True)),
            )

    def _prepare(self, shapes: Sequence[Sequence[int]]) -> None:
        part, engine, device = self._part, self._engine, self._engine.device()
        check_not_capturing()
        profile = profiles.choose(part, engine.profile, shapes, self.profile)
        profile.takes(shapes)  # An error comes before the long build.
        if self.profile is not None:
            shown = [tuple(shape) for shape in shapes]
            _log.warning("Rebuilding the engine for %s. Set `profile` to avoid that.", shown)
        elif engine.profile is not None and not profile.fixed:
            warn(_UNUSED_PROFILE)

        def make() -> tuple[Context, bytes]:
            with torch.cuda.device(device.index if device.type == "cuda" else -1):
                serialized = engine.serialize(build(part, engine.builder()), profile)
            return engine.load(part, serialized), serialized

        if engine.cache_dir is None:
            context = make()[0]
        else:
            gpu = device.type == "cuda" and torch.cuda.get_device_name(device)
            version = engine.trt.__name__, engine.trt.__version__
            options = engine.precision, engine.optimization_level, self._inputs, profile.ranges
            key = fingerprint(part, version, gpu, *options)
            context = cached(engine.cache_dir, key, make, lambda data: engine.load(part, data))
        if self._context is not None:
            self._context.close()
            self._closed.append(self._context)
        self._context, self.profile = context, profile
