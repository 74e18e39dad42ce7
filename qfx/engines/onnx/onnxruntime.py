"""ONNX Runtime."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.fx import GraphModule, Node

from qfx.converters import Builder
from qfx.engines import forking
from qfx.engines.base import EngineFailure
from qfx.engines.onnx.builder import OnnxBuilder
from qfx.engines.onnx.cpu import CpuEngine, saturates
from qfx.engines.onnx.onnxruntime_builder import OnnxRuntimeBuilder
from qfx.errors import Error, require, summary
from qfx.ir.roles import role_of

_CPU = "CPUExecutionProvider"
# By default it quantizes the float input of a layer whose weights alone are int8.
_CONFIG = {"session.qdq_matmulnbits_accuracy_level": "1"}
# This one turns a linear layer into a float Gemm before the rules for Q/DQ have seen it.
_DISABLED = ["MatMulAddFusion"]
_INT8_KERNELS = "QLinearConv ConvInteger QGemm QLinearMatMul MatMulInteger MatMulIntegerToFloat"
_INT8_KERNELS += " DynamicQuantizeMatMul"


@functools.cache
def runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module = require("onnxruntime", "The onnxruntime engine")
    module.disable_telemetry_events()
    return module


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxRuntime(CpuEngine):
    """Options of ONNX Runtime.

    Attributes:
        provider: The execution provider, such as "VitisAI" or "VitisAIExecutionProvider".
        provider_options: Its options, such as VitisAI's `config_file`, `cacheDir` and `cacheKey`.
        config: Further session configuration entries.
    """

    provider: str = _CPU
    provider_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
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

    def builder(self) -> Builder:
        if self.provider != _CPU:
            return OnnxBuilder()
        return OnnxRuntimeBuilder(self.name, saturates(OnnxRuntime))

    def load(self, model: bytes | str, optimized: Path | None = None) -> "Session":
        options = runtime().SessionOptions()
        options.intra_op_num_threads = self.threads or torch.get_num_threads()
        options.log_severity_level = 3
        options.optimized_model_filepath = str(optimized or "")
        for key, value in {**_CONFIG, **self.config}.items():
            options.add_session_config_entry(key, value)
        providers = [(self.provider, {k: str(v) for k, v in self.provider_options.items()})]
        try:
            session = runtime().InferenceSession(
                model, options, providers, enable_fallback=False, disabled_optimizers=_DISABLED
            )
        except Exception as error:  # Its errors have no common class.
            raise _failure("compile", error) from error
        if session.get_providers()[0] != self.provider:
            raise Error(f"{self.provider} did not start. Check its driver and its options.")
        return Session(session)

    def int8_kernels(self, model: bytes) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            self.load(model, optimized := Path(folder, "optimized.onnx"))
            nodes = onnx.load(optimized).graph.node
        return [node.name for node in nodes if node.op_type in _INT8_KERNELS.split()]

    def why_in_float(self, layer: Node) -> str | None:
        if self.provider != _CPU:
            return None
        if role_of(layer) == "conv_transpose":
            return "it has no int8 transposed convolution"
        return super().why_in_float(layer)

    def int8_multiply_adds(self, part: GraphModule) -> int | None:
        return super().int8_multiply_adds(part) if self.provider == _CPU else None


def _failure(verb: str, error: Exception) -> EngineFailure:
    cause = summary(error).rstrip(". ")
    return EngineFailure(f"ONNX Runtime could not {verb} the part that holds it: {cause}")


class Session:
    """An inference session, which reads and writes PyTorch's memory directly."""

    def __init__(self, session: Any) -> None:
        self.session = session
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
            self.session.run_with_iobinding(binding)
        except RuntimeError as error:
            raise _failure("run", error) from error
