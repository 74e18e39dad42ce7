"""OpenVINO on the CPU."""

import dataclasses
import functools
import os
import queue
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType

import onnx
import torch
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from qfx.engines import forking
from qfx.engines.base import EngineFailure
from qfx.engines.cache import cached, fingerprint
from qfx.engines.onnx.builder import TYPES
from qfx.engines.onnx.cpu import CpuEngine, Weights, quantized_layers, saturates
from qfx.engines.onnx.cpu_builder import Product, can_saturate
from qfx.engines.onnx.openvino_builder import OpenVinoBuilder
from qfx.errors import Error, require, warn
from qfx.formats.atomic import PathLike
from qfx.ir.edit import arguments, constant_of, operand, readers
from qfx.ir.grid import Grid
from qfx.ir.origin import describe
from qfx.ir.roles import role_of
from qfx.ir.types import Handle

_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "Subgraph")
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenVINO(CpuEngine["Program"]):
    """Options of the default CPU engine.

    Attributes:
        precision: "float32" or "bfloat16", for the work that is not in int8.
        config: Further properties for `compile_model`.
        cache_dir: A folder in which to keep compiled models.
    """

    precision: str = "float32"
    config: Mapping[str, object] = dataclasses.field(default_factory=dict)
    cache_dir: PathLike | None = None

    name = "openvino"

    def __post_init__(self) -> None:
        super().__post_init__()
        _openvino()
        if self.precision not in _PRECISIONS:
            raise Error(f"openvino's precision is one of {[*_PRECISIONS]}, not {self.precision!r}.")
        if self.precision != "float32":  # The graph has no such rounding to compare with.
            object.__setattr__(self, "verify", False)

    def builder(self) -> OpenVinoBuilder:
        return OpenVinoBuilder(self.name, saturates(OpenVINO))

    def _properties(self) -> dict[str, object]:
        return {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": _PRECISIONS[self.precision],
            "INFERENCE_NUM_THREADS": self.threads or torch.get_num_threads(),
            # Otherwise OpenVINO quantizes the inputs of layers that the graph keeps in float.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            **self.config,
        }

    def load(self, model: onnx.ModelProto, weights: Weights) -> "Program":
        core, weights = _core(), {name: _contiguous(x) for name, x in weights.items()}
        try:
            network = _read(core, model, weights)
            return Program(core.compile_model(network, "CPU", self._properties()), weights)
        except RuntimeError as error:
            raise _failure("compile", error) from error

    def compile(self, part: GraphModule) -> "Program":
        def make() -> Program:
            program = self._compile(part, builder := self.builder())
            kernels = [builder.products_in([names]) for names in program.int8_kernels()]
            self._warn_of_float_kernels(part, kernels)
            return program

        def make_and_serialize() -> tuple[Program, bytes]:
            program = make()
            return program, program.compiled.export_model().getvalue()

        def restore(data: bytes) -> Program:
            try:
                return Program(_core().import_model(data, "CPU", self._properties()), {})
            except RuntimeError as error:
                raise Error(str(error)) from error

        if self.cache_dir is None:
            return make()
        machine = _core().get_property("CPU", "FULL_DEVICE_NAME"), saturates(OpenVINO)
        key = fingerprint(part, _openvino().__version__, machine, self._properties())
        return cached(self.cache_dir, key, make_and_serialize, restore)

    def int8_kernels(self, model: onnx.ModelProto, weights: Weights) -> Iterator[str]:
        return self.load(model, weights).int8_kernels()

    def why_in_float(self, layer: Node) -> str | None:
        if reason := super().why_in_float(layer):
            return reason
        first, second = (Grid.of(operand(layer, i)) for i in (0, 1))
        if first is None or second is None:
            return "its input's scale is found at run time. Use engine='onnxruntime'"
        if saturates(OpenVINO) and _too_wide(layer, second):
            return (
                "its integers are too large for this CPU's int8 kernels, which would saturate. "
                "Quantize with target='cpu-avx2', or use engine='onnxruntime'"
            )
        if role_of(layer) == "conv_transpose":
            from_zero = first.axis is None and first.zero_point == first.format.min
            if not from_zero or arguments(layer)["groups"] > 1:
                return "its int8 transposed convolution takes no groups and no negative inputs"
        return None

    def _warn_of_float_kernels(self, part: GraphModule, kernels: list[set[Product]]) -> None:
        """OpenVINO's choice of kernels also depends on sizes and on the CPU, so read it back."""
        varying = set(part.graph.find_nodes(op="placeholder"))
        for node in part.graph.nodes:  # OpenVINO computes a layer of constants while it compiles.
            varying.update(readers(node) if node in varying else ())
        layers = (layer for layer in quantized_layers(part) if layer in varying)
        unforeseen = (describe(layer) for layer in layers if not self.why_in_float(layer))
        found = {product.layer for products in kernels for product in products}
        slow = [layer for layer in dict.fromkeys(unforeseen) if layer not in found]
        if len(slow) > kernels.count(set()):  # A fused kernel can lose the names of its nodes.
            more = f" and {len(slow) - 3} more" if len(slow) > 3 else ""
            warn(
                f"openvino computes in float {', '.join(slow[:3])}{more}, because it chose no int8 "
                "kernel for those sizes on this CPU. The result is right, but no faster for it."
            )


def _contiguous(x: torch.Tensor) -> torch.Tensor:
    """All programs share one copy of a transposed weight. A Transpose node would run in float."""
    key = StorageWeakRef(x.untyped_storage()), x.storage_offset(), x.shape, x.stride(), x.dtype
    if (copy := _contiguous_copies.get(key)) is None:
        copy = _contiguous_copies[key] = x.contiguous()
    return copy


def _read(core: Handle, model: onnx.ModelProto, weights: Weights) -> Handle:
    """Parse the weights as inputs, then put constants over PyTorch's memory in their places."""
    for name, x in weights.items():
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, TYPES[x.dtype], x.shape))
    network = core.read_model(model.SerializeToString())
    names = [x.name for x in model.graph.input]
    parameters = dict(zip(names, network.get_parameters(), strict=True))
    for name, x in weights.items():
        parameter = parameters[name]
        data = _openvino().Tensor(x.numpy(), shared_memory=True)
        constant = _openvino().op.Constant(data, shared_memory=True)
        parameter.output(0).replace(constant.output(0))
        network.remove_parameter(parameter)
    return network


def _failure(verb: str, error: RuntimeError) -> EngineFailure:
    cause = str(error).strip().splitlines()[-1][:200].rstrip(". ")
    return EngineFailure(f"OpenVINO could not {verb} the part that holds it: {cause}")


def _too_wide(layer: Node, grid: Grid) -> bool:
    integers, role = constant_of(operand(operand(layer, 1))), role_of(layer)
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

    def int8_kernels(self) -> Iterator[str]:
        """For each int8 convolution or matrix product, the names of its ONNX nodes."""
        for op in self.compiled.get_runtime_model().get_ops():
            types = [port.get_element_type().get_type_name() for port in op.inputs()[:2]]
            if sum(name in ("u8", "i8") for name in types) == 2:
                info = op.get_rt_info()
                if info["layerType"].astype(str) in _PRODUCTS:
                    yield info["originalLayersNames"].astype(str)

    def __call__(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        try:
            request = self._idle.get_nowait()
        except queue.Empty:
            request = self.compiled.create_infer_request()
        try:
            for i, x in enumerate(inputs):
                request.set_input_tensor(i, self._tensor(x.detach().numpy(), shared_memory=True))
            for i, x in enumerate(outputs):
                request.set_output_tensor(i, self._tensor(x.numpy(), shared_memory=True))
            request.infer(share_outputs=True)
        except RuntimeError as error:  # With dynamic shapes, this is where it chooses kernels.
            raise _failure("run", error) from error
        self._idle.put(request)
