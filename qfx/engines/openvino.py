"""OpenVINO on the CPU."""

import dataclasses
import functools
import os
import queue
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from qfx.converters import Builder, build
from qfx.converters.cpu import can_saturate
from qfx.converters.openvino import OpenVinoBuilder
from qfx.engines.cache import cached, fingerprint
from qfx.engines.cpu import CpuEngine, saturates
from qfx.errors import Error, require
from qfx.io.atomic import PathLike
from qfx.ir import qdq
from qfx.ir.edit import constant_of, value_of
from qfx.ir.qdq import Grid
from qfx.ir.roles import WEIGHTED, role_of

_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
_PRODUCTS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "Subgraph")


@functools.cache
def _openvino() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    return require("openvino", "The openvino engine")


@functools.cache
def _core() -> Any:
    return _openvino().Core()


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenVINO(CpuEngine):
    """Options of the default CPU engine.

    Attributes:
        precision: "float32" or "bfloat16", for the work that is not in int8.
        config: Further properties for `compile_model`.
        cache_dir: A folder in which to keep compiled models.
    """

    precision: str = "float32"
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    cache_dir: PathLike | None = None

    name = "openvino"

    def __post_init__(self) -> None:
        super().__post_init__()
        _openvino()
        if self.precision not in _PRECISIONS:
            raise Error(f"openvino's precision is one of {[*_PRECISIONS]}, not {self.precision!r}.")
        if self.precision != "float32":  # The graph has no such rounding to compare with.
            object.__setattr__(self, "verify", False)

    def builder(self) -> Builder:
        return OpenVinoBuilder(self.name, saturates(OpenVINO))

    def _properties(self) -> dict[str, Any]:
        return {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": _PRECISIONS[self.precision],
            "INFERENCE_NUM_THREADS": self.threads or torch.get_num_threads(),
            # Otherwise it quantizes the inputs of layers that the graph keeps in float.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            **self.config,
        }

    def load(self, model: bytes) -> "Program":
        try:
            return Program(
                _core().compile_model(_core().read_model(model), "CPU", self._properties())
            )
        except RuntimeError as error:
            raise Error(
                f"OpenVINO could not compile the graph: {' '.join(str(error).split())[-400:]} "
                "Check `config`, or try `engine='onnxruntime'`."
            ) from error

    def compile(self, part: GraphModule) -> "Program":
        def make() -> Program:
            return self.load(build(part, self.builder()).SerializeToString())

        def make_and_serialize() -> tuple[Program, bytes]:
            program = make()
            return program, program.compiled.export_model().getvalue()

        def restore(data: bytes) -> Program:
            try:
                return Program(_core().import_model(data, "CPU", self._properties()))
            except RuntimeError as error:
                raise Error(str(error)) from error

        if self.cache_dir is None:
            return make()
        machine = _core().get_property("CPU", "FULL_DEVICE_NAME"), saturates(OpenVINO)
        key = fingerprint(part, _openvino().__version__, machine, self._properties())
        return cached(self.cache_dir, key, make_and_serialize, restore)

    def int8_kernels(self, model: bytes) -> Iterator[str]:
        for op in self.load(model).compiled.get_runtime_model().get_ops():
            info = {key: value.astype(str) for key, value in op.get_rt_info().items()}
            types = [port.get_element_type().get_type_name() for port in op.inputs()]
            if info["layerType"] in _PRODUCTS and sum(t in ("u8", "i8") for t in types[:2]) == 2:
                yield info["originalLayersNames"]

    def slow_layers(self, graph: GraphModule) -> dict[Node, str]:
        layers = [node for node in graph.graph.nodes if role_of(node) in (*WEIGHTED, "matmul")]
        quantized = [node for node in layers if all(map(qdq.is_dequantize, node.args[:2]))]
        return {node: reason for node in quantized if (reason := _why_in_float(node))}


def _why_in_float(layer: Node) -> str | None:
    operands: Any = layer.args[:2]
    if any(value_of(x.args[0]).dtype.itemsize > 1 for x in operands):
        return "there are no kernels for 16-bit integers"
    scale = operands[0].args[1]
    if isinstance(scale, Node) and scale.op == "call_function":
        return "its input's scale is found at run time. Use engine='onnxruntime'"
    if saturates(OpenVINO) and _too_wide(layer):
        return (
            "its integers are too large for this CPU's int8 kernels, which would saturate. "
            "Quantize with target='cpu-avx2', or use engine='onnxruntime'"
        )
    return None


def _too_wide(layer: Node) -> bool:
    operand: Any = layer.args[1]
    integers, role = constant_of(operand.args[0]), role_of(layer)
    if integers is not None and role == "matmul" and integers.ndim == 2:
        integers, role = integers.T, "linear"
    grid = Grid(torch.ones(()), torch.zeros(()), None, *operand.args[-3:])
    return can_saturate(integers, grid, 0 if role in ("conv", "linear") else None)


class Program:
    """A compiled model, which reads and writes PyTorch's memory directly."""

    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled
        self._tensor = _openvino().Tensor
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def __call__(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        try:
            request = self._idle.get_nowait()
        except queue.Empty:
            request = self.compiled.create_infer_request()
        for i, x in enumerate(inputs):
            request.set_input_tensor(i, self._tensor(x.detach().numpy(), shared_memory=True))
        for i, x in enumerate(outputs):
            request.set_output_tensor(i, self._tensor(x.numpy(), shared_memory=True))
        request.infer(share_outputs=True)
        self._idle.put(request)
