"""OpenVINO's options, and compiling and running its models."""

import dataclasses
import functools
import math
import os
import queue
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType

import onnx
import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from qfx.engines import forking, precisions, wrappers
from qfx.engines.base import Kernels, Traits
from qfx.engines.cache import cached, fingerprint
from qfx.engines.onnx.cpu import CpuEngine, Weights, why_not_plain
from qfx.engines.onnx.cpu_builder import Product, can_saturate
from qfx.engines.onnx.openvino import experts, state
from qfx.engines.onnx.openvino.builder import OpenVinoBuilder
from qfx.engines.onnx.openvino.callers import ByCallers
from qfx.engines.wrappers.bound import Bound
from qfx.engines.wrappers.checked import Attempt
from qfx.errors import EngineFailure, Error, require, warn
from qfx.formats.atomic import PathLike
from qfx.ir.analysis.origin import describe
from qfx.ir.edit import arguments, op_of, operand, readers
from qfx.ir.module import Module
from qfx.ir.numbers import qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.numbers.layers import (
    compressed_layers,
    has_quantized_scores,
    known_value,
    quantized_layers,
)
from qfx.ir.ops.experts import EXPERTS
from qfx.ir.roles import role_of
from qfx.ir.types import Function, Handle
from qfx.passes.rewrite.join_products import JoinProducts
from qfx.targets import host_saturates

_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "Subgraph", "GatherMatmul")
_LAYERS = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul")
_CHOICES = [getattr(torch.ops.aten, x) for x in ("topk", "sort", "argsort", "argmax")]
_CHOICES += [EXPERTS.overloadpacket]
_KEPT_SHAPES = 64
_contiguous_copies = weakref.WeakValueDictionary[object, torch.Tensor]()


@functools.cache
def _openvino() -> ModuleType:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    if limit := os.environ.get("ONEDNN_MAX_CPU_ISA"):  # With oneDNN's limit alone, norms crash.
        os.environ.setdefault("OV_CPU_MAX_ISA", limit)
    return require("openvino", "The openvino engine")


def _core() -> Handle:
    """A new core for each program.

    A core keeps the threads of a freed program for the next, and a forked child has none of them.
    """
    return _openvino().Core()


@functools.cache
def _has_bfloat16() -> bool:
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenVINO(CpuEngine["Program"]):
    """Options of the default CPU engine.

    Attributes:
        precision: "float32" or "bfloat16", for the work that is not in int8. By default bfloat16
            for an int8 transformer, if the CPU has it and the check finds it harmless.
        approximate: Whether OpenVINO may round to 8 bits the inputs of layers whose weights alone
            are quantized, and keep any cache in float16. That is faster, and not checked.
        linear_as_conv: Whether an int8 linear layer runs as a 1 × 1 conv. By default it does on a
            CPU without VNNI.
        int8_attention: Whether a quantized query and key are multiplied in int8. With None they
            are, unless `tune` finds the float kernel faster.
        config: Further properties for `compile_model`.
        cache_dir: A folder in which to keep compiled models.
    """

    precision: str | None = None
    approximate: bool = False
    linear_as_conv: bool | None = None
    int8_attention: bool | None = None
    config: Mapping[str, object] = dataclasses.field(default_factory=dict)
    cache_dir: PathLike | None = None

    name = "openvino"

    @property
    def traits(self) -> Traits:
        pads = not self.tune  # Tuning may choose ONNX Runtime, on which that does not pay.
        return Traits(takes_empty=True, pads=pads, inexact_integers=(torch.int32, torch.int64))

    def __post_init__(self) -> None:
        super().__post_init__()
        _openvino()
        precisions.check_name(self.name, self.precision, list(_PRECISIONS))
        if self.approximate:  # The graph has no such rounding.
            object.__setattr__(self, "verify", False)

    def builder(self) -> OpenVinoBuilder:
        forms = self.linear_as_conv, self.int8_attention is not False
        return OpenVinoBuilder(self.name, host_saturates(), *forms)

    def forms(self, part: GraphModule, exact: bool) -> dict[str, dict[str, object]]:
        forms: dict[str, dict[str, object]] = {}
        if self.linear_as_conv is None:
            forms["linear layers' other kernel"] = {"linear_as_conv": not host_saturates()}
        if self.int8_attention is None and any(map(has_quantized_scores, part.graph.nodes)):
            forms["attention in float"] = {"int8_attention": False}
        if "SNIPPETS_MODE" not in self.config:
            forms["no generated kernels"] = {"config": {**self.config, "SNIPPETS_MODE": "DISABLE"}}
        if not (exact or self.precision) and _has_bfloat16():
            forms["bfloat16"] = {"precision": "bfloat16"}
        return forms

    def narrower(self, part: GraphModule) -> list[str]:
        """Other models have too little float work to gain."""
        attends = any(map(has_quantized_scores, part.graph.nodes))
        return ["bfloat16"] if attends and _has_bfloat16() and not host_saturates() else []

    def cache_entry(self, part: GraphModule) -> tuple[PathLike, str] | None:
        if self.cache_dir is None:
            return None
        machine = _core().get_property("CPU", "FULL_DEVICE_NAME"), host_saturates()
        settings = self._properties(), self.linear_as_conv, self.int8_attention is False
        return self.cache_dir, fingerprint(part, _openvino().__version__, machine, settings)

    def trial(self, part: GraphModule) -> wrappers.Program:
        return Bound(part, dataclasses.replace(self, cache_dir=None))

    def _untuned(self, part: GraphModule) -> wrappers.Program:
        return ByCallers(self._checked(part), functools.partial(self._for_callers, part))

    def _checked(self, part: GraphModule) -> wrappers.Program:
        return precisions.checked(self, part, lambda own: Bound(part, own))

    def _for_callers(self, part: GraphModule, count: int) -> wrappers.Program | None:
        """A stream for each caller, as far as there are cores. `threads` is for one call."""
        cores = max(self.threads or 1, torch.get_num_threads())
        streams = min(count, cores)
        if streams < 2 or self.config.keys() & {"PERFORMANCE_HINT", "NUM_STREAMS"}:
            return None
        threads = min(cores, streams * (self.threads or cores))
        config = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": streams, **self.config}
        return dataclasses.replace(self, threads=threads, config=config)._checked(part)

    def _properties(self) -> dict[str, object]:
        precision = _PRECISIONS[self.precision or "float32"]
        return {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": self.threads or torch.get_num_threads(),
            # Otherwise OpenVINO quantizes the inputs of layers that the graph keeps in float.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32 if self.approximate else 0,
            # Attention reads a cache in 8 bits more slowly.
            "KV_CACHE_PRECISION": "f16" if self.approximate else precision,
            **self.config,
        }

    def load(self, model: onnx.ModelProto, weights: Weights) -> "Program":
        core, weights = _core(), {name: _contiguous(x) for name, x in weights.items()}
        try:
            network = _read(core, model, weights)
            properties = _cache_for(network) | self._properties()
            return Program(_compiled(core, network, properties), weights)
        except RuntimeError as error:
            raise _failure("compile", error) from error

    def compile(self, part: GraphModule) -> "Program":
        def make() -> Program:
            program = self._compile(part, builder := self.builder())
            kernels = [builder.products_in([names]) for names in program.int8_kernels()]
            self._warn_of_float_kernels(part, kernels, program)
            return program

        def make_and_serialize() -> tuple[Program, bytes]:
            program = make()
            return program, program.compiled.export_model().getvalue()

        def restore(data: bytes) -> Program:
            try:
                return Program(_core().import_model(data, "CPU", self._properties()), {})
            except RuntimeError as error:
                raise Error(str(error)) from error

        entry = self.cache_entry(part)
        return cached(*entry, make_and_serialize, restore) if entry else make()

    def stateful(self, part: Module, count: int) -> wrappers.Program:
        """A quantized graph's cache is in float16, if the check finds that harmless.

        It cannot tell where rounding may tip a later choice, as of experts.
        """

        def program(**config: object) -> wrappers.Program:
            own = dataclasses.replace(self, config={**config, **self.config})
            compile = functools.partial(own._compile_stateful, part, count)
            return state.Stateful(part, count, self.builder(), compile)

        if not self.verify:
            return program()
        attempts = [Attempt(program())]
        chooses = any(op_of(node) in _CHOICES for node in part.graph.nodes)
        if any(map(qdq.is_qdq, part.graph.nodes)) and not (chooses or self.precision):
            attempts.insert(
                0, precisions.in_float16(program(KV_CACHE_PRECISION="f16"), part, count)
            )
        return state.checked(attempts, part, self.name)

    def stateful_network(
        self, part: Module, count: int, edit: Function = lambda _: None
    ) -> tuple[Handle, Handle, Weights]:
        """A core, its model and the weights that this points into. `edit` gets the ONNX model."""
        JoinProducts()(part := part.sharing_weights())
        builder = state.StatefulBuilder(self.name, host_saturates(), self.linear_as_conv)
        model, shared = self._build(part, builder)
        edit(model)
        core, weights = _core(), {name: _contiguous(x) for name, x in shared.items()}
        core.add_extension(state.extension())
        try:
            state.keep_state(_openvino(), network := _read(core, model, weights), count)
        except RuntimeError as error:
            raise _failure("read", error) from error
        return core, network, weights

    def _compile_stateful(self, part: Module, count: int) -> "Program":
        core, network, weights = self.stateful_network(part, count)
        try:
            properties = _cache_for(network) | self._properties()
            return Program(core.compile_model(network, "CPU", properties), weights)
        except RuntimeError as error:
            raise _failure("compile", error) from error

    def int8_kernels(self, model: onnx.ModelProto, weights: Weights) -> Iterator[str]:
        return self.load(model, weights).int8_kernels()

    def multiply_adds(self, part: GraphModule, kernels: Kernels) -> int | None:
        if kernels != "compressed":
            return super().multiply_adds(part, kernels)
        # By their sizes, since these kernels lose their names when they take in a bias.
        found = self.load(*self._build(part, self.builder())).compressed_kernels()
        return sum(math.prod(op.output(0).shape) * op.input(0).get_shape()[-1] for op in found)

    def why_in_float(self, layer: Node) -> str | None:
        if reason := super().why_in_float(layer):
            return reason
        first, second = (Grid.of(operand(layer, i)) for i in (0, 1))
        if first is None or second is None:
            return "its input's scale is found at run time. Use engine='onnxruntime'"
        if host_saturates() and _too_wide(layer, second):
            return (
                "its integers are too large for this CPU's int8 kernels, which would saturate. "
                "Quantize with target='cpu-avx2', or use engine='onnxruntime'"
            )
        if role_of(layer) == "conv_transpose":
            from_zero = first.axis is None and first.zero_point == first.format.min
            if not from_zero or arguments(layer)["groups"] > 1:
                return "its int8 transposed convolution takes no groups and no negative inputs"
        return None

    def lacks_kernel(self, layer: Node, grid: Grid) -> str | None:
        grouped = role_of(layer) == "experts"
        return why_not_plain(grid) if grouped else super().lacks_kernel(layer, grid)

    def _why_scores_in_float(self, attention: Node) -> str | None:
        if self.int8_attention is False:
            return "`int8_attention` is off"
        return super()._why_scores_in_float(attention)

    def _warn_of_float_kernels(
        self, part: GraphModule, kernels: list[set[Product]], program: "Program"
    ) -> None:
        """OpenVINO's choice of kernels also depends on sizes and on the CPU, so read it back."""
        varying = set(part.graph.find_nodes(op="placeholder"))
        for node in part.graph.nodes:  # OpenVINO computes a layer of constants while it compiles.
            varying.update(readers(node) if node in varying else ())
        layers = [*quantized_layers(part), *filter(has_quantized_scores, part.graph.nodes)]
        foreseen = self.slow_layers(part)
        unforeseen = (describe(x) for x in layers if x in varying and x not in foreseen)
        found = {product.layer for products in kernels for product in products}
        slow = [layer for layer in dict.fromkeys(unforeseen) if layer not in found]
        if len(slow) > kernels.count(set()):  # A fused kernel can lose the names of its nodes.
            more = f" and {len(slow) - 3} more" if len(slow) > 3 else ""
            warn(
                f"openvino computes in float {', '.join(slow[:3])}{more}, because it chose no int8 "
                "kernel for those sizes on this CPU. The result is right, but no faster for it."
            )
        compressed = compressed_layers(part).items()
        kept = [x for x, grid in compressed if x in varying and not self.lacks_kernel(x, grid)]
        if kept and (lost := len(kept) - len(program.compressed_kernels())) > 0:
            warn(
                f"openvino computes in float {lost} of the {len(kept)} layers with compressed "
                "weights, because it chose no kernel for those sizes, and holds them in float."
            )


def _cache_for(network: Handle) -> dict[str, object]:
    """With dynamic shapes it keeps a kernel for each layer and shape, by default up to 5,000."""
    layers = (op for op in network.get_ops() if op.get_type_name() in _LAYERS)
    kinds = {str([port.get_partial_shape() for port in op.inputs()]) for op in layers}
    return {"CPU_RUNTIME_CACHE_CAPACITY": str(_KEPT_SHAPES * max(len(kinds), 2))}


def _compiled(core: Handle, network: Handle, properties: dict[str, object]) -> Handle:
    """Its generated kernels may not compile, as when they fuse more ops than it has registers."""
    try:
        return core.compile_model(network, "CPU", properties)
    except RuntimeError:
        return core.compile_model(network, "CPU", properties | {"SNIPPETS_MODE": "DISABLE"})


def _contiguous(x: torch.Tensor) -> torch.Tensor:
    """All programs share one copy of a transposed weight. A Transpose node would run in float."""
    key = StorageWeakRef(x.untyped_storage()), x.storage_offset(), x.shape, x.stride(), x.dtype
    if (copy := _contiguous_copies.get(key)) is None:
        copy = _contiguous_copies[key] = x.contiguous()
    return copy


def _read(core: Handle, model: onnx.ModelProto, weights: Weights) -> Handle:
    """Parse the weights as inputs, then put constants over PyTorch's memory in their places."""
    model.graph.input.extend(x for x in model.graph.value_info if x.name in weights)
    for extension in experts.extensions(model):
        core.add_extension(extension)
    network = core.read_model(model.SerializeToString())
    names = [x.name for x in model.graph.input]
    parameters = dict(zip(names, network.get_parameters(), strict=True))
    for name, x in weights.items():
        parameter = parameters[name]
        data = _openvino().Tensor(x.numpy(), parameter.shape, parameter.element_type)
        constant = _openvino().op.Constant(data, shared_memory=True)
        parameter.output(0).replace(constant.output(0))
        network.remove_parameter(parameter)
    return network


def _failure(verb: str, error: RuntimeError) -> EngineFailure:
    cause = str(error).strip().splitlines()[-1][:200].rstrip(". ")
    return EngineFailure(f"OpenVINO could not {verb} the part that holds it: {cause}")


def _too_wide(layer: Node, grid: Grid) -> bool:
    integers, role = known_value(operand(operand(layer, 1))), role_of(layer)
    if integers is not None and role == "matmul" and integers.ndim == 2:
        integers, role = integers.T, "linear"
    return can_saturate(integers, grid, 0 if role in ("conv", "linear") else None)


class Program:
    """A compiled model, which reads and writes PyTorch's memory directly."""

    def __init__(self, compiled: Handle, weights: Weights) -> None:
        self.compiled, self._weights = compiled, weights  # The model points into these.
        self._tensor = _openvino().Tensor
        self._idle: queue.SimpleQueue[Handle] = queue.SimpleQueue()
        forking.owns_threads(self)

    def _products(self, quantized: list[bool]) -> Iterator[Handle]:
        """The convolutions and matrix products in which just these operands are quantized."""
        for op in self.compiled.get_runtime_model().get_ops():
            types = [port.get_element_type().get_type_name() for port in op.inputs()[:2]]
            fits = [name in ("u8", "i8", "u4", "i4") for name in types] == quantized
            if fits and op.get_rt_info()["layerType"].astype(str) in _PRODUCTS:
                yield op

    def int8_kernels(self) -> Iterator[str]:
        """For each int8 product, the names of its ONNX nodes."""
        kernels = self._products([True, True])
        return (op.get_rt_info()["originalLayersNames"].astype(str) for op in kernels)

    def compressed_kernels(self) -> list[Handle]:
        kernels = self._products([False, True])
        return [op for op in kernels if op.get_rt_info()["layerType"].astype(str) != "Subgraph"]

    def request(self) -> state.Request:
        """For a program that keeps state."""
        with forking.running:
            request = state.Request(_openvino(), self.compiled, self)
        forking.owns_threads(request)
        return request

    def __call__(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        try:
            request = self._idle.get_nowait()
        except queue.Empty:
            with forking.running:
                request = self.compiled.create_infer_request()
        try:
            for i, x in enumerate(inputs):
                request.set_input_tensor(i, self._tensor(x.detach().numpy(), shared_memory=True))
            for i, x in enumerate(outputs):
                request.set_output_tensor(i, self._tensor(x.numpy(), shared_memory=True))
            with forking.running:
                request.infer(share_outputs=True)
        except RuntimeError as error:  # With dynamic shapes, this is where it chooses kernels.
            raise _failure("run", error) from error
        self._idle.put(request)
