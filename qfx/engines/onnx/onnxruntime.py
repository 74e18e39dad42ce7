"""ONNX Runtime."""

import copy
import dataclasses
import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType

import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import helper
from torch.fx import GraphModule, Node

from qfx.engines import forking
from qfx.engines.base import Kernels
from qfx.engines.onnx.builder import OnnxBuilder
from qfx.engines.onnx.cpu import CpuEngine, Weights
from qfx.engines.onnx.onnxruntime_builder import OnnxRuntimeBuilder, fits_nbits
from qfx.errors import EngineFailure, Error, require, summary
from qfx.ir.edit import arguments, operand, readers, value_of
from qfx.ir.numbers import qdq
from qfx.ir.numbers.grid import Grid
from qfx.ir.roles import channel_axis, role_of
from qfx.ir.types import Handle
from qfx.targets import host_saturates

_CPU = "CPUExecutionProvider"
_CONFIG = {
    # By default ONNX Runtime quantizes the float input of a layer whose weights alone are int8.
    "session.qdq_matmulnbits_accuracy_level": "1",
    # And it copies external data that is given in memory.
    "session.use_external_initializer_file_buffers_directly": "1",
    # Each program has its own threads, which would spin on while another one runs.
    "session.force_spinning_stop": "1",
}
# This optimizer turns a linear layer into a float Gemm before the rules for Q/DQ have seen it.
_DISABLED = ["MatMulAddFusion"]
_INT8_KERNELS = "QLinearConv ConvInteger QGemm QLinearMatMul MatMulInteger MatMulIntegerToFloat"
_INT8_KERNELS += " DynamicQuantizeMatMul"


@functools.cache
def runtime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module = require("onnxruntime", "The onnxruntime engine")
    module.disable_telemetry_events()
    return module


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxRuntime(CpuEngine["Session"]):
    """Options of ONNX Runtime.

    Attributes:
        provider: The execution provider, such as "VitisAI" or "VitisAIExecutionProvider".
        provider_options: Its options, such as VitisAI's `config_file`, `cacheDir` and `cacheKey`.
        config: Further session configuration entries.
    """

    provider: str = _CPU
    provider_options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    config: Mapping[str, str] = dataclasses.field(default_factory=dict)

    name = "onnxruntime"

    def __post_init__(self) -> None:
        super().__post_init__()
        present = runtime().get_available_providers()
        wanted = self.provider.lower().removesuffix("executionprovider") + "executionprovider"
        found = next((name for name in present if name.lower() == wanted), None)
        if found is None:
            raise Error(
                f"This ONNX Runtime has no provider {self.provider!r}, only {', '.join(present)}. "
                "Install the build of onnxruntime that the provider's maker ships."
            )
        object.__setattr__(self, "provider", found)

    def builder(self) -> OnnxBuilder:
        if self.provider != _CPU:
            return OnnxBuilder()
        return OnnxRuntimeBuilder(self.name, host_saturates())

    def _shares_weights(self) -> bool:
        """Other providers copy the weights to their device, and older versions always copy."""
        able = hasattr(runtime().SessionOptions, "add_external_initializers_from_files_in_memory")
        return able and self.provider == _CPU

    def load(
        self,
        model: onnx.ModelProto | str,
        weights: Weights | None = None,
        optimized: Path | None = None,
    ) -> "Session":
        """`model` may also be a file's path. The optimized graph is written to `optimized`."""
        source, files = (
            (model, {}) if isinstance(model, str) else _with_external_data(model, weights or {})
        )
        options = runtime().SessionOptions()
        if files:
            arrays = [x.numpy() for x in files.values()]
            options.add_external_initializers_from_files_in_memory(
                list(files), arrays, [x.nbytes for x in arrays]
            )
        options.intra_op_num_threads = self.threads or torch.get_num_threads()
        options.log_severity_level = 3
        options.optimized_model_filepath = str(optimized or "")
        for key, value in {**_CONFIG, **self.config}.items():
            options.add_session_config_entry(key, value)
        providers = [(self.provider, {k: str(v) for k, v in self.provider_options.items()})]
        try:
            session = runtime().InferenceSession(
                source, options, providers, enable_fallback=False, disabled_optimizers=_DISABLED
            )
        except Exception as error:  # Its errors have no common class.
            raise _failure("compile", error) from error
        if session.get_providers()[0] != self.provider:
            raise Error(f"{self.provider} did not start. Check its driver and its options.")
        return Session(session, files)

    def int8_kernels(self, model: onnx.ModelProto, weights: Weights) -> list[str]:
        return self._kernels(model, weights, _INT8_KERNELS.split())

    def multiply_adds(self, part: GraphModule, kernels: Kernels) -> int | None:
        if kernels != "compressed":
            return super().multiply_adds(part, kernels)
        return self._multiply_adds(part, functools.partial(self._kernels, ops=["MatMulNBits"]))

    def _kernels(self, model: onnx.ModelProto, weights: Weights, ops: Sequence[str]) -> list[str]:
        """ONNX Runtime shows its optimized graph only in a file."""
        try:
            with tempfile.TemporaryDirectory() as folder:
                self.load(model, weights, path := Path(folder, "optimized.onnx"))
                nodes = onnx.load(path).graph.node
        except (OSError, EngineFailure, DecodeError) as error:
            self.load(model, weights)  # If this fails too, the model is at fault.
            raise Error(
                "Cannot list ONNX Runtime's kernels, as its optimized model cannot be written to "
                f"{tempfile.tempdir or 'a temporary folder'}. Free some space there, or set TMPDIR."
            ) from error
        return [node.name for node in nodes if node.op_type in ops]

    def why_in_float(self, layer: Node) -> str | None:
        if self.provider != _CPU:
            return None
        if role_of(layer) == "conv_transpose":
            return "it has no int8 transposed convolution"
        if reason := super().why_in_float(layer):
            return reason
        if _is_depthwise(layer) and not _is_requantized(layer):
            return "its int8 depthwise conv needs a quantized result. Use engine='openvino'"
        return None

    def lacks_kernel(self, layer: Node, grid: Grid) -> str | None:
        if self.provider != _CPU:
            return None
        odd = None if fits_nbits(grid, 1 - channel_axis(layer)) else "a weight with such blocks"
        return super().lacks_kernel(layer, grid) or odd


def _is_depthwise(layer: Node) -> bool:
    grouped = role_of(layer) == "conv" and arguments(layer)["groups"] > 1
    return grouped and value_of(operand(layer, 1)).shape[1] == 1


def _is_requantized(node: Node) -> bool:
    """Whether Qs alone read a result, perhaps through clamps, which they take in."""
    return all(
        qdq.is_quantize(x) or (role_of(x) in ("relu", "clamp") and _is_requantized(x))
        for x in readers(node)
    )


def _with_external_data(model: onnx.ModelProto, weights: Weights) -> tuple[bytes, Weights]:
    """The model with each weight as an initializer in a file of its own, and those files."""
    model, files = copy.deepcopy(model), dict[str, torch.Tensor]()
    types = {x.name: x.type.tensor_type.elem_type for x in model.graph.value_info}
    for name, x in weights.items():
        order = sorted(range(x.ndim), key=x.stride, reverse=True)
        stored = name if x.is_contiguous() else f"{name}.stored"
        if stored != name:  # ONNX Runtime folds the transpose, and frees its copy after packing.
            x, back = x.permute(order).contiguous(), [order.index(i) for i in range(x.ndim)]
            model.graph.node.insert(0, helper.make_node("Transpose", [stored], [name], perm=back))
        tensor = model.graph.initializer.add(name=stored, data_type=types[name], dims=x.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=(file := f"weight_{len(files)}"))
        files[file] = x
    return model.SerializeToString(), files


def _failure(verb: str, error: Exception) -> EngineFailure:
    cause = summary(error).rstrip(". ")
    return EngineFailure(f"ONNX Runtime could not {verb} the part that holds it: {cause}")


class Session:
    """An inference session, which reads and writes PyTorch's memory directly."""

    def __init__(self, session: Handle, files: Weights) -> None:
        self.session, self._files = session, files  # The session points into these.
        self._inputs = [x.name for x in session.get_inputs()]
        self._outputs = [x.name for x in session.get_outputs()]
        forking.owns_threads(self)

    def __call__(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        binding = self.session.io_binding()
        for bind, names, tensors in (
            (binding.bind_input, self._inputs, inputs),
            (binding.bind_output, self._outputs, outputs),
        ):
            for name, x in zip(names, tensors, strict=True):
                bind(name, "cpu", 0, x.detach().numpy().dtype, x.shape, x.data_ptr())
        try:
            with forking.running:
                self.session.run_with_iobinding(binding)
        except RuntimeError as error:
            raise _failure("run", error) from error
